"""The screen in the server: it is built, used and given up without changing any answer."""

import concurrent.futures
import functools
import os
import threading

import numpy as np
import pytest
from harness import backend, wait_until
from raw import MIB, Code, assert_recovered, connect, fails, normal, pb, put, tensor

# A small head for which a screen pays, on each back end.
TOKENS, WIDTH = (262144, 640) if backend() == "cuda" else (32768, 512)
HEAD_BYTES = TOKENS * WIDTH * 2
HIDDEN = normal(1, 4, WIDTH)
PROCESSED = {"logprobs": 5, "logprobs_mode": pb.LOGPROBS_MODE_PROCESSED}


@pytest.fixture(autouse=True)
def two_cores():
    """With more threads, a CPU leaves so narrow a head to the dense path. Servers inherit this."""
    cores = os.sched_getaffinity(0)
    if backend() != "cuda":
        os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


@functools.cache
def matrix():
    return np.float16(normal(0, TOKENS, WIDTH, dtype=np.float32) / 8)


def screened(server):
    return server.metric("warpline_screen_rows_total")


def without_timing(reply):
    reply.ClearField("timing")
    return reply


def sample(stub, weights, hidden=HIDDEN, **options):
    options = {"top_k": [20], "seed": 5, "step": [0]} | options
    request = pb.SampleRequest(hidden=tensor(hidden), weights=weights, **options)
    return without_timing(stub.Sample(request))


def await_screen(server, stub, weights):
    """Calls until the screen answers. Every answer on the way is the same."""
    first, before = sample(stub, weights), screened(server)

    def served():
        assert sample(stub, weights) == first
        return screened(server) > before

    wait_until(served)
    return first


def answers(stub, weights):
    history = [{"tokens": range(0, TOKENS, 7)}]
    mask = tensor(np.random.default_rng(2).integers(-(2**31), 2**31, (4, TOKENS // 32), np.int32))
    hidden = {"hidden": tensor(HIDDEN), "weights": weights}
    drawn = sample(stub, weights, top_p=[0.9], temperature=[0.8], kept=20, **PROCESSED)
    score = pb.ScoreRequest(tokens=drawn.tokens, top_k=[20], **hidden, **PROCESSED)
    return [
        drawn,
        sample(stub, weights, temperature=[0]),
        sample(stub, weights, top_k=[], min_p=[0.2], temperature=[0.5]),
        sample(stub, weights, allowed_tokens=mask),
        sample(stub, weights, output_tokens=history, repetition_penalty=[0.8]),
        sample(stub, weights, logit_bias=[{"tokens": [3, 9], "values": [12, -np.inf]}]),
        without_timing(stub.Score(score)),
        without_timing(stub.Top(pb.TopRequest(n=10, **hidden))),
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("steps", [False, True], ids=["plain", "bias-scale-cap"])
def test_a_head_gets_a_screen_by_itself_and_every_answer_keeps_its_bits(start_server, steps):
    head = {"bias": tensor(normal(3, TOKENS)), "scale": 1.3, "soft_cap": 30} if steps else {}
    server, dense = start_server(), start_server("--no-screen")
    stub, dense_stub = connect(server), connect(dense)
    weights = put(stub, matrix(), **head)
    assert put(dense_stub, matrix(), **head) == weights
    assert server.metric("warpline_screen_bytes") == 0
    await_screen(server, stub, weights)
    assert HEAD_BYTES / 2 < server.metric("warpline_screen_bytes") < HEAD_BYTES * 0.6

    before, found = screened(server), answers(stub, weights)
    assert found == answers(dense_stub, weights)
    assert screened(server) - before == len(found) * len(HIDDEN)
    assert server.metric("warpline_screen_fallback_rows_total") == 0
    assert 1 < server.metric("warpline_screen_candidates_total") / screened(server) < TOKENS / 50
    assert screened(dense) == dense.metric("warpline_screen_bytes") == 0

    before = screened(server)
    for needs_every_logit in {"logprobs": 0}, {"top_k": []}:
        want = sample(dense_stub, weights, **needs_every_logit)
        assert sample(stub, weights, **needs_every_logit) == want
    assert screened(server) == before

    stub.DeleteTensor(pb.DeleteTensorRequest(id=weights))
    wait_until(lambda: server.metric("warpline_screen_bytes") == 0)


@pytest.mark.heavy
def test_after_a_row_defeats_the_screen_it_is_rarely_tried_and_then_used_again(start_server):
    server = start_server()
    stub = connect(server)
    weights = put(stub, matrix())
    good = await_screen(server, stub, weights)
    spoiled = HIDDEN[:2] * np.float16([[1], [0]])  # Every token ties in the second row.
    before = screened(server)
    for _ in range(32):
        first, tied = sample(stub, weights, spoiled).tokens
        assert first == good.tokens[0] and tied < 20
    assert screened(server) - before == 2 * len(spoiled)
    assert server.metric("warpline_screen_fallback_rows_total") >= 2
    assert await_screen(server, stub, weights) == good


def start_tight(start_server):
    """Returns a server with room for two heads, a stub, and a head that has its screen."""
    server = start_server("--max-weights-bytes", 2 * HEAD_BYTES + MIB)
    stub = connect(server)
    weights = put(stub, matrix())
    return server, stub, weights, await_screen(server, stub, weights)


def fill(stub):
    """In two parts, since one upload may take only half of the store."""
    return [put(stub, half) for half in np.split(-matrix(), 2)]


def test_a_screen_gives_its_room_to_uploads_while_callers_run(start_server):
    server, stub, weights, want = start_tight(start_server)
    over = threading.Event()

    def call():
        own = connect(server)
        while not over.is_set():
            assert sample(own, weights) == want

    with concurrent.futures.ThreadPoolExecutor() as pool:
        caller = pool.submit(call)
        try:
            fill(stub)
        finally:
            over.set()
        caller.result()
    assert server.metric("warpline_screen_bytes") == 0
    with fails(Code.RESOURCE_EXHAUSTED, "delete some weights"):
        put(stub, matrix()[:4096])
    assert sample(stub, weights) == want
    assert_recovered(server, 2 * HEAD_BYTES)


@pytest.mark.heavy
def test_a_lost_screen_is_built_again_when_there_is_room(start_server):
    server, stub, weights, want = start_tight(start_server)
    for filler in fill(stub):
        assert server.metric("warpline_screen_bytes") == 0
        stub.DeleteTensor(pb.DeleteTensorRequest(id=filler))
    assert await_screen(server, stub, weights) == want
    assert server.metric("warpline_screen_builds_total") == 2


@pytest.mark.heavy
def test_every_device_gets_its_own_screen(start_server):
    server = start_server("--devices", "0,0", "--lanes", 1, "--no-merge")
    stub = connect(server)
    weights = put(stub, matrix())
    want = await_screen(server, stub, weights)
    launches = [server.metric("warpline_launch_rows_count", device=d) for d in (0, 1)]
    before = screened(server)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: sample(stub, weights), range(200))) == [want] * 200
    assert screened(server) - before == 200 * len(HIDDEN)
    assert server.metric("warpline_screen_fallback_rows_total") == 0
    for device, count in enumerate(launches):
        assert server.metric("warpline_launch_rows_count", device=device) > count
