"""Fixtures that run the built programs as a user would."""

import functools
import os
import subprocess
from pathlib import Path

import libraries
import pytest
from harness import ROOT, Certificates, Server, backend
from scripted import serve_scripted


@pytest.fixture(scope="session")
def bin_dir():
    return Path(os.environ.get("WARPLINE_BIN", ROOT / "build/bin")).resolve()


def server_starter(bin_dir, logs):
    started = []

    def start(*flags, program="warpline-server", env=None):
        """Starts a server on free loopback ports, unless `flags` choose others."""
        defaults = {"--listen": "127.0.0.1:0", "--admin-listen": "127.0.0.1:0"}
        defaults["--backend"] = backend()
        command = [bin_dir / program, *map(str, flags)]
        for flag, value in defaults.items():
            if flag not in flags:
                command += [flag, value]
        started.append(Server(command, logs / f"server-{len(started)}.log", env))
        return started[-1]

    try:
        yield start
        running = [server for server in started if server.process.poll() is None]
        assert not [server.log() for server in running if server.stop() != 0]
    finally:
        for server in started:
            server.kill()


@pytest.fixture
def start_server(bin_dir, tmp_path_factory):
    yield from server_starter(bin_dir, tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="session")
def start_shared_server(bin_dir, tmp_path_factory):
    yield from server_starter(bin_dir, tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="session")
def server(start_shared_server):
    return start_shared_server()


@pytest.fixture
def cli(bin_dir, server):
    def run(*args, **options):
        """Runs `warpline` against the shared server, unless given --target."""
        options.setdefault("env", {**os.environ, "WARPLINE_TARGET": server.target})
        command = [bin_dir / "warpline", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)

    return run


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def start_faulty(start_server):
    """Starts a server whose back end obeys raw.inject."""
    return lambda *flags, **options: start_server(*flags, program="faulty-server", **options)


@pytest.fixture
def triton_client(server):
    from triton_inputs import triton

    with triton.InferenceServerClient(server.target) as client:
        yield client


@pytest.fixture(params=libraries.LIBRARIES)
def connect(request, bin_dir):
    """Makes a client of each library in turn, for the scenarios."""
    return functools.partial(libraries.connect, request.param, bin_dir)


@pytest.fixture
def scripted():
    with serve_scripted() as servicer:
        yield servicer
