"""The Python client against a scripted server: what it sends, and what it does about failures."""

import asyncio
import concurrent.futures
import pickle
import random
import socket
import struct
import threading

import grpc
import numpy as np
import pytest
import warpline
from python_clients import FORMS, connect
from warpline import _wire
from warpline.v1 import warpline_pb2 as pb
from warpline.v1 import warpline_pb2_grpc

Code = grpc.StatusCode
BUSY = (Code.RESOURCE_EXHAUSTED, "--max-admitted-bytes is reached; try again")
STOPPING = (Code.UNAVAILABLE, "stopping")
PROBS = np.ones((12, 4), np.float32)
ONE_ROW = PROBS[0].nbytes

both_forms = pytest.mark.parametrize("form", FORMS)


class Scripted(warpline_pb2_grpc.WarplineServiceServicer):
    """Answers each row with its number, unless `fail(request)` gives a code and a message."""

    def __init__(self):
        self.fail = lambda request: None
        self.requests = []
        self.peers = set()
        self.metadata = None
        self.ended = threading.Event()

    def Sample(self, request, context):
        self.requests.append(request)
        self.peers.add(context.peer())
        self.metadata = dict(context.invocation_metadata())
        context.add_callback(self.ended.set)
        if failure := self.fail(request):
            context.abort(*failure)
        first = request.first_row
        return pb.SampleResponse(tokens=range(first, first + request.probs.shape[0]))

    def Run(self, requests, context):
        """Takes uploads of one piece."""
        for request in requests:
            if request.put.HasField("header"):
                continue
            self.requests.append(request)
            reply = pb.RunResponse(tag=request.tag, done=True)
            if (failure := self.fail(request)) == STOPPING:
                context.abort(*failure)
            elif failure:
                reply.error.code, reply.error.message = failure[0].value[0], failure[1]
            else:
                reply.put.tensor.CopyFrom(pb.TensorInfo(id="stored", dtype=pb.D_TYPE_F16))
            yield reply

    def fail_with(self, *failures):
        left = list(failures)
        self.fail = lambda request: left.pop(0) if left else None


@pytest.fixture
def scripted():
    servicer = Scripted()
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(16))
    warpline_pb2_grpc.add_WarplineServiceServicer_to_server(servicer, server)
    servicer.target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(0).wait()


@both_forms
def test_ranges_share_a_seed_and_take_several_connections(form, scripted):
    options = {"connections": 3, "piece_bytes": ONE_ROW, "metadata": {"x-request-id": "r1"}}
    # No range is answered until three are under way.
    together = threading.Barrier(3, timeout=30)
    scripted.fail = lambda request: together.wait() < 0
    with connect(form, scripted.target, **options) as client:
        result = client.sample(PROBS)
    assert result.tokens.tolist() == list(range(12))
    assert {(r.seed, tuple(r.step)) for r in scripted.requests} == {(result.seed, (0,))}
    assert len(scripted.peers) == 3
    assert scripted.metadata["x-request-id"] == "r1"


@both_forms
def test_passing_failures_are_retried_with_the_same_request(form, scripted):
    scripted.fail_with(STOPPING, BUSY, (Code.CANCELLED, "CANCELLED"), BUSY)
    with connect(form, scripted.target) as client:
        assert len(client.sample(PROBS).tokens) == 12
    assert scripted.requests == [scripted.requests[0]] * 5


@both_forms
def test_an_upload_is_retried_on_its_stream_and_on_a_new_one(form, scripted):
    scripted.fail_with(BUSY, STOPPING)
    with connect(form, scripted.target) as client:
        assert client.put(PROBS).id == "stored"
    assert [request.tag for request in scripted.requests] == [0, 1, 0]


@both_forms
@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (Code.INVALID_ARGUMENT, warpline.InvalidArgumentError),
        (Code.NOT_FOUND, warpline.NotFoundError),
        (Code.FAILED_PRECONDITION, warpline.FailedPreconditionError),
        (Code.RESOURCE_EXHAUSTED, warpline.ResourceExhaustedError),
        (Code.DEADLINE_EXCEEDED, warpline.DeadlineExceededError),
        (Code.INTERNAL, warpline.Error),
    ],
)
@pytest.mark.parametrize("method", ["sample", "put"])
def test_other_failures_are_raised_at_once(form, code, kind, method, scripted):
    scripted.fail = lambda request: (code, "the cause")
    with connect(form, scripted.target) as client, pytest.raises(kind, match="the cause") as raised:
        getattr(client, method)(PROBS)
    assert len(scripted.requests) == 1
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.code, str(copy)) == (kind, code, str(raised.value))


@both_forms
def test_retries_back_off_and_end_with_the_timeout_or_retry_for(form, scripted):
    scripted.fail = lambda request: BUSY
    with connect(form, scripted.target) as client, pytest.raises(TimeoutError):
        client.sample(PROBS, timeout=0.2)
    assert len(scripted.requests) < 10
    with (
        connect(form, scripted.target, retry_for=0.05) as client,
        pytest.raises(warpline.ResourceExhaustedError, match="max-admitted-bytes"),
    ):
        client.sample(PROBS)


