"""Devices that fail, callers that vanish, and the server's start and stop."""

import random
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import StartError, backend, wait_until
from raw import (
    Code,
    Stream,
    assert_error,
    assert_product,
    assert_recovered,
    channel,
    connect,
    fails,
    gemm,
    header,
    inject,
    normal,
    one_hot,
    pb,
    put,
    tensor,
    to_array,
)

A, B = normal(0, 4, 64), normal(1, 48, 64)


def test_10000_calls_with_deadlines_and_cancellations_around_the_service_time(start_faulty):
    server = start_faulty("--lanes", "2", "--log-level", "warning")
    inject(server, "slow")
    product = pb.GemmRequest(a=tensor(A), b=tensor(B))
    want = to_array(connect(server).Gemm(product))
    assert_product(want, A, B)

    def unary(stub, token, patience, cancel):
        call = stub.Sample.future(one_hot(token), timeout=None if cancel else patience)
        try:
            assert call.result(patience if cancel else None).tokens == [token]
        except grpc.FutureTimeoutError:
            call.cancel()
            return Code.CANCELLED
        return Code.OK

    def streamed(stub, patience):
        assert (to_array(stub.Gemm(product, timeout=patience)) == want).all()
        return Code.OK

    def tagged(stream, token, patience, cancel):
        stream.send(1, sample=one_hot(token), timeout_us=int(patience * 3e5))
        if cancel:
            stream.send(1, cancel={})
        reply = stream.read()
        assert reply.error.code or reply.sample.tokens == [token]
        return next(code for code in Code if code.value[0] == reply.error.code)

    def caller(seed):
        draw, stub, codes = random.Random(seed), connect(server), Counter()
        stream = Stream(stub)
        # Halved after a success and doubled otherwise, so it stays near the service time.
        scale = 0.01
        for i in range(2500):
            token, patience, cancel = i % 16, draw.uniform(0, scale), draw.random() < 0.4
            try:
                if i % 3 == 0:
                    code = unary(stub, token, patience, cancel)
                elif i % 3 == 1:
                    code = streamed(stub, patience)
                else:
                    code = tagged(stream, token, patience, cancel)
            except grpc.RpcError as error:
                code = error.code()
            scale = min(scale * (0.5 if code == Code.OK else 2) ** 0.2, 0.05)
            codes[code] += 1
        stream.close()
        return codes

    with ThreadPoolExecutor(4) as pool:
        codes = sum(pool.map(caller, range(4)), Counter())
    print(codes)
    assert set(codes) == {Code.OK, Code.CANCELLED, Code.DEADLINE_EXCEEDED}
    assert_recovered(server)


class Cable:
    """A TCP relay to the server that breaks after it has carried `budget` bytes."""

    def __init__(self, server, budget):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._budget = budget
        threading.Thread(target=self._relay, args=[int(server.target.split(":")[1])]).start()

    def _relay(self, port):
        with self._listener:
            near = self._listener.accept()[0]
        with near, socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=self._carry, args=[far, near])
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, sink):
        try:
            while self._budget > 0 and (data := source.recv(65536)):
                self._budget -= len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass


def test_connections_dropped_in_the_middle_of_streams(start_server):
    server = start_server()
    a, b = normal(0, 1100, 8), normal(1, 4096, 8)
    large = normal(2, 1000, 1000)
    for budget in range(1000, 8_000_000, 333_333):
        stream = Stream(connect(Cable(server, budget)))
        stream.send(1, create_temporary=header(b))
        stream.send(2, gemm={"a": tensor(a), "b": tensor(b)})
        stream.send(3, put={"header": header(large), "data": large.tobytes()[:-2]})
        with fails(Code.UNAVAILABLE):
            list(stream.call)
    assert_recovered(server)


def test_deleting_weights_lets_their_calls_finish(start_faulty):
    server = start_faulty()
    stub = connect(server)
    weights = put(stub, B)
    inject(server, "stall")
    call = stub.Gemm(pb.GemmRequest(a=tensor(A), weights=weights))
    wait_until(lambda: server.metric("warpline_busy_lanes") == 1)
    stub.DeleteTensor(pb.DeleteTensorRequest(id=weights))
    assert server.metric("warpline_weights_bytes") > 0
    inject(server, "resume")
    assert_product(to_array(call), A, B)
    assert_recovered(server)


def test_earlier_data_never_shows_in_a_later_odd_sized_result(start_server):
    stub = connect(start_server("--lanes", "1"))
    poison = normal(0, 300, 512) * float("nan")
    for m, n, k in (1, 1, 1), (3, 7, 9), (5, 130, 72), (65, 129, 257):
        gemm(stub, poison, b=tensor(poison))
        a, b = normal(m, m, k), normal(n, n, k)
        assert_product(gemm(stub, a, b=tensor(b)), a, b)


@pytest.mark.parametrize(
    ("fault", "code"), [("oom", Code.RESOURCE_EXHAUSTED), ("error", Code.INTERNAL)]
)
def test_an_error_that_the_device_survives_fails_one_request(start_faulty, fault, code):
    server = start_faulty()
    inject(server, fault)
    with fails(code):
        gemm(connect(server), A, b=tensor(B))
    assert_recovered(server)


