"""The Python client's own connections: bundles, HTTP/2, and the way back to grpcio."""

import asyncio
import random
import socket
import struct
import threading

import numpy as np
import pytest
import raw
import warpline
from harness import wait_until
from python_clients import FORMS, connect, leave_all_to_grpcio, run_program
from relay import Relay
from scenarios import in_background, integers, one_hot, paused, product, served, target_of, within
from scripted import BUSY
from warpline._direct.http2 import Http2Stream
from warpline._target import endpoint_of
from warpline.v1 import warpline_pb2 as pb

both_forms = pytest.mark.parametrize("form", FORMS)
A, B = integers(96, 256), integers(64, 256)


@pytest.fixture
def no_grpcio(monkeypatch):
    """Fails a test whose operations do not all go on lines."""

    def refuse(*_, **__):
        raise AssertionError("an operation went through grpcio")

    for name in ("unary", "Stream"):
        monkeypatch.setattr(f"warpline._job.{name}", refuse)
    monkeypatch.setattr("warpline._direct.lines._WAIT_FOR_A_LINE", 30)
    monkeypatch.setattr("warpline._direct.line._PROBE_SECONDS", 30)


def test_tasks_of_one_turn_share_a_bundle(scripted, no_grpcio):
    async def main():
        async with warpline.AsyncClient(scripted.target) as client:
            await client.sample(one_hot(1, 8))
            calls = [client.sample(one_hot(1, 8), first_row=row) for row in range(40)]
            return [result.tokens[0] for result in await asyncio.gather(*calls)]

    assert asyncio.run(main()) == list(range(40))
    assert scripted.bundles == [39]  # The first found the line idle, and did not wait.
    assert len(scripted.peers) == 1


@both_forms
def test_concurrent_calls_keep_their_own_answers_and_errors(form, server, no_grpcio):
    probs = np.random.default_rng(0).random((32, 500), np.float32)
    probs[5::8] = np.nan
    with connect(form, server.target) as client:
        weights = client.put(B)
        alone = client.sample(probs, row_seeds=[7] * 32, step=3, skip_bad_rows=True).tokens

        def check(row):
            for _ in range(20):
                if alone[row] < 0:
                    with pytest.raises(warpline.InvalidArgumentError, match="row 0"):
                        client.sample(probs[row], seed=7, step=3)
                else:
                    assert client.sample(probs[row], seed=7, step=3).tokens == alone[row]
                assert np.array_equal(client.gemm(A[row], weights), product(A[row], B))

        for checking in [in_background(check, row) for row in range(32)]:
            checking.result()


@both_forms
def test_a_timeout_ends_only_its_own_call(form, start_faulty, no_grpcio):
    server = start_faulty()
    with connect(form, server.target) as client:
        raw.inject(server, "stall")
        patient = [in_background(client.sample, np.eye(8)[row]) for row in range(8)]
        for _ in range(3):
            with within(3), pytest.raises(warpline.DeadlineExceededError):
                client.sample(one_hot(1, 8), timeout=0.1)
        raw.inject(server, "resume")
        assert [call.result().tokens[0] for call in patient] == list(range(8))


def test_the_short_cut_sends_what_the_general_way_does(scripted, monkeypatch):
    rng = random.Random(2)
    choices = {"top_k": [None, 0, 5], "top_p": [None, 1, 0.5], "min_p": [None, 0.1]}
    choices |= {"temperature": [None, 0, 0.7], "seed": [0, 2**64 - 1, -1], "step": [0, 2**40]}
    matrix = np.arange(24, dtype=np.float32).reshape(3, 8)
    inputs = [matrix, matrix[0], matrix[:, ::2], matrix.T, matrix.astype(">f4"), np.float16(matrix)]
    with warpline.Client(scripted.target) as client:
        for _ in range(150):
            probs = rng.choice(inputs)
            options = {name: rng.choice(values) for name, values in choices.items()}
            quick = client.sample(probs, **options)
            general = client.sample(probs, **options, first_row=0)
            assert scripted.requests.pop() == scripted.requests.pop()
            assert repr(quick) == repr(general)

        monkeypatch.setattr("warpline._client.run_rows", None)
        assert client.sample(matrix, top_k=5).tokens.tolist() == [0, 1, 2]


