"""The Python client with several replicas behind one target."""

import concurrent.futures
import socket
import socketserver
import struct
import threading
import time

import numpy as np
import pytest
import warpline
from harness import wait_until
from python_clients import FORMS, connect

rng = np.random.default_rng(0)
PROBS = rng.random((48, 512), np.float32)
A = rng.standard_normal((96, 256)).astype(np.float16)
B = rng.standard_normal((64, 256)).astype(np.float16)
OPTIONS = {"piece_bytes": 4096, "connections": 4}

pytestmark = pytest.mark.parametrize("form", FORMS)


def served(server, operation):
    return server.metric("warpline_requests_total", operation=operation, code="OK")


def target_of(servers):
    return "ipv4:" + ",".join(server.target for server in servers)


def job(client, weights):
    """The bytes of every kind of call."""
    draw = {"top_k": 50, "seed": 7, "step": 3}
    return [
        client.sample(PROBS, **draw).tokens.tobytes(),
        client.sample(hidden=A, weights=weights, **draw).tokens.tobytes(),
        client.gemm(A, weights).tobytes(),
        client.gemm(A, B[::-1]).tobytes(),
    ]


def holds(server):
    with warpline.Client(server.target) as client:
        return client.list()


def is_used(server):
    return holds(server) and served(server, "gemm") and served(server, "sample")


@pytest.fixture
def expected(server):
    with warpline.Client(server.target) as client:
        return job(client, B)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_jobs_survive_a_killed_and_a_restarted_replica(form, count, start_server, expected):
    servers = [start_server() for _ in range(count)]
    stop = threading.Event()
    finished = []

    def work():
        with connect(form, target_of(servers), retry_for=60, **OPTIONS) as client:
            weights = client.put(B)
            while not stop.is_set():
                assert job(client, weights) == expected
                finished.append(True)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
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


def test_operands_go_once_to_each_replica(form, start_server, expected):
    servers = [start_server() for _ in range(3)]
    with connect(form, target_of(servers), **OPTIONS) as client:
        weights = client.put(B)
        wait_until(lambda: job(client, weights) and all(map(holds, servers)))
        assert [served(server, "put") for server in servers] == [1, 1, 1]

        before = [served(server, "temporary") for server in servers]
        assert client.gemm(A, B[::-1]).tobytes() == expected[-1]
    # A replica that takes part sees one creation, each piece of B and one drop.
    requests = {served(s, "temporary") - n for s, n in zip(servers, before, strict=True)}
    assert requests - {0} == {1 + B.nbytes // OPTIONS["piece_bytes"] + 1}
    for server in servers:
        with warpline.Client(server.target) as client:
            client.delete(weights)
            assert client.info().weights_bytes == 0


def test_list_and_delete_cover_every_replica(form, start_server):
    servers = [start_server() for _ in range(3)]
    own = []
    for index, server in enumerate(servers):
        with warpline.Client(server.target) as client:
            shared = client.put(A)
            own.append(client.put(B[index:]))
    with connect(form, target_of(servers)) as client:
        assert client.list() == sorted([shared, *own], key=lambda weights: weights.id)
        client.delete(shared)
        client.delete(own[1])
        with pytest.raises(warpline.NotFoundError, match=shared.id):
            client.delete(shared)
    assert [holds(server) for server in servers] == [[own[0]], [], [own[2]]]


def test_calls_of_one_row_reach_the_replica_that_lacks_the_weights(form, start_server):
    """With two replicas in turn, the stream after a refusal always meets the other one."""
    servers = [start_server(), start_server()]
    with connect(form, target_of(servers), connections=1) as client:
        wait_until(lambda: client.info().replica != client.info().replica)
        weights = client.put(B)
        for _ in range(3):
            client.sample(hidden=A[0], weights=weights)
    assert [holds(server) for server in servers] == [[weights], [weights]]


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


def test_a_replica_added_to_dns_gets_traffic(form, start_server, expected):
    first = start_server("--max-connection-age", "1")
    port = first.target.rpartition(":")[2]
    with NameServer(("127.0.0.1", 0), None) as names:
        names.addresses = ["127.0.0.1"]
        threading.Thread(target=names.serve_forever, args=[0.05], daemon=True).start()
        target = f"dns://127.0.0.1:{names.server_address[1]}/warpline.test.:{port}"
        with connect(form, target, **OPTIONS) as client:
            weights = client.put(B)
            added = start_server("--listen", f"127.0.0.2:{port}")
            names.addresses = ["127.0.0.1", "127.0.0.2"]

            def uses_it():
                assert job(client, weights) == expected
                time.sleep(0.1)
                return is_used(added)

            wait_until(uses_it)
        names.shutdown()
