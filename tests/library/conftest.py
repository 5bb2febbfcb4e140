"""Each test that takes `device` runs on CPU tensors, and on CUDA tensors if there is a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import warpline_kernels as wk
from harness import ROOT, Server


def require_gpu():
    if not torch.cuda.is_available():
        assert "WARPLINE_REQUIRE_GPU" not in os.environ, "no GPU answers"
        pytest.skip("needs a GPU")
    return "cuda"


# The parameter lets `-k cuda` pick these tests too.
@pytest.fixture(params=["cuda"])
def cuda():
    return require_gpu()


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return "cpu" if request.param == "cpu" else require_gpu()


@pytest.fixture(scope="session")
def client(device, tmp_path_factory):
    """Connected to a server whose back end is the device."""
    import warpline

    program = Path(os.environ.get("WARPLINE_BIN", ROOT / "build/bin")) / "warpline-server"
    command = [program, "--listen", "127.0.0.1:0", "--backend", device]
    server = Server(command, tmp_path_factory.mktemp("logs") / "server.log")
    with warpline.Client(server.target) as connected:
        yield connected
    assert server.stop() == 0


@pytest.fixture
def run_python():
    """Runs Python, with the package under test, and returns what it printed."""
    paths = [str(Path(wk.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    return lambda *args: subprocess.check_output(
        [sys.executable, *args], env=env, text=True, timeout=120
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
