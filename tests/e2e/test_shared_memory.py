"""The server's side of shared memory, with callers that keep the rules and callers that do not."""

import concurrent.futures
import contextlib
import fcntl
import os
import queue
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
from harness import wait_until
from raw import (
    BF16,
    MIB,
    Code,
    assert_recovered,
    connect,
    fails,
    gemm,
    header,
    inject,
    normal,
    pb,
    put,
    tensor,
)
from raw_regions import SEALS, Caller, memfd

DRAW = {"seed": 5, "step": [0], "top_k": [50]}
FLAGS = ["--max-shared-bytes", "256MiB", "--max-weights-bytes", "1GiB"]


@pytest.fixture(scope="module")
def server(start_shared_server):
    with tempfile.TemporaryDirectory() as folder:
        yield start_shared_server("--listen", f"unix:{folder}/s", *FLAGS, program="faulty-server")


@pytest.fixture(autouse=True)
def nothing_leaks(server):
    yield
    wait_until(lambda: held(server) == (0, 0, 0))
    stub = connect(server)
    for weights in stub.ListTensors(pb.ListTensorsRequest()).tensors:
        stub.DeleteTensor(pb.DeleteTensorRequest(id=weights.id))
    assert_recovered(server)


@pytest.fixture
def caller(server):
    with Caller(server) as made:
        yield made


def held(server):
    """The server's regions, their bytes, and its mappings and descriptors of the tests' memfds."""
    process = Path(f"/proc/{server.pid}")
    links = []
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    memfds = ((process / "maps").read_text() + " ".join(links)).count("memfd:test")
    return server.metric("warpline_shared_regions"), server.metric("warpline_shared_bytes"), memfds


def assert_refused(error, code, words):
    assert error.code == code.value[0], error.message
    assert words in error.message


@pytest.mark.parametrize("rows", [1, 3, 70])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_sampling_gives_the_bits_that_grpc_gives(caller, rows, dtype):
    logits = normal(rows, rows, 20_001, dtype=dtype)
    mask = np.random.default_rng(rows).integers(0, 2**31, (rows, 626), np.int32)
    region = caller.add(1, 8 * MIB)
    responses = [
        caller.sample(logits=place(logits), allowed_tokens=place(mask), logprobs=2, **DRAW)
        for place in (tensor, region.tensor)
    ]
    for response in responses:
        response.ClearField("timing")
    assert responses[0] == responses[1]


@pytest.mark.parametrize("rows", [0, 2, 1500])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("resident", [False, True])
def test_a_gemm_writes_the_bits_that_grpc_gives_and_nothing_else(caller, rows, dtype, resident):
    a, b = normal(1, rows, 72, dtype=dtype), normal(2, 1999, 72, dtype=dtype)
    expected = gemm(caller.stub, a, b=tensor(b))
    region = caller.add(1, 8 * MIB)
    right = {"weights": put(caller.stub, b)} if resident else {"b": region.tensor(b)}
    left, (c, into) = region.tensor(a), region.array(np.zeros_like(expected))
    before = region.bytes.copy()
    [reply] = caller.gemm(a=left, into=into, first_row=7, **right)
    assert (reply.first_row, reply.c.shape, reply.c.data) == (7, [rows, 1999], b"")
    assert np.array_equal(c, expected)
    c[...] = 0
    assert np.array_equal(region.bytes, before)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_temporary_is_written_from_a_region(caller, dtype):
    a, b = normal(1, 3, 64), normal(2, 700, 64, dtype=dtype)
    requests = queue.Queue()
    replies = caller.run(iter(requests.get, None))
    requests.put(pb.RunRequest(create_temporary=header(b)))
    temporary = next(replies).put.tensor.id
    _, where = caller.add(1, MIB).array(b)
    requests.put(pb.RunRequest(write_temporary={"id": temporary, "shared": where}))
    assert not next(replies).error.code
    c = gemm(caller.stub, a, weights=temporary)
    requests.put(None)
    assert np.array_equal(c, gemm(caller.stub, a, b=tensor(b)))


def test_shared_and_sent_rows_mix_in_a_launch_and_a_failed_one_gets_nothing(caller):
    weights = put(caller.stub, normal(0, 512, 512))
    region = caller.add(1, 4 * MIB)
    inputs = [normal(i, 40, 512) for i in range(6)]
    inputs[4] = np.full((40, 512), 1e9, np.float32)  # Too large for f16.
    results, bundle = [], []
    for tag, a in enumerate(inputs):
        c, into = region.array(np.zeros((40, 512), np.float16))
        place = region.tensor if tag % 3 else tensor
        fields = {"a": place(a), "weights": weights, "into": into, "result_dtype": pb.D_TYPE_F16}
        results.append(c)
        bundle.append(pb.RunRequest(tag=tag, gemm=fields))
    messages = caller.run(iter([pb.RunRequest(bundle=bundle)]))
    replies = {reply.tag: reply for message in messages for reply in message.bundle or [message]}
    assert_refused(replies.pop(4).error, Code.INVALID_ARGUMENT, "does not fit")
    assert not results[4].any()
    for tag, reply in replies.items():
        assert reply.gemm.timing.launch_rows == 240
        assert np.array_equal(results[tag], gemm(caller.stub, inputs[tag], weights=weights))


