"""Limits, and callers who take without giving back."""

import os
import resource
import socket
import threading

import grpc
import numpy as np
import pytest
from harness import wait_until
from raw import (
    MIB,
    Code,
    Stream,
    assert_error,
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
    pieces,
    put,
    tensor,
)

# A client that takes in next to nothing beyond what its program reads.
NO_READ_AHEAD = ("grpc.http2.bdp_probe", 0)


def outer_product(rows):
    """A request of a few kilobytes whose result has 8 KiB a row."""
    return pb.GemmRequest(a=tensor(normal(0, rows, 1)), b=tensor(normal(1, 4096, 1)))


def test_limits_on_one_request_are_named(start_server):
    server = start_server("--max-message-bytes", "1MiB", "--max-admitted-bytes", "16MiB")
    stub = connect(server)
    with fails(Code.RESOURCE_EXHAUSTED, "larger than max", str(MIB)):
        stub.Sample(one_hot(0, MIB // 2))
    with fails(Code.RESOURCE_EXHAUSTED, "half of --max-admitted-bytes"):
        list(stub.Gemm(outer_product(2000)))
    with fails(Code.RESOURCE_EXHAUSTED, "half of --max-admitted-bytes"):
        stub.Sample(pb.SampleRequest(probs=tensor(np.ones((9000, 1), np.float16)), logprobs=32))
    assert server.metric("warpline_launch_rows_count") == 0
    assert_recovered(server)


def test_limits_on_streams_and_connections_are_named(start_server):
    server = start_server("--max-streams", "8", "--max-connections", "2")
    first, second, third = (connect(server) for _ in range(3))
    streams = []
    for stub in [first] * 4 + [second]:
        streams.append(Stream(stub))
        assert streams[-1].ask(sample=one_hot(1)).sample.tokens == [1]
    with fails(Code.RESOURCE_EXHAUSTED, "--max-streams (8)", "try again"):
        first.Sample(one_hot(1))
    with fails(Code.RESOURCE_EXHAUSTED, "--max-connections (2)", "try again"):
        third.Sample(one_hot(1))
    for stream in streams:
        stream.close()
    assert_recovered(server)


@pytest.mark.parametrize("limit", ["sockets", "files"])
def test_the_server_accepts_again_after_a_burst_of_connections(start_server, limit):
    server = start_server("--max-connections", 5 if limit == "sockets" else 1000)
    files = f"/proc/{server.pid}/fd"
    most = max(map(int, os.listdir(files))) + 20
    if limit == "files":
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (most, most))
    host, port = server.target.split(":")
    burst = [socket.create_connection((host, port), timeout=30) for _ in range(60)]
    if limit == "sockets":
        assert burst[-1].recv(1) == b""
    else:
        wait_until(lambda: len(os.listdir(files)) >= most - 1)
    for one in burst:
        one.close()
    assert connect(server).Sample(one_hot(1), timeout=30, wait_for_ready=True).tokens == [1]
    assert_recovered(server)


def test_one_off_operands_share_what_resident_weights_leave(start_server):
    server = start_server("--max-weights-bytes", "4MiB")
    stub = connect(server)
    put(stub, normal(0, 1024, 1024))
    stream = Stream(stub)
    refusal = stream.ask(create_temporary=header(normal(0, 1024, 1024)))
    assert_error(refusal, Code.RESOURCE_EXHAUSTED, "half of what is left of --max-weights-bytes")
    assert stream.ask(create_temporary=header(normal(0, 512, 1024))).put.tensor.id
    assert gemm(connect(server), np.float16([[2]]), b=tensor([[3]])) == 6
    stream.close()


def test_a_lone_upload_is_slowed_down_and_not_refused(start_faulty):
    server = start_faulty("--max-admitted-bytes", "16MiB", "--stall-timeout", "0.2")
    inject(server, "stall")
    call = connect(server).PutTensor.future(pieces(normal(0, 4096, 2048)))
    wait_until(lambda: server.metric("warpline_admitted_bytes") >= 4 * MIB)
    with pytest.raises(grpc.FutureTimeoutError):
        call.result(0.5)
    inject(server, "resume")
    assert call.result().tensor.shape == [4096, 2048]


def test_a_full_store_refuses_evicts_nothing_and_takes_a_repeat(start_server):
    stub = connect(start_server("--max-weights-bytes", "1MiB"))
    with fails(Code.RESOURCE_EXHAUSTED, "half of --max-weights-bytes"):
        put(stub, normal(0, 513, 512))
    ids = [put(stub, normal(seed, 512, 512)) for seed in (1, 2)]
    for shape in (512, 512), (1, 1):
        with fails(Code.RESOURCE_EXHAUSTED, "--max-weights-bytes", "delete some weights"):
            put(stub, normal(3, *shape))
    assert put(stub, normal(1, 512, 512)) == ids[0]
    assert [one.id for one in stub.ListTensors(pb.ListTensorsRequest()).tensors] == sorted(ids)
    stub.DeleteTensor(pb.DeleteTensorRequest(id=ids[0]))
    assert put(stub, normal(3, 512, 512)) not in ids


def memory_ceiling(admitted, receiving, message=256 * MIB):
    """What requests can add to an idle server's memory, by docs/operations.md."""
    return 2 * admitted + receiving * message


def test_a_message_far_past_the_limit_is_cut_off_before_it_fills_memory(start_server):
    limits = {"admitted": 16 * MIB, "receiving": 4, "message": 8 * MIB}
    server = start_server(
        *("--max-admitted-bytes", limits["admitted"], "--max-receiving", limits["receiving"]),
        *("--max-message-bytes", limits["message"]),
    )
    idle = server.memory()
    with pytest.raises(grpc.RpcError):
        channel(server).unary_unary("/warpline.v1.WarplineService/Sample")(bytes(400 * MIB))
    assert server.memory("VmHWM") - idle < memory_ceiling(**limits) + 64 * MIB
    assert_recovered(server)


@pytest.mark.parametrize(
    ("small", "bulk_lanes"),
    [("sample", 2), ("gemm", 2), ("sample tail", 7), ("gemm tail", 7), ("one-off", 7)],
)
def test_bulk_work_gives_way_to_small_calls_but_not_to_parts_of_large_ones(
    start_faulty, small, bulk_lanes
):
    server = start_faulty()
    stream = Stream(connect(server))
    a, b = normal(0, 1, 8), normal(1, 8, 8)
    resident = put(connect(server), b)
    one_off = stream.ask(create_temporary=header(b)).put.tensor.id
    stream.ask(write_temporary={"id": one_off, "data": b.tobytes()})
    requests = {
        "sample": {"sample": {"logits": tensor(a)}},
        "gemm": {"gemm": {"a": tensor(a), "weights": resident}},
        "sample tail": {"sample": {"logits": tensor(a), "first_row": 64}},
        "gemm tail": {"gemm": {"a": tensor(a), "weights": resident, "first_row": 64}},
        "one-off": {"gemm": {"a": tensor(a), "weights": one_off}},
    }
    inject(server, "stall")
    stream.send(0, **requests[small])
    # Over half a launch each, so that no two share one.
    bulk = {"probs": tensor(np.eye(5, 131_072, dtype=np.float32))}
    for tag in range(1, 9):
        stream.send(tag, sample=bulk)
    wait_until(lambda: server.metric("warpline_admitted_bytes") > 8 * 5 * 131_072 * 4)
    wait_until(lambda: server.metric("warpline_queue_jobs") == 8 - bulk_lanes)
    assert server.metric("warpline_busy_lanes") == 1 + bulk_lanes
    inject(server, "resume")
    replies = {reply.tag: reply for reply in stream.close()}
    assert [replies[tag].sample.tokens for tag in range(1, 9)] == [list(range(5))] * 8


def test_200_calls_of_32_mib_on_stalled_lanes_stay_within_the_documented_memory(start_faulty):
    admitted, receiving, calls, connections = 256 * MIB, 8, 200, 4
    server = start_faulty("--max-admitted-bytes", admitted, "--max-receiving", receiving)
    request = pb.SampleRequest(probs=tensor(np.eye(64, 131_072, dtype=np.float32)))
    message = request.SerializeToString()
    methods = [
        channel(server, ("grpc.enable_retries", 0)).unary_unary(
            "/warpline.v1.WarplineService/Sample",
            response_deserializer=pb.SampleResponse.FromString,
        )
        for _ in range(connections)
    ]
    # Traffic first, so that gRPC has grown whatever windows it is going to.
    assert methods[0](message).tokens == list(range(64))
    idle = server.memory()
    inject(server, "stall")
    futures = [methods[i % connections].future(message) for i in range(calls)]

    def accounted_for():
        held = server.metric("warpline_admitted_bytes") // len(message)
        return held + sum(future.done() for future in futures) == calls

    wait_until(accounted_for, seconds=200)
    growth = server.memory("VmHWM") - idle
    print(f"memory grew by {growth // MIB} MiB")
    assert growth < memory_ceiling(admitted, receiving) < calls * len(message) / 2
    inject(server, "resume")
    refused = [future for future in futures if future.exception()]
    assert 0 < calls - len(refused) < admitted / len(message)
    for future in futures:
        if future in refused:
            assert future.code() == Code.RESOURCE_EXHAUSTED
            assert "--max-admitted-bytes" in future.details()
        else:
            assert future.result().tokens == list(range(64))
    assert_recovered(server)


def test_a_caller_who_never_reads_holds_a_share_for_a_time(start_server):
    server = start_server("--max-admitted-bytes", "128MiB", "--stall-timeout", "2")
    greedy = connect(server, NO_READ_AHEAD)
    streams = [Stream(greedy) for _ in range(3)]
    for tag in range(12):
        streams[tag % 3].send(tag, gemm=outer_product(2048))
    wait_until(lambda: server.metric("warpline_requests_total", code="RESOURCE_EXHAUSTED") > 0)
    assert server.metric("warpline_admitted_bytes") <= 64 * MIB
    assert len(gemm(connect(server), normal(0, 2048, 1), b=tensor(normal(1, 4096, 1)))) == 2048
    wait_until(lambda: server.metric("warpline_admitted_bytes") == 0)
    assert "replies went unread past --stall-timeout" in server.log()
    for stream in streams:
        stream.call.cancel()
    assert_recovered(server)


def test_abandoned_uploads_hold_a_share_for_a_time(start_server):
    server = start_server("--max-weights-bytes", "4MiB", "--stall-timeout", "1.5")
    stub, other = connect(server), connect(server)
    part = header(normal(0, 512, 512))
    over = threading.Event()

    def abandoned(*messages):
        yield from messages
        over.wait()

    calls = [
        stub.PutTensor.future(abandoned(pb.PutTensorRequest(header=part, data=b"ab"))),
        stub.PutTensor.future(abandoned()),
        channel(server).stream_unary("/warpline.v1.WarplineService/Sample").future(abandoned()),
    ]
    wait_until(lambda: server.metric("warpline_weights_bytes") > 0)
    stream = Stream(stub)
    stream.send(1, put={"header": part})
    for _ in range(2):
        assert stream.ask(create_temporary=part).put.tensor.id
    assert_error(stream.ask(create_temporary=part), Code.RESOURCE_EXHAUSTED, "try again")
    other.DeleteTensor(pb.DeleteTensorRequest(id=put(other, normal(1, 512, 512))))

    assert_error(stream.read(), Code.DEADLINE_EXCEEDED, "--stall-timeout")
    for call in calls:
        with fails(Code.DEADLINE_EXCEEDED, "--stall-timeout"):
            call.result()
    over.set()
    wait_until(lambda: server.metric("warpline_weights_bytes") == 0)
    stream.close()
    assert_recovered(server)


def test_an_idle_stream_is_ended_with_its_temporaries(start_server):
    server = start_server("--idle-timeout", "0.5")
    stream = Stream(connect(server))
    assert stream.ask(create_temporary=header(normal(0, 0, 0))).put.tensor.id
    with fails(Code.UNAVAILABLE, "--idle-timeout"):
        stream.read()
    assert_recovered(server)


def test_a_compressed_request_is_refused_before_it_is_inflated(server):
    with fails(Code.UNIMPLEMENTED, "gzip"):
        connect(server).Sample(one_hot(0, MIB), compression=grpc.Compression.Gzip)


def test_an_expired_unary_call_never_reaches_the_device(start_faulty):
    server = start_faulty("--lanes", "1")
    stub = connect(server)
    inject(server, "stall")
    blocker = stub.Sample.future(one_hot(1))
    wait_until(lambda: server.metric("warpline_busy_lanes") == 1)
    with fails(Code.DEADLINE_EXCEEDED):
        stub.Sample(one_hot(2), timeout=0.2)
    wait_until(lambda: server.metric("warpline_queue_jobs") == 0)
    inject(server, "resume")
    assert blocker.result().tokens == [1]
    assert server.metric("warpline_launch_rows_sum") == 1
    assert_recovered(server)


def test_errors_say_in_a_field_whether_to_retry(start_faulty):
    server = start_faulty("--max-admitted-bytes", "16MiB")
    stub = connect(server)
    stream = Stream(stub)
    for fault, request, retryable in [
        ("oom", one_hot(1), True),
        ("error", one_hot(1), False),
        ("resume", pb.SampleRequest(probs=tensor(np.ones((90_000, 1), np.float16))), False),
        ("resume", pb.SampleRequest(hidden=tensor([[1]]), weights="; try again"), False),
    ]:
        inject(server, fault)
        error = stream.ask(sample=request).error
        assert error.code and error.retryable == retryable
        inject(server, fault)
        trailers = dict(stub.Sample.future(request).trailing_metadata())
        assert trailers.get("warpline-retryable") == ("true" if retryable else None)
    stream.close()


@pytest.mark.parametrize("tls", [False, True])
def test_callers_on_a_unix_socket_have_a_share_each(start_server, tmp_path, certificates, tls):
    flags = certificates.server_flags[:4] if tls else []
    server = start_server("--listen", f"unix:{tmp_path}/socket", "--max-streams", 8, *flags)
    greedy, other = (connect(server, trusts=certificates if tls else None) for _ in range(2))
    streams = [Stream(greedy) for _ in range(4)]
    for stream in streams:
        assert stream.ask(sample=one_hot(1)).sample.tokens == [1]
    with fails(Code.RESOURCE_EXHAUSTED, "--max-streams"):
        greedy.Sample(one_hot(1))
    assert other.Sample(one_hot(2)).tokens == [2]
    for stream in streams:
        stream.close()
