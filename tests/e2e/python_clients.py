"""Lets one test run against both of the Python package's clients."""

import asyncio
import contextlib
import functools
import threading

import warpline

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


def connect(form, target, **options):
    if form == "blocking":
        return warpline.Client(target, **options)
    return contextlib.closing(_Awaited(warpline.AsyncClient(target, **options)))