def test_only_a_sealed_writable_memfd_is_taken(caller, tmp_path):
    (tmp_path / "file").write_bytes(bytes(4096))
    with contextlib.ExitStack() as stack:
        files = [memfd(4096, seals) for seals in (0, fcntl.F_SEAL_SHRINK, fcntl.F_SEAL_GROW)]
        files += [open(tmp_path / "file", "r+b"), *map(open, os.pipe())]  # noqa: SIM115
        for file in map(stack.enter_context, files):
            assert_refused(caller.ask(file, add=1), Code.INVALID_ARGUMENT, "F_SEAL_SHRINK")
        assert_refused(caller.ask(add=1), Code.INVALID_ARGUMENT, "memfd")
        empty, read_only = map(
            stack.enter_context, [memfd(0), memfd(9, SEALS | fcntl.F_SEAL_WRITE)]
        )
        assert_refused(caller.ask(empty, add=1), Code.INVALID_ARGUMENT, "empty")
        assert_refused(caller.ask(read_only, add=1), Code.PERMISSION_DENIED, "writing")


def test_malformed_packets_change_nothing_and_spare_descriptors_are_closed(server, caller):
    with memfd(4096) as file:
        assert_refused(caller.ask(file, add=1, key="short"), Code.INVALID_ARGUMENT, "32 hex")
        assert_refused(caller.ask(file), Code.INVALID_ARGUMENT, "add or remove")
        assert_refused(caller.ask(file, add=1, key=32 * "0"), Code.INVALID_ARGUMENT, "differs")
        assert_refused(caller.ask(file, remove=1), Code.FAILED_PRECONDITION, "no region 1")
        caller.socket.send(b"\xff" * 5000)
        assert b"not a RegionRequest" in caller.socket.recv(4096)
        assert not caller.ask(*[file] * 20, add=1).code
        assert_refused(caller.ask(file, add=1), Code.INVALID_ARGUMENT, "already exists")
    wait_until(lambda: held(server) == (1, MIB, 1))


def test_a_caller_cannot_name_anothers_region(server, caller):
    region = caller.add(1, MIB)
    probs = region.tensor(np.eye(1, 16, 7, np.float32))
    into = region.array(np.zeros((1, 1), np.float16))[1]
    one = tensor(np.ones((1, 1), np.float16))
    with Caller(server) as other, Caller(server, caller.key) as copycat, memfd(MIB) as file:
        for metadata in (other.metadata, [], [("warpline-regions", "")]):
            with fails(Code.FAILED_PRECONDITION, "probs: there is no region 1"):
                other.stub.Sample(pb.SampleRequest(probs=probs), metadata=metadata)
        with fails(Code.FAILED_PRECONDITION, "into: there is no region 1"):
            other.gemm(a=one, b=one, into=into)
        assert_refused(other.ask(remove=1), Code.FAILED_PRECONDITION, "no region 1")
        assert_refused(copycat.ask(remove=1), Code.ALREADY_EXISTS, "another connection")
        assert_refused(copycat.ask(file, add=2), Code.ALREADY_EXISTS, "another connection")
        own = other.add(1, MIB).tensor(np.eye(1, 16, 3, np.float32))
        assert own == probs
        assert other.sample(probs=own).tokens == [3]
    assert caller.sample(probs=probs).tokens == [7]
    assert caller.key not in server.log()


@pytest.mark.parametrize(
    ("offset", "length"), [(MIB - 63, 64), (MIB + 1, 0), (-1, 64), (2**63 - 1, 64), (64, -64)]
)
def test_bytes_outside_the_region_are_refused(caller, offset, length):
    caller.add(1, MIB)
    where = pb.SharedBytes(region=1, offset=offset, length=length)
    with fails(Code.INVALID_ARGUMENT, "probs:", "not inside region 1"):
        caller.sample(probs=pb.Tensor(dtype=pb.D_TYPE_F32, shape=[1, 16], shared=where))
    a, b = tensor(normal(0, 1, 8)), tensor(normal(0, 32, 8))
    with fails(Code.INVALID_ARGUMENT, "into:", "not inside region 1"):
        caller.gemm(a=a, b=b, into=where)


def test_sizes_must_match_and_a_tensor_has_one_home(caller):
    region = caller.add(1, MIB)
    a = region.tensor(normal(0, 2, 8))
    with fails(Code.INVALID_ARGUMENT, "into:", "needs 8 bytes, got 32"):
        caller.gemm(a=a, b=a, into=a.shared)
    with fails(Code.INVALID_ARGUMENT, "b:", "needs 48 bytes, got 32"):
        caller.gemm(a=a, b=pb.Tensor(dtype=a.dtype, shape=[3, 8], shared=a.shared))
    with fails(Code.INVALID_ARGUMENT, "b: has both"):
        caller.gemm(a=a, b=pb.Tensor(dtype=a.dtype, shape=a.shape, shared=a.shared, data=bytes(32)))
    head = header(normal(0, 16, 8), bias=region.tensor(normal(0, 16)))
    [reply] = caller.run(iter([pb.RunRequest(create_temporary=head)]))
    assert_refused(reply.error, Code.INVALID_ARGUMENT, "bias: cannot be in shared memory")


