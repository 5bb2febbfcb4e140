"""The store of weights: its room, its shares, and holding one version."""

import threading
import time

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
    header,
    inject,
    normal,
    pb,
    put,
    tensor,
)

COLUMNS = 512  # So that a row takes 1 KiB.
PROBE = normal(0, 2, COLUMNS)


def delete(stub, weights):
    stub.DeleteTensor(pb.DeleteTensorRequest(id=weights))


def scatter(stub):
    """Leaves 16 MiB with no gap over 2 MiB. Returns what remains, with its products."""
    ids = [put(stub, normal(seed, 64 if seed % 2 else 2048, COLUMNS)) for seed in range(14)]
    for large in ids[::2]:
        delete(stub, large)
    return {small: gemm(stub, PROBE, weights=small) for small in ids[1::2]}


@pytest.mark.parametrize("devices", ["0", "0,0"])
@pytest.mark.parametrize("route", ["put", "temporary", "inline"])
def test_scattered_free_room_is_usable(start_server, route, devices):
    stub = connect(start_server("--max-weights-bytes", "16MiB", "--devices", devices))
    b = normal(99, 3000, COLUMNS)
    want = gemm(stub, PROBE, b=tensor(b))
    remaining = scatter(stub)
    stream = Stream(stub)
    if route == "put":
        right = {"weights": put(stub, b)}
    elif route == "inline":
        right = {"b": tensor(b)}
    else:
        right = {"weights": stream.ask(create_temporary=header(b)).put.tensor.id}
        stream.ask(write_temporary={"id": right["weights"], "data": b.tobytes()})
    assert np.array_equal(gemm(stub, PROBE, **right), want)
    for weights, product in remaining.items():
        assert np.array_equal(gemm(stub, PROBE, weights=weights), product)
    stream.close()


def test_weights_keep_their_values_while_random_uploads_move_them(start_server):
    server = start_server("--max-weights-bytes", "8MiB")
    stub = connect(server)
    spacer = put(stub, normal(0, 64, COLUMNS))
    watched = put(stub, normal(1, 700, COLUMNS))  # It will move by less than its own size.
    want = gemm(stub, PROBE, weights=watched)
    delete(stub, spacer)
    wrong, over = [], threading.Event()

    def watch():
        while not over.is_set():
            wrong.append(not np.array_equal(gemm(stub, PROBE, weights=watched), want))

    watcher = threading.Thread(target=watch)
    watcher.start()
    rng = np.random.default_rng(0)
    live = {}
    try:
        for seed in range(2, 120):
            b = normal(seed, 64 * rng.integers(1, 48), COLUMNS)
            while server.metric("warpline_weights_bytes") + b.nbytes > 8 * MIB:
                gone = list(live)[rng.integers(len(live))]
                assert np.array_equal(gemm(stub, PROBE, weights=gone), live.pop(gone))
                delete(stub, gone)
            weights = put(stub, b)
            live[weights] = gemm(stub, PROBE, weights=weights)
    finally:
        over.set()
        watcher.join()
    assert wrong and not any(wrong)


def test_a_dropped_temporary_counts_against_its_connection_until_it_is_free(start_faulty):
    server = start_faulty("--max-weights-bytes", "4MiB")
    stream = Stream(connect(server))
    b = normal(0, 2048, COLUMNS)
    first = stream.ask(create_temporary=header(b)).put.tensor.id
    stream.ask(write_temporary={"id": first, "data": b.tobytes()})
    inject(server, "stall")
    stream.send(1, gemm={"a": tensor(PROBE), "weights": first})
    assert stream.ask(drop_temporary=first) == pb.RunResponse(done=True)
    refusal = stream.ask(create_temporary=header(b))
    assert_error(refusal, Code.RESOURCE_EXHAUSTED, "by this connection")
    assert refusal.error.retryable
    inject(server, "resume")
    assert stream.read().gemm.weights == first
    wait_until(lambda: server.metric("warpline_weights_bytes") == 0)
    assert stream.ask(create_temporary=header(b)).put.tensor.id
    stream.close()


