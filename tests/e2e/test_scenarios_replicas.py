"""Scenarios with several replicas: versions of a name, and replicas that come, go or freeze."""

import contextlib
import socket
import socketserver
import struct
import threading
import time

import numpy as np
import pytest
import raw
import warpline
from harness import wait_until
from libraries import Named
from scenarios import (
    ids_on,
    in_background,
    integers,
    one_hot,
    paused,
    product,
    served,
    target_of,
    within,
)

A, B, OTHER_B = integers(96, 256), integers(64, 256), integers(64, 256, seed=1)
HEAD = Named("head", len(B))
# These cut each matrix above into ranges of eight rows.
OPTIONS = {"piece_bytes": 4096, "connections": 4}


def check_every_kind_of_call(client, weights):
    assert client.sample(one_hot(48, 512)).tokens.tolist() == list(range(48))
    greedy = client.sample(hidden=A, weights=weights, temperature=0)
    assert greedy.tokens.tolist() == product(A, B).argmax(axis=1).tolist()
    assert np.array_equal(client.gemm(A, weights), product(A, B))
    assert np.array_equal(client.gemm(A, OTHER_B), product(A, OTHER_B))


def is_used(server):
    return ids_on(server) and served(server, "gemm") and served(server, "sample")


def reach_all(client, servers):
    """Returns once the client has connections to every replica, and has used them."""
    before = [served(server, "sample") for server in servers]

    def all_served():
        client.sample(one_hot(48, 512))
        return all(served(s, "sample") > n + 8 for s, n in zip(servers, before, strict=True))

    wait_until(all_served)


@pytest.fixture
def start_with_head(start_faulty, tmp_path):
    def start(b, *flags):
        np.save(tmp_path / "head.npy", b)
        return start_faulty("--preload", f"head={tmp_path}/head.npy", *flags)

    return start


def test_a_call_has_one_version_of_a_name(connect, start_with_head):
    servers = [start_with_head(B), start_with_head(OTHER_B)]
    versions = {ids_on(s)[0]: product(A, b) for s, b in zip(servers, (B, OTHER_B), strict=True)}
    with connect(target_of(servers), **OPTIONS) as client:
        reach_all(client, servers)
        for _ in range(8):
            c = client.gemm(A, HEAD)
            assert any(np.array_equal(c, version) for version in versions.values())
            greedy = client.sample(hidden=A, weights=HEAD, temperature=0)
            assert greedy.tokens.tolist() == versions[greedy.weights].argmax(axis=1).tolist()
        with client.hold("head") as held:
            assert held.shape == B.shape
            for rows in (1, 1, 1, len(A), len(A)):
                assert np.array_equal(client.gemm(A[:rows], held), versions[held.id][:rows])


def test_a_call_starts_again_when_its_version_is_lost(connect, start_with_head):
    old = start_with_head(B)
    a = integers(4000, 256)
    raw.inject(old, "slow")
    with connect(old.target, retry_for=60, **OPTIONS) as client:
        call = in_background(client.gemm, a, HEAD)
        wait_until(lambda: served(old, "gemm"))
        raw.inject(old, "stall")
        assert not call.done()
        old.kill()
        start_with_head(OTHER_B, "--listen", old.target)
        assert np.array_equal(call.result(), product(a, OTHER_B))


def test_a_replica_that_lacks_a_name_fails_no_call(connect, start_server, start_with_head):
    servers = [start_server(), start_with_head(B), start_server()]
    with connect(target_of(servers), **OPTIONS) as client:
        reach_all(client, servers)
        for weights in (HEAD, Named(ids_on(servers[1])[0], len(B))):
            for rows in (1, 1, 1, len(A), len(A)):
                assert np.array_equal(client.gemm(A[:rows], weights), product(A[:rows], B))
                assert len(client.sample(hidden=A[:rows], weights=weights).tokens) == rows
        for rows in (1, len(A)):
            with pytest.raises(warpline.NotFoundError, match="misspelt"):
                client.gemm(A[:rows], Named("misspelt", len(B)))


def test_a_call_keeps_weights_that_are_deleted_under_it(connect, start_faulty):
    server, a = start_faulty(), integers(4000, 256)
    weights = Named(raw.put(raw.connect(server), B), len(B))
    raw.inject(server, "slow")
    with connect(server.target, **OPTIONS) as client:
        call = in_background(client.gemm, a, weights)
        wait_until(lambda: served(server, "gemm"))
        raw.inject(server, "stall")
        client.delete(weights)
        assert not call.done()
        raw.inject(server, "resume")
        assert np.array_equal(call.result(), product(a, B))
        wait_until(lambda: client.info().weights_bytes == 0)


def test_a_hold_keeps_its_version_until_it_ends(connect, start_server):
    server = start_server()
    weights = Named(raw.put(raw.connect(server), B), len(B))
    with connect(server.target, **OPTIONS) as client:
        with client.hold(weights) as held:
            client.delete(weights)
            assert np.array_equal(client.gemm(A, held), product(A, B))
        wait_until(lambda: client.info().weights_bytes == 0)
        with pytest.raises(warpline.NotFoundError, match=weights):
            client.gemm(A, weights)