@both_forms
def test_retry_for_is_not_spent_again_on_a_new_stream(form, scripted):
    scripted.fail = lambda request: BUSY
    with (
        connect(form, scripted.target, retry_for=0.05) as client,
        pytest.raises(warpline.ResourceExhaustedError, match="max-admitted-bytes"),
    ):
        client.put(PROBS)
    assert [request.tag for request in scripted.requests].count(0) == 1


@both_forms
def test_the_earliest_failing_range_gives_the_error(form, scripted):
    later_failed = threading.Event()

    def fail(request):
        if request.first_row == 0:
            later_failed.wait(30)
        later_failed.set()
        return Code.INVALID_ARGUMENT, f"row {request.first_row}"

    scripted.fail = fail
    with (
        connect(form, scripted.target, connections=2, piece_bytes=ONE_ROW) as client,
        pytest.raises(ValueError, match="row 0"),
    ):
        client.sample(PROBS)
    assert len(scripted.requests) == 2


@both_forms
@pytest.mark.parametrize("method", ["sample", "put"])
def test_a_silent_server_meets_the_timeout(form, method, scripted):
    release = threading.Event()
    scripted.fail = lambda request: release.wait(30) and None
    with connect(form, scripted.target) as client, pytest.raises(warpline.DeadlineExceededError):
        getattr(client, method)(PROBS, timeout=0.1)
    release.set()


@both_forms
@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.sample(PROBS, timeout=30),
        lambda client: client.gemm(PROBS, PROBS, timeout=30),
    ],
)
def test_a_target_that_never_answered_is_not_waited_for(form, call):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with (
            connect(form, target, retry_for=3600, piece_bytes=ONE_ROW) as client,
            pytest.raises(warpline.UnavailableError, match=f"{target} is unavailable"),
        ):
            call(client)


@both_forms
@pytest.mark.parametrize("method", ["sample", "gemm", "put"])
def test_a_write_that_fills_the_socket_meets_the_timeout(form, method):
    """The peer opens HTTP/2's windows wide and reads nothing, as a frozen server may."""
    settings = struct.pack(">IBIHI", 6 << 8 | 4, 0, 0, 4, 2**30)
    window_update = struct.pack(">IBII", 4 << 8 | 8, 0, 0, 2**30)
    returned = threading.Event()

    def freeze():
        with listener.accept()[0] as peer:
            peer.sendall(settings + window_update)
            return returned.wait(10)

    arguments = [np.zeros((32, 2**17), np.float32), *(["head"] if method == "gemm" else [])]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
    ):
        listener.settimeout(30)
        still_frozen = thread.submit(freeze)
        with connect(form, f"127.0.0.1:{listener.getsockname()[1]}", piece_bytes=2**24) as client:
            with pytest.raises(warpline.DeadlineExceededError):
                getattr(client, method)(*arguments, timeout=0.3)
            returned.set()
        assert still_frozen.result()


def test_cancelling_a_task_cancels_its_rpc(scripted):
    arrived = threading.Event()
    scripted.fail = lambda request: arrived.set() or (scripted.ended.wait(30) and None)

    async def main():
        async with warpline.AsyncClient(scripted.target, connections=2, piece_bytes=1) as client:
            task = asyncio.create_task(client.sample(PROBS))
            assert await asyncio.to_thread(arrived.wait, 30)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await asyncio.to_thread(scripted.ended.wait, 20)

    asyncio.run(main())
    assert len(scripted.requests) <= 2


@both_forms
def test_a_closed_client_says_so(form, scripted):
    with connect(form, scripted.target) as client:
        client.sample(PROBS)
        client.close()
        with pytest.raises(RuntimeError, match="the client is closed"):
            client.sample(PROBS)


def test_closing_ends_a_call_under_way(scripted):
    client = warpline.Client(scripted.target)
    scripted.fail = lambda request: client.close()
    with pytest.raises(RuntimeError, match="the client is closed"):
        client.sample(PROBS)


def test_framing_agrees_with_protobuf():
    rng = random.Random(1)
    for size in [0, 1, 127, 128, 16383, 16384, 2**21, *(rng.randrange(300) for _ in range(100))]:
        data = rng.randbytes(size)
        # Read as a Tensor, these are unknown fields of each wire type.
        unknown = pb.Timing(total_us=rng.random(), launch_rows=-1).SerializeToString()
        unknown += b"\x3d" + rng.randbytes(4) + b"\x42\x01x"
        header = pb.Tensor(dtype=pb.D_TYPE_F16, shape=[rng.getrandbits(62), size])
        framed = b"".join(_wire.frame(header, data=[data[:3], memoryview(data)[3:]]))
        for serialized in (unknown + framed, framed + unknown):
            expected = pb.Tensor.FromString(serialized)
            assert (expected.shape, expected.data) == (header.shape, data)
            expected.ClearField("data")
            assert _wire.split(pb.Tensor, memoryview(serialized), "data") == (expected, data)
