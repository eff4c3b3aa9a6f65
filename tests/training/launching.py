"""Command lines for jobs of two processes, whose traffic stays on the loopback device."""

import os
import socket
import sys

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def create_torchrun_command():
    address = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