@pytest.mark.parametrize("fault", ["lose", "hang", "wild"])
def test_a_lost_device_or_hung_lane_fails_pending_calls_and_exits(start_faulty, fault):
    if fault == "wild" and backend() != "cuda":
        pytest.skip("a real illegal access needs a GPU")
    server = start_faulty("--lanes", "1", "--lane-timeout", 2 if fault == "hang" else 60)
    stub = connect(server)
    weights = put(stub, B)
    health = channel(server).unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(health) == b"\x08\x01"
    inject(server, "stall")
    running = stub.Gemm(pb.GemmRequest(a=tensor(A), weights=weights))
    wait_until(lambda: server.metric("warpline_busy_lanes") == 1)
    stream = Stream(stub)
    stream.send(1, sample=one_hot(1))
    wait_until(lambda: server.metric("warpline_queue_jobs") == 1)
    if fault != "hang":
        inject(server, fault)
        inject(server, "resume")
    with fails(Code.UNAVAILABLE):
        list(running)
    assert_error(stream.read(), Code.UNAVAILABLE)
    assert next(health) == b"\x08\x02"
    assert server.wait() == 1
    cause = {"lose": "the GPU failed", "hang": "--lane-timeout", "wild": "illegal"}[fault]
    assert cause in server.log()


def test_a_launch_that_hangs_for_a_lone_caller_holds_up_nothing_else(start_faulty):
    """By then the spare pollers are resting."""
    server = start_faulty("--lanes", "1", "--rpc-threads", "2", "--lane-timeout", "2")
    stream = Stream(connect(server))
    for _ in range(50):
        assert stream.ask(sample=one_hot(1)).sample.tokens == [1]
    inject(server, "stall")
    stream.send(1, sample=one_hot(1))
    stream.send(2, sample=one_hot(1))
    stream.send(2, cancel={})
    assert_error(stream.read(), Code.CANCELLED)
    assert channel(server).unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
    assert_error(stream.read(), Code.UNAVAILABLE)
    assert server.wait() == 1


@pytest.mark.parametrize(
    ("kernel", "words"),
    [("gemm", "GEMM with M="), ("sample", "gives token"), ("screen", "the screen")],
)
@pytest.mark.heavy
def test_a_device_with_wrong_values_is_refused(start_faulty, kernel, words):
    with pytest.raises(StartError, match=f"device 0 failed its self-check: .*{words}"):
        start_faulty(env={"WARPLINE_FAULT": kernel})


@pytest.mark.heavy
def test_a_sound_device_passes_the_self_check(start_faulty):
    assert_recovered(start_faulty(env={"WARPLINE_FAULT": "none"}))


def test_sigterm_finishes_admitted_work_and_ends_the_rest(start_faulty):
    server = start_faulty("--drain-delay", "1.5", "--drain-timeout", "3")
    stub = connect(server)
    idle, busy = Stream(stub), Stream(stub)
    never_reads = Stream(connect(server, ("grpc.http2.bdp_probe", 0)))
    never_reads.send(1, gemm={"a": tensor(normal(0, 2048, 1)), "b": tensor(normal(1, 4096, 1))})
    wait_until(lambda: server.metric("warpline_requests_total", operation="gemm") == 1)
    inject(server, "stall")
    busy.send(1, sample=one_hot(3))
    assert server.get("/readyz")[0] == 200
    server.process.terminate()
    wait_until(lambda: server.get("/readyz")[0] == 503)
    assert server.get("/healthz")[0] == 200
    late = stub.Sample.future(one_hot(5))
    with fails(Code.UNAVAILABLE, "stopping"):
        idle.read()
    inject(server, "resume")
    assert late.result().tokens == [5]
    assert busy.read().sample.tokens == [3]
    with fails(Code.UNAVAILABLE, "stopping"):
        busy.read()
    assert server.wait() == 0


def test_sigterm_exits_in_time_though_a_launch_is_stuck(start_faulty):
    server = start_faulty("--drain-timeout", "0.1")
    inject(server, "stall")
    call = connect(server).Sample.future(one_hot(1))
    wait_until(lambda: server.metric("warpline_busy_lanes") == 1)
    assert server.stop() == 0
    assert call.code() == Code.UNAVAILABLE


def test_an_address_in_use_is_an_error(start_server, tmp_path):
    first = start_server()
    for flag, address in [
        ("--listen", first.target),
        ("--listen", first.target.replace("127.0.0.1", "localhost")),
        ("--admin-listen", first.admin),
        ("--listen", start_server("--listen", f"unix:{tmp_path}/socket").target),
    ]:
        with pytest.raises(StartError, match=f"{flag}: .*already in use"):
            start_server(flag, address)
    assert_recovered(first)


def test_the_choice_of_back_end_is_never_silent(start_server):
    if backend() == "cuda":
        assert 'backend="cuda"' in start_server("--backend", "auto").log()
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    with pytest.raises(StartError, match="no usable GPU|built without CUDA"):
        start_server("--backend", "cuda", env=hidden)
    try:
        assert (
            "no NVIDIA GPU: serving from the CPU"
            in start_server("--backend", "auto", env=hidden).log()
        )
    except StartError as error:
        assert error.args[0].count("--backend cpu") == 1
