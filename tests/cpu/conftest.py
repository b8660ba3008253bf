import pytest

from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.errors import OptionError


@pytest.fixture(params=["", "haswell", "x86-64"], ids=["host", "haswell", "sse2"])
def cpu(request, monkeypatch):
    """Runs a test for this processor and for lesser ones."""
    monkeypatch.setenv("TENSORKILN_CPU", request.param)
    try:
        target = chosen_target()
    except OptionError as error:
        pytest.skip(str(error))
    if request.param and not target.is_x86:
        pytest.skip("this is not an x86-64 processor")
    return target