def test_the_short_cut_retries_with_its_seed(scripted):
    with warpline.Client(scripted.target) as client:
        client.sample(one_hot(1, 8))
        scripted.fail_with(BUSY, BUSY)
        result = client.sample(one_hot(1, 8))
    assert scripted.requests[1:] == [scripted.requests[1]] * 3
    assert scripted.requests[1].seed == result.seed


@both_forms
@pytest.mark.parametrize("secure", [False, True])
def test_messages_larger_than_the_windows(form, secure, start_server, certificates, no_grpcio):
    server = start_server(*certificates.server_flags * secure)
    tls = warpline.Tls(certificates.ca, certificates.client_cert, certificates.client_key)
    a, b = integers(1024, 8), integers(4096, 8)
    metadata = {"x-request-id": "r" * 300, "blob-bin": bytes(range(100))}
    options = {"tls": tls if secure else None, "piece_bytes": 2**25, "metadata": metadata}
    with connect(form, server.target, connections=1, **options) as client:
        calls = [in_background(client.sample, one_hot(40, 2**17)) for _ in range(3)]
        assert np.array_equal(client.gemm(a, b), product(a, b))
        assert all(call.result().tokens.tolist() == list(range(40)) for call in calls)


@both_forms
def test_metadata_arrives_whole(form, scripted, no_grpcio):
    metadata = {"x-request-id": "r" * 300, "blob-bin": bytes(range(200)), "empty": ""}
    with connect(form, scripted.target, metadata=metadata) as client:
        client.sample(one_hot(1, 8))
    assert metadata.items() <= scripted.metadata.items()


@both_forms
def test_no_call_notices_connections_being_renewed(form, start_server):
    server = start_server("--max-connection-age", "1")
    with Relay(server) as link, connect(form, link.target, retry_for=0) as client:
        calls = []

        def renewed_twice():
            calls.append(client.sample(one_hot(1, 8)).tokens.tolist())
            return link.connections > 3

        wait_until(renewed_twice)
    assert calls == [[0]] * int(served(server, "sample"))


@both_forms
def test_an_idle_line_does_not_hold_up_a_stopping_server(form, start_server):
    server = start_server()
    with connect(form, server.target) as client:
        client.sample(one_hot(1, 8))
        with within(10):  # --drain-timeout is 20 s.
            assert server.stop() == 0
        start_server("--listen", server.target)
        assert client.sample(one_hot(1, 8)).tokens.tolist() == [0]


@both_forms
def test_a_lost_line_costs_no_retry(form, start_faulty):
    server = start_faulty()
    with Relay(server) as link, connect(form, link.target, retry_for=0) as client:
        raw.inject(server, "stall")
        calls = [in_background(client.sample, np.eye(4)[row]) for row in range(4)]
        wait_until(lambda: server.metric("warpline_admitted_bytes"))
        link.cut()
        raw.inject(server, "resume")
        assert [call.result().tokens[0] for call in calls] == list(range(4))


@pytest.fixture
def quick_link(monkeypatch):
    monkeypatch.setattr("warpline._temporary._QUICK_PIECE_SECONDS", 30)
    monkeypatch.setattr("warpline._direct.lines._WAIT_FOR_A_LINE", 30)


@both_forms
def test_later_operands_take_lines_to_a_lone_replica(form, start_server, quick_link, monkeypatch):
    with connect(form, start_server().target, piece_bytes=4096) as client:
        assert np.array_equal(client.gemm(A, B), product(A, B))
        monkeypatch.setattr("warpline._temporary._run_round", None)
        assert np.array_equal(client.gemm(A, -B), product(A, -B))
        assert client.gemm(A, B[:0]).shape == (len(A), 0)
        assert client.info().weights_bytes == 0


