"""The two-way stream."""

import numpy as np
import pytest
from harness import wait_until
from raw import (
    MIB,
    Code,
    Stream,
    assert_error,
    assert_product,
    assert_recovered,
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
    to_array,
)


@pytest.fixture
def faulty(start_faulty):
    return start_faulty("--lanes", "1")


def test_many_requests_in_flight_and_a_failure_among_them(server):
    stub = connect(server)
    stream = Stream(stub)
    replica = stub.GetServerInfo(pb.GetServerInfoRequest()).replica
    assert dict(stream.call.initial_metadata())["warpline-replica"] == replica
    a, b = normal(0, 900, 8), normal(1, 5000, 8)
    stream.send(1000, gemm={"a": tensor(a), "b": tensor(b)})
    stream.send(1001, sample={})
    stream.send(1002)
    for tag in range(500):
        stream.send(tag, sample=one_hot(tag % 16))
    replies = stream.close()
    last = {reply.tag: reply for reply in replies if reply.done}
    assert [last[tag].sample.tokens[0] for tag in range(500)] == [tag % 16 for tag in range(500)]
    assert_error(last[1001], Code.INVALID_ARGUMENT, "input: missing")
    assert_error(last[1002], Code.INVALID_ARGUMENT, "kind: missing")
    assert_product(to_array(reply.gemm for reply in replies if reply.tag == 1000), a, b)


def test_timeouts_and_cancels_end_one_request_before_it_reaches_the_device(faulty):
    inject(faulty, "stall")
    stream = Stream(connect(faulty))
    stream.send(1, sample=one_hot(1))
    stream.send(2, sample=one_hot(2), timeout_us=20_000)
    stream.send(3, sample=one_hot(3))
    stream.send(4, sample=one_hot(4), timeout_us=2**64 - 1)
    assert_error(stream.read(), Code.DEADLINE_EXCEEDED)
    stream.send(99, cancel={})
    stream.send(3, cancel={})
    assert_error(stream.read(), Code.CANCELLED)
    inject(faulty, "resume")
    assert [(reply.tag, *reply.sample.tokens) for reply in stream.close()] == [(1, 1), (4, 4)]
    assert faulty.metric("warpline_launch_rows_sum") == 2
    assert_recovered(faulty)


def test_a_request_larger_than_the_window_can_be_cancelled(faulty):
    inject(faulty, "stall")
    stream = Stream(connect(faulty))
    blocker = connect(faulty).Sample.future(one_hot(0))
    wait_until(lambda: faulty.metric("warpline_busy_lanes") == 1)
    stream.send(1, gemm={"a": tensor(normal(0, 10_000, 1)), "b": tensor(normal(1, 4096, 1))})
    wait_until(lambda: faulty.metric("warpline_admitted_bytes") > 64 * MIB)
    stream.send(1, cancel={})
    assert_error(stream.read(), Code.CANCELLED)
    inject(faulty, "resume")
    assert blocker.result().tokens == [0] and not stream.close()


@pytest.mark.heavy
def test_an_upload_has_not_stalled_while_the_server_is_not_reading(start_faulty):
    server = start_faulty("--stall-timeout", "0.5")
    stream = Stream(connect(server))
    inject(server, "stall")
    first, data = pieces(normal(0, 2, 2))
    stream.send(1, put=first)
    for tag in 2, 3:
        stream.send(tag, gemm={"a": tensor(normal(0, 5000, 1)), "b": tensor(normal(1, 4096, 1))})
    stream.send(1, put=data)
    stream.send(1, put={})
    waited = Stream(connect(server)).ask(put=first)
    assert_error(waited, Code.DEADLINE_EXCEEDED, "--stall-timeout")
    inject(server, "resume")
    (reply,) = [reply for reply in stream.close() if reply.tag == 1]
    assert reply.put.tensor.shape == [2, 2]


def test_reusing_a_tag_in_flight_ends_the_stream(faulty):
    inject(faulty, "stall")
    stream = Stream(connect(faulty))
    stream.send(5, sample=one_hot(1))
    stream.send(5, sample=one_hot(1))
    with fails(Code.INVALID_ARGUMENT, "tag: 5"):
        stream.read()
    inject(faulty, "resume")
    assert_recovered(faulty)


