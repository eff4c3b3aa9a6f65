import inspect
import re

import pytest

from kgfast.ops.backends.kernels import CpuKernels, CudaKernels
from kgfast.ops.core.registry import get_host_backend
from tests.simulator import SimulatedCuda


@pytest.mark.parametrize(
    ("protocol", "create_backend"), [(CpuKernels, get_host_backend), (CudaKernels, SimulatedCuda)]
)
def test_the_protocol_matches_the_compiled_bindings(protocol, create_backend):
    """Compares each kernel's argument count and scalar types with pybind11's signature."""

    def get_scalar_type(annotation):
        annotation = annotation.replace("SupportsInt", "int").replace("SupportsFloat", "float")
        match = re.match(r"(?:typing\.|<class ')?(bool|int|float)\b", annotation)
        return match and match[1]

    compiled = {}
    for name, kernel in vars(create_backend().kernels).items():
        annotations = re.findall(r"arg\d+: ([\w.]+)", kernel.args[0].__doc__)
        if annotations[:1] == ["tuple"]:  # the Launch
            compiled[name] = [get_scalar_type(annotation) for annotation in annotations[1:]]
    declared = {
        name: [
            get_scalar_type(str(parameter.annotation))
            for parameter in list(inspect.signature(method).parameters.values())[1:]
        ]
        for name, method in inspect.getmembers(protocol, inspect.isfunction)
        if not name.startswith("_")
    }
    assert declared == compiled
