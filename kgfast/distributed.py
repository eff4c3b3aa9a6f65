"""Process groups under torchrun, and the exchange of rows between entity table shards."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from kgfast.errors import KgfastError
from kgfast.runtime import resolve_device, use_threads


class ProcessGroup(NamedTuple):
    """A process's rank among `size` processes. Every process must make the same calls."""

    rank: int = 0
    size: int = 1

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Replaces `tensor` with its sum over all processes, and returns it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, value: Any) -> list[Any]:
        """Returns each process's small picklable `value`, by rank. It is also a barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def check_equal(self, values: dict[str, Any]) -> None:
        """Raises on every process unless all of them pass equal values."""
        first, *others = self.all_gather(values)
        for rank, other in enumerate(others, 1):
            for name in (name for name in first | other if first.get(name) != other.get(name)):
                raise KgfastError(
                    f"Every process needs the same {name}, but rank 0 has {first.get(name)} and "
                    f"rank {rank} has {other.get(name)}."
                )

    def get_shard_range(self, count: int, rank: int | None = None) -> range:
        """Returns the entity ids of shard `rank`, by default this process's, out of `count`."""
        shard_size, rank = -(-count // self.size), self.rank if rank is None else rank
        return range(min(count, rank * shard_size), min(count, (rank + 1) * shard_size))


def get_local_process_count() -> int:
    """Returns the number of processes that torchrun started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _choose_thread_count() -> int | None:
    """Returns an equal share of the machine's cores, or None to keep torch's count.

    torchrun sets OMP_NUM_THREADS=1 when it starts several processes, so only another value is known
    to come from the user.
    """
    process_count = get_local_process_count()
    if process_count == 1 or os.environ.get("OMP_NUM_THREADS", "1") != "1":
        return None
    core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    return max(1, core_count // process_count)


def _agree_on_key_prefix(store: dist.Store, rank: int, world_size: int) -> str:
    """Returns a prefix under which the store has no keys yet, chosen by rank 0.

    torchrun's store outlives a restart, so it still holds the addresses of the dead workers. The
    restart count would not do as a prefix: each machine keeps its own. Each rank posts a new token
    instead, and rank 0 replies under that token, which no stale key can match.
    """
    token = secrets.token_hex(8)
    if rank > 0:
        store.set(f"kgfast/request/{rank}", token)
        prefix = store.get(f"kgfast/reply/{token}").decode()
        store.set(f"{prefix}/joined/{rank}", "1")
        return prefix
    prefix, timeout = f"kgfast/{token}", dist.constants.default_pg_timeout
    deadline = time.monotonic() + timeout.total_seconds()
    for peer in range(1, world_size):
        while not store.check([f"{prefix}/joined/{peer}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"rank {peer} did not join within {timeout}")
            store.set(f"kgfast/reply/{store.get(f'kgfast/request/{peer}').decode()}", prefix)
            time.sleep(0.005)
    return prefix


def _connect_processes(device: torch.device) -> None:
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_agree_on_key_prefix(store, rank, world_size), store)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


@contextmanager
def init_process_group(device: torch.device) -> Iterator[tuple[ProcessGroup, torch.device]]:
    """Yields the group that torchrun's environment describes, and this process's device.

    Within the block, the process uses its share of the machine's cores.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ProcessGroup(), device
        return
    if device.type == "cuda":
        device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    owns_group = not dist.is_initialized()
    try:
        if owns_group:
            _connect_processes(device)
        with use_threads(_choose_thread_count() if owns_group else None):
            yield ProcessGroup(dist.get_rank(), dist.get_world_size()), device
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise KgfastError(
            "Another process of this job has stopped. Run the job again with `resume=True` to "
            f"continue from its last checkpoint. ({str(error).splitlines()[0][-120:]})"
        ) from error
    finally:
        if owns_group and dist.is_initialized():
            dist.destroy_process_group()


class RowExchange:
    """Sends entity rows from their shards to the processes that request them, and gradients back.

    Every process knows all requests, so no ids are sent. Each method starts an asynchronous
    transfer and returns a function that waits for it.

    Args:
        entity_count: the number of entities in all shards.
        requested_ids: by rank, the entities whose rows that process needs.
        dtype: the precision of the messages.

    Attributes:
        served_rows: the requested rows of this shard, in the order of the requesting ranks.
    """

    def __init__(
        self,
        group: ProcessGroup,
        entity_count: int,
        requested_ids: list[Tensor],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._group, self._dtype, self.served_rows = group, dtype, requested_ids[0]
        if group.size == 1:
            return
        shard_size = len(group.get_shard_range(entity_count, 0))
        owners = [ids // shard_size for ids in requested_ids]
        served = [ids[rank == group.rank] for ids, rank in zip(requested_ids, owners, strict=True)]
        self.served_rows = torch.cat(served) - group.rank * shard_size
        self._order = order = owners[group.rank].argsort(stable=True)
        self._inverse_order = torch.empty_like(order)
        self._inverse_order[order] = torch.arange(len(order), device=order.device)
        self._served_counts = list(map(len, served))
        self._requested_counts = owners[group.rank].bincount(minlength=group.size).tolist()

    def fetch_rows(self, tables: list[Tensor], targets: list[Tensor]) -> Callable[[], None]:
        """Waiting copies this process's requested rows of each sharded matrix to its target."""

        def copy_rows() -> None:
            for table, target in zip(tables, targets, strict=True):
                torch.index_select(table, 0, self.served_rows, out=target)

        def receive_rows() -> None:
            for target, rows in zip(targets, wait(), strict=True):
                target.copy_(rows.index_select(0, self._inverse_order))

        if self._group.size == 1:
            return copy_rows
        wait = self._send_rows(
            tables, self.served_rows, self._served_counts, self._requested_counts
        )
        return receive_rows

    def return_gradients(self, gradients: list[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Sends the gradients of the requested rows. Waiting returns those of `served_rows`."""
        if self._group.size == 1:
            return lambda: gradients
        return self._send_rows(gradients, self._order, self._requested_counts, self._served_counts)

    def _send_rows(
        self, tables: list[Tensor], rows: Tensor, send_counts: list[int], receive_counts: list[int]
    ) -> Callable[[], Sequence[Tensor]]:
        parts = [table.index_select(0, rows).to(self._dtype) for table in tables]
        sent = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        received = sent.new_empty(sum(receive_counts), sent.shape[1])
        work = dist.all_to_all_single(received, sent, receive_counts, send_counts, async_op=True)

        def wait() -> Sequence[Tensor]:
            work.wait()
            return received.split([table.shape[1] for table in tables], 1)

        return wait


def view_as_matrix(table: Tensor) -> Tensor:
    """Returns a detached [rows, -1] view of `table`."""
    return table.detach().view(len(table), -1)