@pytest.mark.parametrize("count", [2, 4])
def test_calls_survive_a_killed_and_a_restarted_replica(connect, count, start_server):
    servers = [start_server() for _ in range(count)]
    stop, finished = threading.Event(), []

    def work():
        with connect(target_of(servers), retry_for=60, **OPTIONS) as client:
            weights = client.put(B)
            while not stop.is_set():
                check_every_kind_of_call(client, weights)
                finished.append(True)

    working = in_background(work)
    try:
        wait_until(lambda: working.done() or all(map(is_used, servers)))
        servers[0].kill()
        servers[1].stop()
        empty = start_server("--listen", servers[1].target)
        wait_until(lambda: working.done() or is_used(empty))
        so_far = len(finished)
        wait_until(lambda: working.done() or len(finished) > so_far + 1)
    finally:
        stop.set()
    working.result()


@pytest.mark.parametrize("shape", [(1, 8), (24, 2**17)], ids=["small", "large"])
def test_calls_with_a_timeout_move_off_a_paused_replica(connect, start_server, shape):
    servers, probs = [start_server(), start_server()], one_hot(*shape)
    with connect(target_of(servers), piece_bytes=2**19 if shape[0] > 1 else 4096) as client:
        wait_until(lambda: client.sample(probs) and all(served(s, "sample") > 8 for s in servers))
        with paused(servers[0]), within(15):
            in_a_row, give_up = 0, time.monotonic() + 15
            while in_a_row < 20 and time.monotonic() < give_up:
                in_a_row, so_far = 0, in_a_row
                with contextlib.suppress(warpline.DeadlineExceededError):
                    assert client.sample(probs, timeout=1).tokens.tolist() == list(range(shape[0]))
                    in_a_row = so_far + 1


def test_a_changed_array_is_left_on_no_replica(connect, start_server):
    server, b = start_server(), B.copy()
    with connect(server.target, retry_for=60, **OPTIONS) as client:
        weights = client.put(b)
        server.kill()
        server = start_server("--listen", server.target)
        b[-1, -1] += 1
        for rows in (1, len(A)):
            with pytest.raises(warpline.FailedPreconditionError, match="changed"):
                client.gemm(A[:rows], weights)
        assert ids_on(server) == []
        wait_until(lambda: client.info().weights_bytes == 0)
        b[-1, -1] -= 1
        assert np.array_equal(client.gemm(A, weights), product(A, B))


def test_operands_go_once_to_each_replica(connect, start_server):
    servers = [start_server() for _ in range(3)]
    with connect(target_of(servers), **OPTIONS) as client:
        weights = client.put(B)
        wait_until(lambda: check_every_kind_of_call(client, weights) or all(map(ids_on, servers)))
        assert [served(server, "put") for server in servers] == [1, 1, 1]

        before = [served(server, "temporary") for server in servers]
        assert np.array_equal(client.gemm(A, OTHER_B), product(A, OTHER_B))
        # A replica that takes part sees one creation, each piece of B and one drop.
        requests = {served(s, "temporary") - n for s, n in zip(servers, before, strict=True)}
        assert requests - {0} == {1 + B.nbytes // OPTIONS["piece_bytes"] + 1}
        client.delete(weights)
        wait_until(lambda: not any(s.metric("warpline_weights_bytes") for s in servers))


def test_list_and_delete_cover_every_replica(connect, start_server):
    servers = [start_server() for _ in range(3)]
    [shared] = {raw.put(raw.connect(server), A) for server in servers}
    own = [raw.put(raw.connect(server), B[index:]) for index, server in enumerate(servers)]
    with connect(target_of(servers)) as client:
        assert [weights.id for weights in client.list()] == sorted([shared, *own])
        client.delete(shared)
        client.delete(own[1])
        with pytest.raises(warpline.NotFoundError, match=shared):
            client.delete(shared)
    assert [ids_on(server) for server in servers] == [[own[0]], [], [own[2]]]


def test_calls_of_one_row_reach_the_replica_that_lacks_the_weights(connect, start_server):
    servers = [start_server(), start_server()]
    with connect(target_of(servers), connections=1) as client:
        weights = client.put(B)
        wait_until(
            lambda: client.sample(hidden=A[0], weights=weights) and all(map(ids_on, servers))
        )
    assert [ids_on(server) for server in servers] == [[weights.id]] * 2


class NameServer(socketserver.UDPServer):
    """Answers every A query with `addresses`, as a headless Service's DNS does."""

    def finish_request(self, request, client):
        query, sender = request
        question = query[12 : query.index(0, 12) + 5]
        addresses = self.addresses if question[-4:-2] == b"\0\1" else []
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(addresses), 0, 0)
        records = [
            struct.pack(">3HIH4s", 0xC00C, 1, 1, 0, 4, socket.inet_aton(a)) for a in addresses
        ]
        sender.sendto(header + question + b"".join(records), client)


def test_a_replica_added_to_dns_gets_traffic(connect, start_server):
    first = start_server("--max-connection-age", "1")
    port = first.target.rpartition(":")[2]
    with NameServer(("127.0.0.1", 0), None) as names:
        names.addresses = ["127.0.0.1"]
        threading.Thread(target=names.serve_forever, args=[0.05], daemon=True).start()
        target = f"dns://127.0.0.1:{names.server_address[1]}/warpline.test.:{port}"
        with connect(target, **OPTIONS) as client:
            weights = client.put(B)
            added = start_server("--listen", f"127.0.0.2:{port}")
            names.addresses = ["127.0.0.1", "127.0.0.2"]

            def uses_it():
                check_every_kind_of_call(client, weights)
                time.sleep(0.1)
                return is_used(added)

            wait_until(uses_it)
        names.shutdown()
