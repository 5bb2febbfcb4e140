"""Callers on slow links, and those that stop in mid-send, as plain stubs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_until
from raw import (
    MIB,
    Code,
    Stream,
    assert_product,
    assert_recovered,
    connect,
    fails,
    gemm,
    header,
    normal,
    one_hot,
    put,
    tensor,
)
from relay import Relay

A, B = normal(0, 2, 1024), normal(1, 1536, 1024)  # B has 3 MiB.
THREE_SECONDS_FOR_B = 8 * MIB


def send_request(stub):
    assert stub.Sample(one_hot(5, B.nbytes // 4)).tokens == [5]


def send_on_a_stream(stub):
    stream = Stream(stub)
    assert stream.ask(sample=one_hot(5, B.nbytes // 4)).sample.tokens == [5]
    stream.close()


def upload(stub):
    assert_product(gemm(stub, A, weights=put(stub, B, size=B.nbytes)), A, B)


def receive_reply(stub):
    a, b = normal(0, 1536, 1), normal(1, 1024, 1)
    assert_product(gemm(stub, a, b=tensor(b)), a, b)


def test_slow_transfers_that_make_progress_outlast_the_timeouts(start_server):
    server = start_server("--stall-timeout", 1.5, "--idle-timeout", 1.5)

    def slowly(transfer):
        with Relay(server, bits_per_second=THREE_SECONDS_FOR_B, delay=0.025) as relay:
            transfer(connect(relay))

    with ThreadPoolExecutor() as pool:
        list(pool.map(slowly, [send_request, send_on_a_stream, upload, receive_reply]))


def test_a_temporary_waits_for_a_slow_write_on_another_connection(start_server):
    server = start_server("--stall-timeout", 1.5)
    owner = Stream(connect(server))
    name = owner.ask(create_temporary=header(B)).put.tensor.id
    with Relay(server, bits_per_second=THREE_SECONDS_FOR_B) as relay:
        writer = Stream(connect(relay))
        assert not writer.ask(write_temporary={"id": name, "data": B.tobytes()}).error.code
        writer.close()
    assert_product(gemm(connect(server), A, weights=name), A, B)
    owner.close()


def test_a_transfer_that_stops_is_ended(start_server):
    server = start_server("--stall-timeout", 1)
    with Relay(server, bits_per_second=THREE_SECONDS_FOR_B / 8) as relay:
        call = connect(relay).Sample.future(one_hot(5, B.nbytes // 4))
        wait_until(lambda: relay.bytes["up"] > 200_000)
        relay.freeze()
        wait_until(lambda: server.metric("warpline_streams") == 0)
        call.cancel()
    assert_recovered(server)


@pytest.mark.parametrize("frozen", [False, True])
def test_small_calls_do_not_wait_for_slow_senders(start_server, frozen):
    """The large calls cannot finish within the small ones' timeout, and hold every slot."""
    server = start_server("--max-receiving", 4, "--stall-timeout", 600)
    large = one_hot(5, 2 * MIB)
    with Relay(server, bits_per_second=20e6) as relay:
        stubs = [connect(relay) for _ in range(10)]
        calls = [stub.Sample.future(large) for stub in stubs for _ in range(3)]
        wait_until(lambda: relay.bytes["up"] > MIB)
        if frozen:
            relay.freeze()
        neighbour = connect(server)
        for token in range(4):
            assert neighbour.Sample(one_hot(token), timeout=10).tokens == [token]
        burst = [neighbour.Sample.future(one_hot(3, 4096), timeout=10) for _ in range(40)]
        assert {call.result().tokens[0] for call in burst} == {3}
        assert not any(call.done() for call in calls)
        # A large call waits its turn, which is what bounds the memory.
        with fails(Code.DEADLINE_EXCEEDED):
            connect(server).Sample(one_hot(1, MIB), timeout=0.5)
        for call in calls:
            call.cancel()
    assert_recovered(server)
