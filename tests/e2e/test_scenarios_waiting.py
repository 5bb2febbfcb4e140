"""Scenarios that must wait out a real timeout. All of them run at once, for every library."""

import contextlib
import functools
import itertools
import time

import numpy as np
import pytest
import raw
import warpline
from conftest import server_starter
from harness import wait_until
from libraries import LIBRARIES, Named, connect
from relay import Relay
from scenarios import in_background, integers, one_hot, paused, product, served, target_of, within

A, B = integers(96, 256), integers(64, 256)
SMALL, LARGE = one_hot(1, 8), one_hot(32, 2**17)
# A silent server is given up on within 25 s, and then retried for `retry_for`.
RETRY_FOR = 1
GIVEN_UP = 25 + RETRY_FOR + 5
# A client that started its wait anew would take 40 s. The rest is room for a busy machine.
NOT_TWICE = 39


def is_served(client):
    with contextlib.suppress(warpline.UnavailableError):
        return client.sample(SMALL).tokens.tolist() == [0]


def a_paused_server_is_unavailable(connect, start_server, folder, *, unix):
    server = start_server("--listen", f"unix:{folder}/s" if unix else "127.0.0.1:0")
    with contextlib.ExitStack() as stack:
        small, large, upload, unused = (
            stack.enter_context(connect(server.target, retry_for=RETRY_FOR)) for _ in range(4)
        )
        for client in (small, large, upload):
            client.sample(LARGE)
        with paused(server), within(NOT_TWICE):
            calls = [(small.sample, SMALL), (large.sample, LARGE), (upload.put, LARGE)]
            for call in [in_background(*call) for call in [*calls, (unused.info,)]]:
                assert isinstance(call.exception(timeout=60), warpline.UnavailableError)
        # Connecting again can take longer than RETRY_FOR.
        wait_until(lambda: is_served(small) and is_served(large))


def a_frozen_connection_is_replaced(connect, start_server, folder):
    """The server is well, and new connections reach it, as after a firewall forgets a flow."""
    with Relay(start_server()) as link, connect(link.target, connections=1) as client:
        client.sample(SMALL)
        link.freeze(new_connections=False)
        assert client.sample(SMALL, timeout=NOT_TWICE).tokens.tolist() == [0]


def calls_without_a_timeout_move_off_a_paused_replica(connect, start_server, folder):
    servers = [start_server(), start_server()]
    [weights] = {raw.put(raw.connect(server), B) for server in servers}
    with connect(target_of(servers), piece_bytes=4096) as client:
        gemm = functools.partial(client.gemm, A, Named(weights, len(B)))
        wait_until(lambda: len(gemm()) and all(served(server, "gemm") > 8 for server in servers))
        checks = [
            lambda: np.array_equal(gemm(), product(A, B)),
            lambda: np.array_equal(client.gemm(A, B), product(A, B)),
            lambda: client.sample(SMALL).tokens.tolist() == [0],
        ]
        with paused(servers[0]):
            for check in 4 * checks:
                with within(18):  # Waiting out the silence would take 20 s.
                    assert check()


def a_busy_server_is_waited_for(connect, start_server, folder):
    server = start_server(program="faulty-server")
    with connect(server.target, retry_for=0) as client:
        raw.inject(server, "stall")
        call = in_background(client.sample, SMALL)
        time.sleep(GIVEN_UP)
        raw.inject(server, "resume")
        assert call.result().tokens.tolist() == [0]


def a_slow_link_succeeds(connect, start_server, folder, *, call):
    """16 MB at 4 Mbit/s with 50 ms of delay. With no retries, any false alarm fails the call."""
    with (
        Relay(start_server(), bits_per_second=4e6, delay=0.05) as link,
        connect(link.target, retry_for=0) as client,
    ):
        call(client)


def large_request(client):
    assert client.sample(LARGE).tokens.tolist() == list(range(len(LARGE)))


def large_operand(client):
    a, b = integers(1, 256), integers(2**15, 256)
    assert np.array_equal(client.gemm(a, b), product(a, b))


def large_reply(client):
    a, b = integers(2048, 2), integers(4096, 2)
    assert np.array_equal(client.gemm(a, client.put(b)), product(a, b))


def many_callers_share_a_slow_link(connect, start_server, folder):
    with (
        Relay(start_server(), bits_per_second=50e6) as link,
        connect(link.target, retry_for=0) as client,
    ):
        for call in [in_background(client.sample, LARGE[:8]) for _ in range(26)]:
            assert call.result().tokens.tolist() == list(range(8))


def idle_streams_lose_no_call(connect, start_server, folder):
    """While one replica stalls, the streams that own the other's temporary have nothing to do."""
    servers = [start_server("--idle-timeout", "1", program="faulty-server") for _ in range(2)]
    with connect(target_of(servers), piece_bytes=4096) as client:
        wait_until(lambda: len(client.gemm(A, B)) and all(served(s, "gemm") for s in servers))
        weights = client.put(B)
        with client.hold(weights.id) as held:
            raw.inject(servers[0], "stall")
            call = in_background(client.gemm, A, B)
            time.sleep(3)
            raw.inject(servers[0], "resume")
            assert np.array_equal(call.result(), product(A, B))
            assert np.array_equal(client.gemm(A, held), product(A, B))


SCENARIOS = {
    "paused server": functools.partial(a_paused_server_is_unavailable, unix=False),
    "paused server on a Unix socket": functools.partial(a_paused_server_is_unavailable, unix=True),
    "frozen connection": a_frozen_connection_is_replaced,
    "paused replica": calls_without_a_timeout_move_off_a_paused_replica,
    "busy server": a_busy_server_is_waited_for,
    "slow request": functools.partial(a_slow_link_succeeds, call=large_request),
    "slow operand": functools.partial(a_slow_link_succeeds, call=large_operand),
    "slow reply": functools.partial(a_slow_link_succeeds, call=large_reply),
    "many slow callers": many_callers_share_a_slow_link,
    "idle streams": idle_streams_lose_no_call,
}


@pytest.fixture(scope="module")
def outcomes(request, bin_dir, tmp_path_factory):
    """Starts every scenario that was selected."""

    def run(scenario, library, folder):
        with contextlib.contextmanager(server_starter)(bin_dir, folder) as start_server:
            SCENARIOS[scenario](functools.partial(connect, library, bin_dir), start_server, folder)

    selected = [
        item.callspec.params for item in request.session.items if item.module is request.module
    ]
    started = {}
    for key in [(params["scenario"], params["library"]) for params in selected]:
        started[key] = in_background(run, *key, tmp_path_factory.mktemp("waiting"))
        time.sleep(0.1)  # So that they do not all start their servers at the same moment.
    return started


@pytest.mark.parametrize(("scenario", "library"), list(itertools.product(SCENARIOS, LIBRARIES)))
def test_scenario(outcomes, scenario, library):
    outcomes[scenario, library].result(timeout=240)