def test_rewriting_bytes_during_a_call_harms_only_that_call(server, caller):
    logits, a, b = normal(0, 4, 30_000, dtype=np.float32), normal(1, 90, 64), normal(2, 300, 64)
    weights = put(caller.stub, b)
    region = caller.add(1, 2 * MIB)
    rows = {"logits": region.tensor(logits), "skip_bad_rows": True, "logprobs": 3, **DRAW}
    rows["allowed_tokens"] = region.tensor(np.full((4, 938), -1, np.int32))
    into = region.array(np.zeros((90, 300), np.float16))[1]
    products = [region.tensor(a), region.tensor(a.astype(np.float32))]
    noise = np.random.default_rng(0).integers(0, 256, (2, len(region.bytes)), np.uint8)
    noise[1] &= 0x3B  # Small and finite, so that some calls succeed.
    over = threading.Event()

    def rewrite():
        while not over.is_set():
            for content in noise:
                region.bytes[:] = content

    expected = caller.sample(logits=tensor(logits), **DRAW).tokens
    expected_c = gemm(caller.stub, a, weights=weights)
    bystander = connect(server)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        threads.submit(rewrite)
        try:
            for turn in range(40):
                beside = bystander.Sample.future(pb.SampleRequest(logits=tensor(logits), **DRAW))
                beside_c = threads.submit(gemm, bystander, a, weights=weights)
                assert all(-1 <= token < 30_000 for token in caller.sample(**rows).tokens)
                try:
                    caller.gemm(a=products[turn % 2], weights=weights, into=into)
                except grpc.RpcError as error:
                    assert error.code() == Code.INVALID_ARGUMENT  # noqa: PT017
                assert beside.result().tokens == expected
                assert np.array_equal(beside_c.result(), expected_c)
        finally:
            over.set()


DYING_CALLER = """
import sys, types
import numpy as np
from raw import normal
from raw_regions import Caller

caller = Caller(types.SimpleNamespace(target=sys.argv[1]))
region = caller.add(1, 2**25)
into = region.array(np.zeros((5000, 2048), np.float16))[1]
caller.gemm(a=region.tensor(normal(0, 5000, 64)), weights=sys.argv[2], into=into)
"""


def test_a_caller_that_dies_in_mid_call_keeps_its_region_until_the_work_ends(server):
    weights = put(connect(server), normal(0, 2048, 64))
    inject(server, "stall")
    try:
        command = [sys.executable, "-c", DYING_CALLER, server.target, weights]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(command, env=environment) as dying:
            try:
                wait_until(lambda: server.metric("warpline_busy_lanes") > 0, 60)
            finally:
                dying.kill()
        wait_until(lambda: server.metric("warpline_queue_jobs") == 0)
        assert held(server) == (1, 2**25, 1)
    finally:
        inject(server, "resume")


def test_a_removed_region_serves_the_request_that_has_it_and_no_later_one(server, caller):
    probs = caller.add(1, MIB).tensor(np.eye(1, 100_000, 7, np.float32))
    inject(server, "stall")
    try:
        call = caller.stub.Sample.future(pb.SampleRequest(probs=probs), metadata=caller.metadata)
        wait_until(lambda: server.metric("warpline_busy_lanes") == 1)
        assert not caller.ask(remove=1).code
        with fails(Code.FAILED_PRECONDITION, "no region 1"):
            caller.sample(probs=probs)
    finally:
        inject(server, "resume")
    assert call.result().tokens == [7]
    wait_until(lambda: held(server) == (0, 0, 0))


def test_registering_in_a_loop_stops_at_the_limit_and_leaves_room_for_others(server, caller):
    assert caller.stub.GetServerInfo(pb.GetServerInfoRequest()).limits.max_shared_bytes == 128 * MIB
    with memfd(1) as small, memfd(128 * MIB + 1) as large:
        assert_refused(caller.ask(large, add=1), Code.RESOURCE_EXHAUSTED, "--max-shared-bytes")
        errors = [caller.ask(small, add=number) for number in range(200)]
        assert [error.code == 0 for error in errors] == [True] * 128 + [False] * 72
        assert errors[-1].retryable
        with Caller(server) as other:
            for _ in range(200):
                assert not other.ask(small, add=1).code
                assert not other.ask(remove=1).code
    for _ in range(50):
        with Caller(server) as brief:
            brief.add(1, 4096)
    wait_until(lambda: held(server) == (128, 128 * MIB, 128))


def test_a_caller_that_never_reads_its_answers_is_dropped(caller):
    packet = pb.RegionRequest(key=caller.key, add=1).SerializeToString()
    caller.add(1, MIB)
    with pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(100_000):
            caller.socket.send(packet)


def test_there_is_no_socket_for_regions_under_tls(start_server, certificates, tmp_path):
    start_server("--listen", f"unix:{tmp_path}/s", *certificates.server_flags, *FLAGS)
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
