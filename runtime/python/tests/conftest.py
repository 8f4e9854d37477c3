import subprocess
import sys
import textwrap

import pytest
import torch

import firt


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: it is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def lua(tmp_path):
    """Runs a Lua script, given as text, and gives its result."""

    def load(text, *args):
        (tmp_path / "script.lua").write_text(text)
        return firt.load(tmp_path / "script.lua", *args)

    return load


@pytest.fixture
def python():
    """Runs a program in a new process, which must end well and silently, and gives what it printed."""

    def run(text):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(text)], capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout

    return run
