"""The CUDA back end on CPU tensors. cuda/platform.h says what this does and does not model."""

import importlib.util
import os
import subprocess
import sysconfig
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pybind11

from kgfast.ops.backends.cuda import CudaBackend
from kgfast.ops.backends.kernels import bind_kernels

SIMULATOR_DIRECTORY = Path(__file__).parent
CSRC = SIMULATOR_DIRECTORY.parents[1] / "csrc"


@cache
def _compile_kernels():
    includes = (SIMULATOR_DIRECTORY, CSRC, pybind11.get_include(), sysconfig.get_path("include"))
    with TemporaryDirectory() as build_directory:
        library = Path(build_directory, "simulated.so")
        command = [
            *(
                os.environ.get("CXX", "c++"),
                "-std=c++17",
                "-shared",
                "-fPIC",
                "-fvisibility=hidden",
            ),
            *("-DKG_CUDA", '-DKG_TENSOR_IS_HERE="is_cpu"'),
            *(f"-I{include}" for include in includes),
            *(CSRC / "common/module.cpp", SIMULATOR_DIRECTORY / "kernels.cpp", "-o", library),
        ]
        subprocess.run(command, check=True)
        spec = importlib.util.spec_from_file_location("kernels", library)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


class SimulatedCuda(CudaBackend):
    def __init__(self):
        self.kernels = bind_kernels(_compile_kernels(), self._launch_kernel)
        self._has_bfloat16 = self._uses_split_product = True

    def _launch_kernel(self, kernel, *arguments):
        return kernel((_compile_kernels().fault_address(0), 0, 0, 0), *arguments)

    def _multiply(self, left, right, out):
        return out.copy_(left.double() @ right.double())
