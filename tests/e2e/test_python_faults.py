"""What is particular to Python when things go wrong: exceptions, tasks, forks and exiting."""

import asyncio
import contextlib
import pickle
import random
import threading
import time

import grpc
import numpy as np
import pytest
import warpline
from harness import wait_until
from python_clients import FORMS, connect, leave_all_to_grpcio, run_program
from scenarios import in_background, paused, served, target_of, within
from scripted import BUSY, Failure
from warpline import _wire
from warpline._replicas import census
from warpline.v1 import warpline_pb2 as pb

PROBS = np.ones((12, 4), np.float32)

both_forms = pytest.mark.parametrize("form", FORMS)


@both_forms
@pytest.mark.parametrize("method", ["sample", "put"])
def test_an_error_says_whether_it_may_pass_and_can_be_pickled(form, method, scripted):
    for failure in (BUSY, BUSY._replace(retryable=False), Failure(grpc.StatusCode.INTERNAL, "bug")):
        scripted.fail = lambda request, failure=failure: failure
        with (
            connect(form, scripted.target, retry_for=0) as client,
            pytest.raises(warpline.Error) as raised,
        ):
            getattr(client, method)(PROBS)
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (type(copy), str(copy)) == (type(raised.value), str(raised.value))
        assert (copy.code, copy.retryable) == (failure.code, failure.retryable)


def test_a_fork_gets_a_working_client_or_a_clear_error(server):
    program = """
        import asyncio, os, sys, warpline

        used, unused = warpline.Client(sys.argv[1]), warpline.Client(sys.argv[1])
        used_async = warpline.AsyncClient(sys.argv[1])
        used.sample([0.0, 1.0])
        if sys.argv[2] == "asyncio":
            asyncio.run(used_async.info())
        if os.fork() == 0:
            try:
                asyncio.run(used_async.info()) if sys.argv[2] == "asyncio" else used.info()
            except RuntimeError as error:
                print("fork" in str(error))
            used.close()
            if sys.argv[2] == "blocking":
                print(unused.sample([0.0, 1.0]).tokens)
            sys.exit()
        print(os.wait()[1], used.sample([1.0, 0.0]).tokens)
    """
    assert run_program(program, server.target, "blocking") == "True\n[1]\n0 [0]\n"
    assert run_program(program, server.target, "asyncio") == "True\n0 [0]\n"


def test_an_async_client_names_a_second_event_loop(server):
    program = """
        import asyncio, sys, warpline

        client = warpline.AsyncClient(sys.argv[1])
        asyncio.run(client.info())
        try:
            asyncio.run(client.info())
        except RuntimeError as error:
            print(error)
    """
    assert "another event loop" in run_program(program, server.target)


@both_forms
@pytest.mark.parametrize("ending", ["close", "exit"])
def test_a_stuck_write_does_not_keep_the_process(form, ending, start_server, tmp_path):
    program = """
        import asyncio, inspect, os, signal, sys, numpy, warpline

        target, pid, form, ending = sys.argv[1:]
        client = (warpline.Client if form == "blocking" else warpline.AsyncClient)(target)

        async def done(returned):
            return await returned if inspect.isawaitable(returned) else returned

        async def main():
            probs = numpy.ones((32, 2**17), "f4")
            for _ in range(3):
                await done(client.sample(probs))
            os.kill(int(pid), signal.SIGSTOP)
            for method in (client.sample, client.put):
                try:
                    await done(method(probs, timeout=0.2))
                except TimeoutError:
                    print("late")
            if ending == "close":
                await done(client.close())

        asyncio.run(main())
    """
    server = start_server("--listen", f"unix:{tmp_path}/s")
    try:
        assert run_program(program, server.target, server.pid, form, ending) == "late\nlate\n"
    finally:
        server.kill()


@pytest.mark.long
def test_a_server_that_freezes_while_it_is_being_probed_is_given_up_on(start_server):
    server = start_server()
    with warpline.Client(server.target, connections=1, retry_for=1) as client:
        client.sample(PROBS)
        with paused(server):
            late = in_background(client.sample, PROBS)
            time.sleep(1.7)  # The client now tries a new connection.
        late.result()
        time.sleep(0.5)  # That has worked, and the client waits before it counts the replicas.
        with paused(server), within(36), pytest.raises(warpline.UnavailableError):
            client.sample(PROBS)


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


def test_a_replica_that_freezes_while_another_is_looked_into(start_server, monkeypatch):
    leave_all_to_grpcio(monkeypatch)
    servers = [start_server() for _ in range(3)]
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(warpline.Client(target_of(servers), connections=1))
        wait_until(lambda: client.sample([1.0]) and all(served(one, "sample") for one in servers))
        to_pause = [servers[1]]

        async def census_that_meets_a_pause(call, route):
            if to_pause:
                stack.enter_context(paused(to_pause.pop()))
            return await census(call, route)

        monkeypatch.setattr("warpline._watchdog.census", census_that_meets_a_pause)
        stack.enter_context(paused(servers[0]))
        for _ in servers:
            # Waiting out the silence would take 20 s.
            assert client.sample([1.0], timeout=19).tokens.tolist() == [0]
        assert not to_pause
