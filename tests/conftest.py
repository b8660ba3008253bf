import tempfile
from pathlib import Path

import pytest
from gpus import also_for_cuda, found_gpu
from hypothesis import HealthCheck, settings

from tensorkiln.runtime.threads import usable_cores

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    group = parser.getgroup("ONNX conformance")
    group.addoption(
        "--backend",
        action="append",
        choices=["cpu", "reference", "lowered", "opencl", "cuda"],
        help="where the node cases run; 'lowered' is the reference after all the passes",
    )
    group.addoption("--every", type=int, default=10, help="run every Nth node case; 1 for all")
    parser.addoption(
        "--gpu", help="the device for the GPU tests; by default opencl, and they skip without it"
    )


@pytest.fixture(autouse=True, scope="session")
def away_from_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        patch.setenv("PYOPENCL_NO_CACHE", "1")
        patch.delenv("TENSORKILN_CACHE_MIB", raising=False)
        yield


@pytest.fixture(autouse=True, scope="session")
def threads_beyond_the_cores():
    """A test that asks for many threads gets them, also on a small machine."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("tensorkiln.backends.cpu.runner", "tensorkiln.sparse"):
            patch.setattr(f"{module}.useful_threads", lambda wanted: wanted or usable_cores())
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with an empty compile cache."""
    with tempfile.TemporaryDirectory(dir=tmp_path_factory.getbasetemp()) as parent:
        monkeypatch.setenv("TENSORKILN_CACHE", f"{parent}/cache")
        yield Path(parent, "cache")


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return request.param


@pytest.fixture
def gpu(request, monkeypatch):
    """A device's name. All that the test compiles for it must compile for NVIDIA's GPUs too."""
    device = found_gpu(request.config.option.gpu)
    monkeypatch.setattr(device, "compile", also_for_cuda(device))
    return device.info.name
