"""What the scenarios in test_scenarios*.py share. Each of them runs against every library."""

import concurrent.futures
import contextlib
import os
import signal
import time

import numpy as np
import warpline


def integers(*shape, seed=0):
    """Small ones, so that products' sums are exact in f16 and NumPy is a bit-for-bit reference."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(np.float16)


def product(a, b):
    return (a.astype(np.float32) @ b.astype(np.float32).T).astype(np.float16)


def one_hot(rows, vocabulary):
    """Probabilities from which row i must draw token i."""
    return np.eye(rows, vocabulary, dtype=np.float32)


def target_of(servers):
    return "ipv4:" + ",".join(server.target for server in servers)


def served(server, operation, code="OK"):
    with contextlib.suppress(AssertionError):  # A series appears with its first request.
        return server.metric("warpline_requests_total", operation=operation, code=code)
    return 0


def ids_on(server):
    with warpline.Client(server.target) as client:
        return [weights.id for weights in client.list()]


@contextlib.contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


def in_background(function, *args, **kwargs):
    threads = concurrent.futures.ThreadPoolExecutor(1)
    future = threads.submit(function, *args, **kwargs)
    threads.shutdown(wait=False)
    return future