@both_forms
def test_operands_keep_to_streams_on_a_slow_link(form, server, monkeypatch):
    monkeypatch.setattr("warpline._temporary._QUICK_PIECE_SECONDS", 0.01)
    monkeypatch.setattr("warpline._temporary._try_on_lines", None)
    with (
        Relay(server, delay=0.02) as link,
        connect(form, link.target, piece_bytes=4096) as client,
    ):
        for _ in range(2):
            assert np.array_equal(client.gemm(A, B), product(A, B))


def test_operands_keep_off_lines_to_several_addresses(start_server, quick_link):
    servers = [start_server(), start_server()]
    with warpline.Client(target_of(servers), piece_bytes=4096) as client:
        client._pool.operands_before_lines = 0  # As if it had met only one of them so far.
        assert np.array_equal(client.gemm(A, B), product(A, B))
        assert client._pool.operands_before_lines <= 0, "it tried lines, and they failed"


@both_forms
def test_operands_leave_lines_that_reach_another_replica(
    form, start_server, quick_link, monkeypatch
):
    first, second = start_server(), start_server()
    # The balancer gives the first eight connections, which are grpcio's, to one replica.
    with (
        Relay(*[first] * 8, *[second] * 100) as balancer,
        connect(form, balancer.target, piece_bytes=4096, retry_for=0) as client,
    ):
        for _ in range(2):
            assert np.array_equal(client.gemm(A, B), product(A, B))
        assert balancer.connections > 8 and served(second, "gemm") == 0
        monkeypatch.setattr("warpline._temporary._try_on_lines", None)
        assert np.array_equal(client.gemm(A, B), product(A, B))


@both_forms
def test_pieces_are_background_work_with_or_without_lines(form, scripted, monkeypatch):
    for _ in range(2):
        scripted.priorities.clear()
        with connect(form, scripted.target, piece_bytes=32) as client:
            client.sample(one_hot(6, 8))
        assert scripted.priorities == [pb.PRIORITY_BACKGROUND] * 6
        leave_all_to_grpcio(monkeypatch)


@both_forms
def test_grpcio_alone_serves_every_call_and_keeps_deadlines(form, start_server, monkeypatch):
    leave_all_to_grpcio(monkeypatch)
    server = start_server()
    with connect(form, server.target, piece_bytes=4096) as client:
        weights = client.put(B, name="head")
        for a, b in [(A[:1], weights), (A, weights), (A, "head"), (A, B)]:
            assert np.array_equal(client.gemm(a, b), product(a, B))
            greedy = client.sample(hidden=a, weights=b, temperature=0)
            assert greedy.tokens.tolist() == product(a, B).argmax(axis=1).tolist()
        with paused(server):
            for probs in (one_hot(1, 8), one_hot(4, 2**19)):
                with within(3), pytest.raises(warpline.DeadlineExceededError):
                    client.sample(probs, timeout=0.2)


def test_ctrl_c_ends_one_call_and_spoils_no_other(server):
    program = """
        import signal, sys, threading, numpy, warpline

        client, rows, stop = warpline.Client(sys.argv[1]), numpy.eye(8, dtype="f4"), []
        client.sample(rows)

        def work(row):
            while not stop:
                assert client.sample(rows[row], timeout=30).tokens == row
            stop.append(row)

        others = [threading.Thread(target=work, args=[row]) for row in (1, 2)]
        for thread in others:
            thread.start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(5):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                while True:
                    assert client.sample(rows[3], timeout=30).tokens == 3
            except KeyboardInterrupt:
                pass
        stop.append(0)
        for thread in others:
            thread.join()
        print(sorted(stop), client.sample(rows[4]).tokens)
    """
    assert run_program(program, server.target) == "[0, 1, 2] [4]\n"


def test_a_forked_child_holds_no_connection_and_draws_its_own_seeds(start_server):
    program = """
        import os, sys, warpline

        def sockets():
            names = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
            return sum(os.readlink(n).startswith("socket") for n in names if os.path.exists(n))

        before = sockets()
        used, unused = warpline.Client(sys.argv[1]), warpline.Client(sys.argv[1])
        used.sample([1.0])
        assert sockets() > before
        if os.fork() == 0:
            assert sockets() == before
            print(unused.sample([1.0]).seed)
            sys.exit()
        assert os.wait()[1] == 0
        print(used.sample([1.0]).seed)
    """
    assert len(set(run_program(program, start_server().target).split())) == 2