def test_replies_say_which_weights_answered(start_server, tmp_path):
    b = normal(1, 5000, COLUMNS)
    np.save(tmp_path / "head.npy", b)
    stub = connect(start_server("--preload", f"head={tmp_path}/head.npy"))
    weights = put(stub, b)
    assert stub.Sample(pb.SampleRequest(hidden=tensor(PROBE), weights="head")).weights == weights
    for rows in 0, 900:
        ranges = stub.Gemm(pb.GemmRequest(a=tensor(normal(0, rows, COLUMNS)), weights="head"))
        assert {one.weights for one in ranges} == {weights}
    assert [one.weights for one in stub.Gemm(pb.GemmRequest(a=tensor(PROBE), b=tensor(PROBE)))] == [
        ""
    ]


def test_held_weights_outlast_a_delete_until_every_hold_is_gone(start_server):
    server = start_server()
    stub = connect(server)
    weights = put(stub, normal(1, 7, COLUMNS))
    want = gemm(stub, PROBE, weights=weights)
    first, second = Stream(stub), Stream(stub)
    for stream in first, first, second:
        held = stream.ask(hold_weights=weights).put.tensor
        assert (held.id, held.shape) == (weights, [7, COLUMNS])
    delete(stub, weights)
    assert not stub.ListTensors(pb.ListTensorsRequest()).tensors
    with fails(Code.NOT_FOUND):
        delete(stub, weights)
    second.close()
    for _ in range(2):
        assert np.array_equal(gemm(stub, PROBE, weights=weights), want)
        assert first.ask(release_weights=weights) == pb.RunResponse(done=True)
    assert_error(first.ask(release_weights=weights), Code.NOT_FOUND, "release_weights")
    wait_until(lambda: server.metric("warpline_weights_bytes") == 0)
    assert_error(first.ask(hold_weights=weights), Code.NOT_FOUND, weights)
    first.close()
    assert_recovered(server)


def test_a_stream_is_not_idle_while_others_use_what_it_keeps(start_server):
    server = start_server("--idle-timeout", 1)
    stub, owner = connect(server), Stream(connect(server))
    name = owner.ask(create_temporary=header(PROBE)).put.tensor.id
    owner.ask(write_temporary={"id": name, "data": PROBE.tobytes()})
    until = time.monotonic() + 2
    while time.monotonic() < until:
        assert gemm(stub, PROBE, weights=name).shape == (2, 2)
    with fails(Code.UNAVAILABLE, "--idle-timeout"):
        owner.read()


@pytest.mark.heavy
def test_thousands_of_uploads_can_be_open_on_a_stream_and_the_fullest_list_fits_a_stub(
    start_server,
):
    server = start_server()
    stub = connect(server)
    stream = Stream(stub)
    limit, at_once = 32768, 8192
    replies = []
    for start in range(0, limit + 1, at_once):
        tags = range(start, min(start + at_once, limit + 1))
        for tag in tags:
            stream.send(tag, put={"header": {"dtype": pb.D_TYPE_F16, "shape": [1, 2]}})
        for tag in tags:
            stream.send(tag, put={"data": tag.to_bytes(4, "little")})
        replies += [stream.read() for _ in tags]
    assert len({reply.put.tensor.id for reply in replies[:-1]}) == limit
    assert_error(replies[-1], Code.RESOURCE_EXHAUSTED, f"{limit} tensors")
    assert not replies[-1].error.retryable
    assert len(stub.ListTensors(pb.ListTensorsRequest()).tensors) == limit
    assert not stream.close()


def test_uploads_and_deletes_are_logged(start_server):
    server = start_server()
    stub = connect(server)
    weights = put(stub, PROBE)
    gemm(stub, PROBE, weights=weights)
    delete(stub, weights)
    lines = [line for line in server.log().splitlines() if " request " in line]
    assert len(lines) == 2
    for line, operation in zip(lines, ["put", "delete"], strict=True):
        assert f'operation="{operation}" weights="{weights}" code="OK"' in line
