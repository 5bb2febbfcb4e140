"""Names that are given and moved at run time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import wait_until
from raw import (
    Code,
    Stream,
    assert_error,
    connect,
    fails,
    gemm,
    header,
    inject,
    pb,
    put,
    tensor,
    to_array,
)

GRANULE = 64 << 10
ONE = np.float16([[1]])


def version(number, rows=1):
    return np.full((rows, 1), number, np.float16)


def listing(stub):
    return {one.id: one.names for one in stub.ListTensors(pb.ListTensorsRequest()).tensors}


def delete(stub, what):
    stub.DeleteTensor(pb.DeleteTensorRequest(id=what))


def test_a_name_moves_and_frees_what_nothing_else_keeps(start_server):
    server = start_server()
    stub = connect(server)
    first = put(stub, version(1), name="head")
    assert put(stub, version(1), name="head") == put(stub, version(1), name="reference") == first
    second = put(stub, version(2), name="head")
    assert listing(stub) == {first: ["reference"], second: ["head"]}
    assert put(stub, version(2)) == second  # Now it is also wanted by its id.
    third = put(stub, version(3), name="head")
    assert put(stub, version(3), name="reference") == third
    assert listing(stub) == {second: [], third: ["head", "reference"]}
    assert gemm(stub, ONE, weights="head") == 3
    wait_until(lambda: server.metric("warpline_weights_bytes") == 2 * GRANULE)
    assert server.metric("warpline_weights_name") == 2
    assert server.metric("warpline_weights_name", name="head", id=third) == 1

    delete(stub, "reference")
    assert listing(stub) == {second: [], third: ["head"]}
    delete(stub, third)
    assert listing(stub) == {second: []}
    with fails(Code.NOT_FOUND):
        gemm(stub, ONE, weights="head")


def test_calls_under_way_and_holds_keep_the_old_version(start_faulty):
    server = start_faulty()
    stub, stream = connect(server), Stream(connect(server))
    old = put(stub, version(1), name="head")
    assert stream.ask(hold_weights="head").put.tensor.id == old
    stream.send(1, put={"header": header(version(2), name="head"), "data": b"\x00"})
    assert gemm(stub, ONE, weights="head") == 1  # An unfinished upload moves nothing.
    stream.send(1, cancel={})
    assert_error(stream.read(), Code.CANCELLED)

    new = put(stub, version(2), name="head")
    assert (gemm(stub, ONE, weights="head"), gemm(stub, ONE, weights=old)) == (2, 1)
    inject(server, "stall")
    stream.send(2, gemm={"a": tensor(ONE), "weights": old})
    assert stream.ask(release_weights=old).done
    assert server.metric("warpline_weights_bytes") == 2 * GRANULE
    inject(server, "resume")
    assert to_array([stream.read().gemm]) == 1
    wait_until(lambda: server.metric("warpline_weights_bytes") == GRANULE)
    assert listing(stub) == {new: ["head"]}
    stream.close()


def test_a_trainer_updates_every_step_beside_callers(start_server):
    rows, steps = 40_000, 100
    server = start_server("--max-weights-bytes", "1MiB")  # Room for eight versions.
    stub = connect(server)
    ids = {put(stub, version(0, rows), name="head"): 0}
    over, seen = threading.Event(), []

    def call():
        own = connect(server)
        while not over.is_set():
            ranges = list(own.Gemm(pb.GemmRequest(a=tensor(np.repeat(ONE, 60, 0)), weights="head")))
            c = to_array(ranges)
            seen.append(({one.weights for one in ranges}, c.min(), c.max()))

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call) for _ in range(3)]
        try:
            for step in range(1, steps):
                ids[put(stub, version(step, rows), name="head")] = step
                if step % 40 == 0:  # However slow the callers are, they meet several versions.
                    wait_until(lambda latest=step: any(least == latest for _, least, _ in seen))
        finally:
            over.set()
    for caller in callers:
        caller.result()
    for (weights,), least, most in seen:
        assert least == most == ids[weights]
    wait_until(lambda: server.metric("warpline_weights_bytes") == 2 * GRANULE)


def test_the_list_shows_age_and_last_use(start_server):
    stub = connect(start_server())
    put(stub, ONE, name="head")

    def listed():
        return stub.ListTensors(pb.ListTensorsRequest()).tensors[0]

    wait_until(lambda: listed().age_seconds > 0.2)
    assert not listed().HasField("idle_seconds")
    gemm(stub, ONE, weights="head")
    assert listed().idle_seconds < listed().age_seconds - 0.1 and listed().HasField("idle_seconds")


def test_a_preloaded_name_never_moves(start_server, tmp_path):
    np.save(tmp_path / "w.npy", ONE)
    stub = connect(start_server("--preload", f"head={tmp_path}/w.npy"))
    with fails(Code.FAILED_PRECONDITION, '"head" was given by --preload'):
        put(stub, version(2), name="head")
    preloaded = put(stub, ONE, name="policy")
    for what in preloaded, "head":
        with fails(Code.FAILED_PRECONDITION, "preloaded"):
            delete(stub, what)
    newer = put(stub, version(2), name="policy")
    assert listing(stub) == {preloaded: ["head"], newer: ["policy"]}


@pytest.mark.parametrize("name", ["a b", 'x"}', "é", "x" * 256, "0" * 32, "tmp-" + "f" * 32])
def test_what_is_not_a_name(server, name):
    with fails(Code.INVALID_ARGUMENT, "name: "):
        put(connect(server), ONE, name=name)


def test_the_number_of_names_is_bounded(start_server):
    server = start_server()
    stream = Stream(connect(server))

    def name(text, number):
        return stream.ask(put={"header": header(ONE, name=text), "data": version(number).tobytes()})

    for number in range(1024):
        assert name(f"n{number}", 1).put.tensor.id
    assert_error(name("more", 1), Code.RESOURCE_EXHAUSTED, "1024 names")
    assert name("n0", 2).put.tensor.names == ["n0"]
    assert server.metric("warpline_weights_name") == 1024
    stream.close()
