"""Lets one test run against both of the Python package's clients."""

import asyncio
import contextlib

import warpline

FORMS = ["blocking", "asyncio"]


class _Awaited:
    """An AsyncClient whose methods run to their end."""

    def __init__(self, client, runner):
        self._client = client
        self._runner = runner

    def __getattr__(self, name):
        method = getattr(self._client, name)
        return lambda *args, **kwargs: self._runner.run(method(*args, **kwargs))


@contextlib.contextmanager
def connect(form, target, **options):
    with asyncio.Runner() as runner:
        if form == "blocking":
            client = warpline.Client(target, **options)
        else:
            client = _Awaited(warpline.AsyncClient(target, **options), runner)
        with contextlib.closing(client):
            yield client
