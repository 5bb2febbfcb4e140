"""The server as a plain generated stub sees it, with none of the client libraries' help."""

import contextlib
import queue

import grpc
import ml_dtypes
import numpy as np
import pytest
from harness import wait_until
from warpline.v1 import warpline_pb2 as pb
from warpline.v1.warpline_pb2_grpc import WarplineServiceStub

Code = grpc.StatusCode
BF16 = ml_dtypes.bfloat16
DTYPES = {
    pb.D_TYPE_F32: np.float32,
    pb.D_TYPE_F16: np.float16,
    pb.D_TYPE_BF16: BF16,
    pb.D_TYPE_I32: np.int32,
}
MIB = 1 << 20


def channel(server, *options, trusts=None, shows=None):
    """A connection of its own. For TLS, it trusts some Certificates and may show a (cert, key)."""
    options = [("grpc.use_local_subchannel_pool", 1), *options]
    if trusts is None:
        return grpc.insecure_channel(server.target, options)
    identity = [path.read_bytes() for path in reversed(shows or [])]
    credentials = grpc.ssl_channel_credentials(trusts.ca.read_bytes(), *identity)
    options.append(("grpc.ssl_target_name_override", "localhost"))
    return grpc.secure_channel(server.target, credentials, options)


def connect(server, *options, **tls):
    return WarplineServiceStub(channel(server, *options, **tls))


def header(array, **fields):
    dtype = next(code for code, kind in DTYPES.items() if array.dtype == kind)
    return {"dtype": dtype, "shape": array.shape, **fields}


def tensor(array):
    array = np.asarray(array, getattr(array, "dtype", np.float32))
    return pb.Tensor(**header(array), data=array.tobytes())


def to_array(ranges):
    return np.concatenate(
        [np.frombuffer(one.c.data, DTYPES[one.c.dtype]).reshape(one.c.shape) for one in ranges]
    )


def normal(seed, *shape, dtype=np.float16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def assert_product(c, a, b):
    want = a.astype(np.float64) @ b.astype(np.float64).T
    assert c.shape == want.shape
    assert (np.abs(c.astype(np.float64) - want) <= 0.01 * np.maximum(1, np.abs(want))).all()


def pieces(array, size=MIB, **fields):
    yield pb.PutTensorRequest(header=header(array, **fields))
    data = array.tobytes()
    for start in range(0, len(data), size):
        yield pb.PutTensorRequest(data=data[start : start + size])


def put(stub, array, **options):
    return stub.PutTensor(pieces(array, **options)).tensor.id


def head_logits(hidden, matrix, bias=0, scale=1, soft_cap=None):
    """In float64."""
    logits = scale * (hidden.astype(np.float64) @ matrix.astype(np.float64).T + bias)
    return logits if soft_cap is None else soft_cap * np.tanh(logits / soft_cap)


def gemm(stub, a, **fields):
    return to_array(stub.Gemm(pb.GemmRequest(a=tensor(a), **fields)))


def one_hot(token, vocabulary=16):
    return pb.SampleRequest(probs=tensor(np.eye(1, vocabulary, token, np.float32)))


@contextlib.contextmanager
def fails(code, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    for word in words:
        assert word in caught.value.details()


def assert_error(reply, code, *words):
    assert reply.done
    assert reply.error.code == code.value[0], reply.error.message
    for word in words:
        assert word in reply.error.message


class Stream:
    """A Run call."""

    def __init__(self, stub):
        self._requests = queue.Queue()
        self.call = stub.Run(iter(self._requests.get, None), timeout=240)

    def send(self, tag, **fields):
        self._requests.put(pb.RunRequest(tag=tag, **fields))

    def read(self):
        return next(self.call)

    def ask(self, **fields):
        self.send(0, **fields)
        return self.read()

    def close(self):
        """Ends the input, and returns the replies that were still to come."""
        self._requests.put(None)
        return list(self.call)


def inject(server, fault):
    """Gives faulty-server an order."""
    print(fault, file=server.process.stdin, flush=True)
    assert server.process.stdout.readline() == "ok\n"


def assert_recovered(server, weights_bytes=0):
    """Good requests get the right answers, and every pool is back where it began."""
    pools = ["queue_jobs", "queue_bytes", "busy_lanes", "admitted_bytes", "streams", "connections"]

    def settled():
        levels = [server.metric("warpline_" + name) for name in [*pools, "weights_bytes"]]
        return levels == [0] * len(pools) + [weights_bytes]

    wait_until(settled)
    stub = connect(server)
    a, b = normal(1, 3, 40), normal(2, 5, 40)
    assert stub.Sample(one_hot(7)).tokens == [7]
    assert_product(gemm(stub, a, b=tensor(b)), a, b)
    wait_until(settled)
