"""Every library with many small calls at once, which then travel in bundles."""

import concurrent.futures

import numpy as np
import pytest
import warpline
from harness import wait_until
from raw import inject
from scenarios import integers, one_hot, product, served, target_of

CALLS = 48
PROBS = one_hot(CALLS, 64)


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(2 * CALLS) as pool:
        yield pool


def stalled_calls(server, threads, call):
    """Starts call(i) for each i, and waits until the server has them all."""
    inject(server, "stall")
    calls = [threads.submit(call, i) for i in range(CALLS)]
    wait_until(
        lambda: server.metric("warpline_queue_jobs") + server.metric("warpline_busy_lanes") == CALLS
    )
    return calls


def test_calls_share_streams_but_not_their_errors_or_deadlines(connect, start_faulty, threads):
    server = start_faulty("--lanes", 1, "--no-merge")
    with connect(server.target, connections=1) as client:
        try:
            calls = stalled_calls(server, threads, lambda i: client.sample(PROBS[i : i + 1]))
            assert server.metric("warpline_streams") < CALLS / 2
            with pytest.raises(warpline.DeadlineExceededError):
                client.sample(PROBS[:1], timeout=0.2)
            with pytest.raises(warpline.InvalidArgumentError, match="top_p"):
                client.sample(PROBS[:1], top_p=-1.0)
            with pytest.raises(warpline.NotFoundError):
                client.sample(hidden=integers(1, 8), weights="absent")
            assert not any(call.done() for call in calls)
        finally:
            inject(server, "resume")
        assert [call.result().tokens[0] for call in calls] == list(range(CALLS))


def test_answers_do_not_depend_on_the_company(connect, server, threads):
    hidden, b = integers(400, 64), integers(300, 64)
    with connect(server.target, connections=1) as client:
        weights = client.put(b)
        options = {"weights": weights, "seed": 7, "step": 0, "temperature": 9.0, "logprobs": 0}
        whole = client.sample(hidden=hidden, **options)

        def call(i):
            row = hidden[i : i + 1]
            if i % 4 == 0:
                return np.array_equal(client.gemm(row, weights), product(row, b))
            alone = client.sample(hidden=row, first_row=i, **options)
            return (alone.tokens[0], alone.logprobs[0]) == (whole.tokens[i], whole.logprobs[i])

        assert all(threads.map(call, range(len(hidden))))


def test_calls_outlive_a_restart_and_put_their_weights_again(connect, start_faulty, threads):
    server = start_faulty("--lanes", 1, "--no-merge")
    a, b = integers(CALLS, 64), integers(300, 64)
    with connect(server.target, connections=1) as client:
        weights = client.put(b)
        calls = stalled_calls(server, threads, lambda i: client.gemm(a[i : i + 1], weights))
        server.kill()
        start_faulty("--listen", server.target)
        assert np.array_equal(np.vstack([call.result() for call in calls]), product(a, b))


def test_every_replica_gets_a_share(connect, start_faulty, threads):
    servers = [start_faulty(), start_faulty()]
    for server in servers:
        inject(server, "slow")
    with connect(target_of(servers), connections=1) as client:

        def both_have_served():
            rows = [i % CALLS for i in range(4 * CALLS)]
            results = threads.map(lambda i: client.sample(PROBS[i : i + 1]), rows)
            assert [result.tokens[0] for result in results] == rows
            return all(served(server, "sample") > CALLS for server in servers)

        wait_until(both_have_served)