@both_forms
def test_another_kind_of_server_is_unavailable(form):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def refuse():
            while True:
                try:
                    connection = listener.accept()[0]
                except OSError:
                    return
                with connection:
                    connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=refuse, daemon=True).start()
        with (
            connect(form, f"127.0.0.1:{listener.getsockname()[1]}") as client,
            pytest.raises(warpline.UnavailableError),
        ):
            client.sample(one_hot(1, 8), timeout=20)
        listener.shutdown(socket.SHUT_RDWR)


def frame(kind, flags, stream, body=b""):
    return struct.pack(">I", len(body))[1:] + struct.pack(">BBI", kind, flags, stream) + body


class RecordedLink:
    """Gives out `chunks`, one at each read, and keeps what is written."""

    def __init__(self, descriptor, chunks):
        self.descriptor, self.chunks, self.unsent, self.written = descriptor, chunks, [], b""

    def write(self, parts, size):
        assert size == sum(map(len, parts))
        self.written += b"".join(parts)

    def flush(self):
        pass

    def read(self):
        return memoryview(self.chunks.pop(0))


def cut_up(rng, data, most):
    pieces = []
    while data:
        pieces.append(data[: (size := rng.randint(1, most))])
        data = data[size:]
    return pieces


@pytest.mark.parametrize("most", [3, 40, 100_000])
def test_messages_survive_any_framing_and_any_window(most):
    rng = random.Random(most)
    messages = [rng.randbytes(rng.choice([0, 1, 5, 9, 300, 20 * most])) for _ in range(30)]
    stream_bytes = b"".join(struct.pack(">BI", 0, len(one)) + one for one in messages)
    opening = frame(4, 0, 0, struct.pack(">HI", 4, 0)) + frame(1, 4, 1, b"headers")
    frames = [
        frame(0, 0, 1, piece) + frame(6, 0, 0, b"pingping") * rng.randint(0, 1)
        for piece in cut_up(rng, stream_bytes, most)
    ]
    with open("/dev/zero", "rb") as always_ready:
        link = RecordedLink(always_ready.fileno(), [opening, *cut_up(rng, b"".join(frames), most)])
        stream = Http2Stream(link, [])
    received = []
    while link.chunks:
        received += map(bytes, stream.receive())
    assert received == messages
    assert link.written.count(frame(6, 1, 0, b"pingping")) == b"".join(frames).count(b"pingping")

    link.written, sent, granted = b"", b"", 0
    for message in messages:
        stream.send(cut_up(rng, message, 10 * most), len(message))
    while stream.congested:
        grant = rng.randint(1, 10 * most)
        granted += grant
        link.chunks.append(b"".join(frame(8, 0, one, struct.pack(">I", grant)) for one in (0, 1)))
        stream.receive()
        stream.flush()
        while link.written:
            size = int.from_bytes(link.written[:3], "big")
            assert size <= 16384 and link.written[:9] == frame(0, 0, 1, bytes(size))[:9]
            sent, link.written = sent + link.written[9 : 9 + size], link.written[9 + size :]
        assert len(sent) == min(granted, len(stream_bytes))
    assert sent == stream_bytes


def test_which_targets_get_lines(monkeypatch):
    """Nothing here connects or looks a name up."""
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    local = ["127.0.0.1:1", "[::1]:1", "ipv4:127.0.0.1:1,127.0.0.2:1", "unix:s", "unix:///a/s"]
    named = ["a.test:1", "dns:///b.a.test:1"]
    others = ["ba.test:1", "dns:c.test:1"]
    never = ["a.test", "dns://127.0.0.1:53/a.test:1", "xds:///a.test:1", "unix-abstract:s"]
    targets = local + named + others + never + ["unix:a%20b", "unix://host/s"]
    assert list(filter(endpoint_of, targets)) == local + named + others
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    assert list(filter(endpoint_of, targets)) == local
    monkeypatch.setenv("no_proxy", "x.test, A.test")
    assert list(filter(endpoint_of, targets)) == local + named