def test_callers_share_a_launch_and_none_changes_or_sees_anothers_rows(faulty):
    stub = connect(faulty)
    head = normal(0, 999, 32)
    weights = put(stub, head)
    hidden = normal(1, 12, 32, dtype=np.float32)
    hidden[3], hidden[7, 5] = np.nan, 1e9
    options = [
        {},
        {"top_k": [1], "logprobs": 32},
        {"top_p": [0.7], "logit_bias": [{"tokens": [4, 900], "values": [9, 9]}]},
        {"logprobs": 5},
        {"allowed_tokens": tensor(np.full((1, 32), 0x10, np.int32)), "logprobs": 1},
        {"output_tokens": [{"tokens": range(500)}], "presence_penalty": [50], "temperature": [4]},
    ]
    requests = [
        {"hidden": tensor(hidden[i : i + 1]), "weights": weights, "seed": i, "step": [0]}
        | options[i % len(options)]
        for i in range(12)
    ]
    streams = [Stream(connect(faulty)) for _ in requests]
    alone = [stream.ask(sample=request) for stream, request in zip(streams, requests, strict=True)]
    assert [i for i, reply in enumerate(alone) if reply.HasField("error")] == [3, 7]

    inject(faulty, "stall")
    blocker = stub.Sample.future(one_hot(0))
    wait_until(lambda: faulty.metric("warpline_busy_lanes") == 1)
    for stream, request in zip(streams, requests, strict=True):
        stream.send(0, sample=request)
    wait_until(lambda: faulty.metric("warpline_queue_jobs") == 12)
    inject(faulty, "resume")
    for stream, want in zip(streams, alone, strict=True):
        (reply,) = stream.close()
        if reply.HasField("sample"):
            assert reply.sample.timing.launch_rows == 12
            reply.sample.timing.CopyFrom(want.sample.timing)
        assert reply == want
    assert blocker.result().tokens == [0]


def test_a_stream_stops_reading_at_its_window_and_loses_nothing(faulty):
    stub = connect(faulty)
    window = stub.GetServerInfo(pb.GetServerInfoRequest()).limits.stream_window_bytes
    inject(faulty, "stall")
    stream = Stream(stub)
    for tag in range(30):
        stream.send(tag, sample=one_hot(tag, MIB))
    wait_until(lambda: faulty.metric("warpline_admitted_bytes") >= window)
    assert_error(Stream(stub).ask(sample=one_hot(0), timeout_us=300_000), Code.DEADLINE_EXCEEDED)
    assert faulty.metric("warpline_admitted_bytes") < window + 5 * MIB
    inject(faulty, "resume")
    assert sorted(reply.sample.tokens[0] for reply in stream.close()) == list(range(30))


def test_uploads_interleave_and_a_broken_one_drops_its_remaining_pieces(server):
    stub = connect(server)
    stream = Stream(stub)
    good, bad = normal(70, 40, 50), np.full((40, 25), 1e9, np.float32)
    for one, other in zip(pieces(good, 999), pieces(bad, 999), strict=True):
        stream.send(1, put=one)
        stream.send(2, put=other)
    stream.send(3, put={"data": b"no header"})
    stream.send(4, put={"header": header(good), "data": b"short"})
    replies = sorted(stream.close(), key=lambda reply: reply.tag)
    assert [reply.tag for reply in replies] == [1, 2, 3, 4]
    assert replies[0].put.tensor.id == put(stub, good)
    assert_error(replies[1], Code.INVALID_ARGUMENT, "does not fit f16")
    assert_error(replies[2], Code.INVALID_ARGUMENT, "header: missing")
    assert_error(replies[3], Code.INVALID_ARGUMENT, "needs 4000 bytes, got 5")
    stub.DeleteTensor(pb.DeleteTensorRequest(id=replies[0].put.tensor.id))


def test_a_temporary_is_unreadable_until_whole_and_goes_with_its_stream(start_server):
    server = start_server()
    stub = connect(server)
    owner, helper = Stream(stub), Stream(connect(server))
    a, b = normal(0, 2, 64), normal(1, 10, 64, dtype=np.float32)
    data = b.tobytes()
    name = owner.ask(create_temporary=header(b)).put.tensor.id

    def write(stream, offset, part):
        return stream.ask(write_temporary={"id": name, "offset": offset, "data": part})

    assert write(helper, 1000, data[1000:]) == pb.RunResponse(done=True)
    assert_error(write(owner, 996, data[:8]), Code.INVALID_ARGUMENT, "overlap")
    for offset, size in (-4, 8), (2, 4), (0, 3), (0, 0), (len(data), 4), (2**63 - 4, 8):
        assert_error(write(owner, offset, bytes(size)), Code.INVALID_ARGUMENT, "whole f32 elements")
    too_large = np.full(250, 1e9, np.float32).tobytes()
    assert_error(write(owner, 0, too_large), Code.INVALID_ARGUMENT, "does not fit")
    with fails(Code.FAILED_PRECONDITION, "1000 bytes"):
        gemm(stub, a, weights=name)
    assert write(owner, 0, data[:1000]) == pb.RunResponse(done=True)
    assert_product(gemm(stub, a, weights=name), a, b.astype(np.float16))
    assert not stub.ListTensors(pb.ListTensorsRequest()).tensors
    assert_error(helper.ask(drop_temporary=name), Code.NOT_FOUND)

    second = helper.ask(create_temporary=header(b)).put.tensor.id
    assert helper.ask(drop_temporary=second) == pb.RunResponse(done=True)
    owner.call.cancel()
    helper.close()
    assert_recovered(server)
    with fails(Code.NOT_FOUND):
        gemm(stub, a, weights=name)
