"""Several requests in one message of a Run stream, as a generated stub sees them."""

import numpy as np
import pytest
from harness import wait_until
from raw import (
    MIB,
    Code,
    Stream,
    assert_error,
    assert_recovered,
    connect,
    fails,
    gemm,
    inject,
    normal,
    one_hot,
    pb,
    pieces,
    put,
    tensor,
    to_array,
)


def draws(tags):
    return [pb.RunRequest(tag=tag, sample=one_hot(tag % 16)) for tag in tags]


def unbundled(messages):
    return [reply for message in messages for reply in message.bundle or [message]]


def exchange(stub, *messages):
    return list(stub.Run(iter(messages), timeout=120))


def test_a_bundle_shares_one_launch_and_gives_each_row_the_answer_that_it_has_alone(server):
    stub = connect(server)
    hidden, weights = normal(1, 48, 64), put(stub, normal(2, 900, 64))
    requests = [
        pb.SampleRequest(hidden=tensor(row), weights=weights, seed=i, step=[3], logprobs=i % 3)
        for i, row in enumerate(hidden[:, None])
    ]
    bundle = [pb.RunRequest(tag=i, sample=request) for i, request in enumerate(requests)]
    messages = exchange(stub, pb.RunRequest(bundle=bundle))
    replies = {reply.tag: reply.sample for reply in unbundled(messages)}
    assert any(message.bundle for message in messages)
    for i, request in enumerate(requests):
        assert replies[i].timing.launch_rows == len(requests)
        alone = stub.Sample(request)
        for response in (alone, replies[i]):
            response.ClearField("timing")
        assert replies[i] == alone


def test_a_stream_that_sends_no_bundle_gets_none(server):
    messages = exchange(connect(server), *draws(range(300)))
    assert sorted(message.tag for message in messages) == list(range(300))


def test_each_request_keeps_its_own_error_deadline_and_cancel(start_faulty):
    server = start_faulty("--lanes", 1)
    stream = Stream(connect(server))
    inject(server, "stall")
    stream.send(9, sample=one_hot(9))
    wait_until(lambda: server.metric("warpline_busy_lanes") == 1)
    good, late, cancelled, wrong, last = draws(range(1, 6))
    late.timeout_us = 1000
    wrong.sample.top_p.append(-1)
    stream.send(0, bundle=[good, late, cancelled, wrong, {"tag": 3, "cancel": {}}, last])
    failed = {}
    while len(failed) < 3:
        failed |= {reply.tag: reply for reply in unbundled([stream.read()])}
    assert_error(failed[2], Code.DEADLINE_EXCEEDED)
    assert_error(failed[3], Code.CANCELLED)
    assert_error(failed[4], Code.INVALID_ARGUMENT, "top_p")
    inject(server, "resume")
    served = {reply.tag: reply.sample.tokens for reply in unbundled(stream.close())}
    assert served == {9: [9], 1: [1], 5: [5]}
    assert_recovered(server)


def test_uploads_and_large_replies_keep_their_order_and_fit_default_limits(server):
    stub = connect(server)
    a, b = normal(3, 1400, 16), normal(4, 4000, 16)
    upload = [pb.RunRequest(tag=1, put=piece) for piece in pieces(b, 4096)]
    [stored] = unbundled(exchange(stub, pb.RunRequest(bundle=upload)))
    weights = stored.put.tensor.id
    sizes = {0: len(a)} | dict.fromkeys(range(1, 40), 20)
    bundle = [
        pb.RunRequest(tag=tag, gemm={"a": tensor(a[:rows]), "weights": weights})
        for tag, rows in sizes.items()
    ]
    messages = exchange(stub, pb.RunRequest(bundle=bundle))
    assert all(message.ByteSize() < 2 * MIB for message in messages if message.bundle)
    c = gemm(stub, a, weights=weights)
    for tag, rows in sizes.items():
        ranges = [reply.gemm for reply in unbundled(messages) if reply.tag == tag]
        assert np.array_equal(to_array(ranges), c[:rows])


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (pb.RunRequest(tag=1, bundle=draws([2])), "no other field"),
        (pb.RunRequest(bundle=[pb.RunRequest(bundle=draws([2]))]), "cannot be in another"),
        (pb.RunRequest(bundle=draws(range(4097))), "4096 requests"),
        (pb.RunRequest(bundle=draws([1, 1])), "tag: 1"),
    ],
    ids=["beside a field", "nested", "too many", "a tag twice"],
)
def test_a_malformed_bundle_ends_the_stream(server, message, words):
    with fails(Code.INVALID_ARGUMENT, words):
        exchange(connect(server), message)


def test_the_longest_bundle_is_served(server):
    replies = unbundled(exchange(connect(server), pb.RunRequest(bundle=draws(range(4096)))))
    assert {reply.tag: reply.sample.tokens[0] for reply in replies} == {
        tag: tag % 16 for tag in range(4096)
    }
