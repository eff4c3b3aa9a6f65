import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import kgfast
from kgfast.ops.backends import cuda, cuda_rwr
from kgfast.ops.backends.cpu import ISA_LEVELS, get_available_isa_levels
from kgfast.ops.core import registry

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("KGFAST_EXAMPLES", "20")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

DATA = Path(os.environ.get("KGFAST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def _require_device(name):
    if name == "cuda" and (reason := cuda.get_cuda_unavailable_reason()):
        pytest.skip(reason)
    return name


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return _require_device(request.param)


@pytest.fixture(params=[*ISA_LEVELS, "simulator", "cuda"])
def backend(request, monkeypatch):
    """Runs a test on every back end, and gives the device for its tensors."""
    if request.param in ISA_LEVELS:
        if request.param not in get_available_isa_levels():
            pytest.skip(f"this processor has no {request.param}")
        monkeypatch.setenv("KGFAST_ISA", request.param)
        return "cpu"
    monkeypatch.setattr(cuda, "MAX_SCORE_COUNT", 4096)  # so that small inputs span several blocks
    monkeypatch.setattr(cuda, "MIN_QUERIES_FOR_SPLIT_PRODUCT", 8)
    monkeypatch.setattr(cuda, "MIN_CHUNK_SIZE", 16)
    monkeypatch.setattr(cuda, "MIN_SIZE_TO_REUSE", 500)
    monkeypatch.setattr(cuda, "MIN_WORK_TO_ALIGN", 5000)
    monkeypatch.setattr(cuda_rwr, "MAX_EDGES_PER_THREAD", 5)
    if request.param == "cuda":
        return _require_device("cuda")
    from tests.simulator import SimulatedCuda

    monkeypatch.setattr(registry, "get_cpu_backend", lambda level: SimulatedCuda())
    return "cpu"


@pytest.fixture
def threads():
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)


@pytest.fixture
def real_data():
    if not DATA.is_dir():
        pytest.skip("set KGFAST_DATA to a directory of benchmark data sets")
    return DATA


@pytest.fixture
def write(tmp_path):
    """write(name, text) makes a file. Bytes are kept; in text, a space becomes a tab."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            content if isinstance(content, bytes) else content.replace(" ", "\t").encode()
        )
        return path

    return write_file


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """A run whose model keeps its validation and test triples held out."""
    output_directory = tmp_path_factory.mktemp("demo") / "model"
    return kgfast.train("demo", out=output_directory, refit=False, progress=False)
