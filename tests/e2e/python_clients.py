"""Lets one test run against both of the Python package's clients."""

import asyncio
import contextlib
import functools
import subprocess
import sys
import textwrap
import threading

import warpline
from harness import ROOT

FORMS = ["blocking", "asyncio"]
_STARTING = threading.Lock()


@functools.cache
def _start_loop():
    """It keeps running between calls, as an application's does."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _loop():
    with _STARTING:  # Otherwise threads that come together would each start their own.
        return _start_loop()


def wait_for(coroutine):
    """Runs a coroutine to its end, on the loop that all the tests' AsyncClients share."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class _Awaited:
    """An AsyncClient whose methods run to their end. Any thread may call them."""

    def __init__(self, client):
        self._client = client
        self.shared_array = client.shared_array
        _loop()

    def __getattr__(self, name):
        method = getattr(self._client, name)
        return lambda *args, **kwargs: wait_for(method(*args, **kwargs))

    @contextlib.contextmanager
    def hold(self, *args, **kwargs):
        held = self._client.hold(*args, **kwargs)
        version = wait_for(held.__aenter__())
        try:
            yield version
        finally:
            wait_for(held.__aexit__(None, None, None))


def run_program(text, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(text), *map(str, arguments)]
    environment = {"PYTHONPATH": str(ROOT / "client/python")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def leave_all_to_grpcio(monkeypatch):
    """Clients then open no sockets of their own, as when they are behind a proxy."""
    monkeypatch.setattr("warpline._pool.endpoint_of", lambda target: None)


def connect(form, target, **options):
    if form == "blocking":
        return warpline.Client(target, **options)
    return contextlib.closing(_Awaited(warpline.AsyncClient(target, **options)))
