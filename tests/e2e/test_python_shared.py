"""Shared memory from Python: the pool, shared arrays, and taking memory back from a server."""

import asyncio
import contextlib
import gc
import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import raw
import warpline
from harness import wait_until
from python_clients import FORMS, connect, run_program
from scenarios import in_background, integers, one_hot, paused, product, served, within
from warpline import _job
from warpline._direct.link import Link
from warpline._stream import Stream

# Through the pool, ranges are four times as large, so A and its result are four of 128 KiB.
PIECE, RANGE = 32 << 10, 128 << 10
A, B = integers(1024, 256), integers(256, 256)
C = product(A, B)
PROBS = one_hot(16, 2**13)


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a loaded machine a client would otherwise lose patience, and send the bytes."""
    monkeypatch.setattr("warpline._shared.loan._ADD_SECONDS", 30)


@pytest.fixture
def start_local(start_faulty, tmp_path):
    np.save(tmp_path / "b.npy", B)
    usual = ["--listen", f"unix:{tmp_path}/s", "--preload", f"b={tmp_path}/b.npy"]
    return lambda *flags: start_faulty(*usual, *flags)


@pytest.fixture
def local(start_local):
    return start_local()


@pytest.fixture
def client(form, local):
    with connect(form, local.target, piece_bytes=PIECE) as client:
        yield client


@pytest.fixture
def sent(monkeypatch):
    """The sizes of what clients write, on lines and through grpcio."""
    sizes, write, tagged = [], Link.write, Stream._tagged
    monkeypatch.setattr(Link, "write", lambda *given: sizes.append(given[2]) or write(*given))

    def record(*arguments):
        sizes.append(len(message := tagged(*arguments)))
        return message

    monkeypatch.setattr(Stream, "_tagged", staticmethod(record))
    return sizes


def regions_of(pid):
    """The size of each region that a process has mapped, by its file's inode."""
    lines = Path(f"/proc/{pid}/maps").read_text()
    found = re.findall(r"^(\w+)-(\w+) ...s \S+ \S+ (\d+) +/memfd:warpline", lines, re.MULTILINE)
    return {inode: int(end, 16) - int(start, 16) for start, end, inode in found}


def shared_copy(client, array):
    copy = client.shared_array(array.shape, array.dtype)
    copy[...] = array
    return copy


def check_every_kind_of_call(client):
    assert client.sample(PROBS).tokens.tolist() == list(range(16))
    assert client.score(np.arange(16), probs=np.asfortranarray(PROBS)).logprobs.tolist() == [0] * 16
    assert client.top(A, "b", n=1).scores[:, 0].tolist() == C.max(axis=1).tolist()
    for a, b in [(A, "b"), (A.astype(">f2"), "b"), (np.float64(A), "b"), (A, B), (A[:200], B)]:
        assert np.array_equal(client.gemm(a, b), C[: len(a)])
    assert np.array_equal(client.gemm(A[:1], A), product(A[:1], A))
    # Words of all ones are NaNs when read as floats.
    allowed = np.arange(2**19) >= np.array([[40], [41]])
    masked = client.top(A[:2, :1], np.zeros((2**19, 1), np.float16), n=1, allowed_tokens=allowed)
    assert masked.ids.tolist() == [[40], [41]]


def test_ordinary_arrays_go_through_a_pool_that_is_reused(client, local, sent):
    for _ in range(3):
        check_every_kind_of_call(client)
    assert max(sent) < 2**16
    # Eight ranges at a time, each with at most two operands and a result, in three sizes.
    assert 0 < len(regions_of(local.pid)) <= 30 < served(local, "gemm")
    client.close()
    wait_until(lambda: not regions_of(local.pid))


@pytest.mark.parametrize("limit", [RANGE, 3 * RANGE])
def test_the_pool_has_a_limit(client, local, monkeypatch, limit):
    """With the first, no range of a GEMM fits. With the second, ranges wait their turn."""
    monkeypatch.setattr("warpline._shared.regions._POOL_BYTES", limit)
    check_every_kind_of_call(client)
    so_far = served(local, "gemm")
    assert np.array_equal(client.gemm(A, "b"), C)
    assert served(local, "gemm") - so_far == (16 if limit == RANGE else 4)
    client.sample(PROBS)
    wait_until(lambda: 0 < sum(regions_of(local.pid).values()) <= limit)


def test_a_crowd_of_calls_takes_few_descriptors(local):
    row = one_hot(1, 2**15)

    async def crowd():
        async with warpline.AsyncClient(local.target) as client:
            results = await asyncio.gather(*(client.sample(row) for _ in range(300)))
            return results, len(regions_of(local.pid))

    results, regions = asyncio.run(crowd())
    assert [result.tokens[0] for result in results] == [0] * 300
    assert 0 < regions <= 64


def test_a_line_that_ends_after_it_was_picked_is_replaced(client, monkeypatch):
    ask = _job.ask_line
    asked = []

    def ask_on_an_ended_line_once(call, line, *rest):
        if not asked:
            line.end()
        asked.append(line)
        return ask(call, line, *rest)

    client.sample(PROBS)
    monkeypatch.setattr(_job, "ask_line", ask_on_an_ended_line_once)
    assert client.sample(PROBS[:4], timeout=30).tokens.tolist() == [0, 1, 2, 3]
    assert asked[0].ended


def test_a_last_range_that_is_too_small_to_lend_is_just_sent(client, local):
    assert np.array_equal(client.gemm(A[:600], "b"), C[:600])
    assert served(local, "gemm") == 3


def test_shared_arrays_are_used_in_place_and_uncut(client, local, sent):
    a, probs = shared_copy(client, A), shared_copy(client, PROBS)
    out = client.shared_array((2, *C.shape), np.float16)
    assert not out.any()
    half = out[1]
    assert client.gemm(a, "b", out=half) is half
    assert np.array_equal(out[1], C) and not out[0].any()
    client.gemm(a[3:900], "b", out=out[0, 5:902])
    assert np.array_equal(out[0], np.pad(C[3:900], [(5, 122), (0, 0)]))
    assert client.sample(probs[2:]).tokens.tolist() == list(range(2, 16))
    assert (served(local, "gemm"), served(local, "sample")) == (2, 1)
    assert sorted(regions_of(local.pid).values()) == [a.nbytes, probs.nbytes, out.nbytes]
    assert max(sent) < 2**16


def test_shared_arrays_work_in_any_layout_and_mixed_with_ordinary_ones(client):
    a, out = shared_copy(client, A), client.shared_array(C.shape, np.float32)
    assert np.array_equal(client.gemm(a, "b"), C)
    assert np.array_equal(client.gemm(a[::-2], "b"), C[::-2])
    assert np.array_equal(
        client.gemm(a.reshape(4, 256, 256), shared_copy(client, B)).ravel(), C.ravel()
    )
    assert np.array_equal(client.gemm(A, "b", out=out), C)
    assert np.array_equal(client.gemm(a, "b", out=out[::-1]), C)
    assert np.array_equal(client.gemm(shared_copy(client, np.float64(A)), "b"), C)
    halves = [shared_copy(client, one.astype(ml_dtypes.bfloat16)) for one in (A, B)]
    assert np.array_equal(client.gemm(*halves, out=out), C)
    logits = shared_copy(client, PROBS)
    banned = client.sample(logits=logits, temperature=0, allowed_tokens=PROBS == 0)
    assert banned.tokens.tolist() == [1] + [0] * 15


def test_the_short_cut_reads_in_place_and_follows_a_restart(
    client, local, start_local, monkeypatch
):
    probs = shared_copy(client, np.random.default_rng(0).random(PROBS.shape, np.float32))
    options = {"top_k": 50, "seed": 1, "step": 2}
    expected = client.sample(probs[3:], **options, first_row=0).tokens.tolist()
    for is_restart in (False, True):
        if is_restart:
            local.kill()
            start_local()
            client.sample(PROBS[:1])
        for _ in range(2):
            assert client.sample(probs[3:], **options).tokens.tolist() == expected

        def is_quick():
            client.sample(probs[3:], **options)
            with monkeypatch.context() as patch, contextlib.suppress(TypeError):
                patch.setattr("warpline._client.run_rows", None)
                return client.sample(probs[3:], **options).tokens.tolist() == expected

        wait_until(is_quick)
    probs[5] = np.nan
    with pytest.raises(warpline.InvalidArgumentError, match="row 2"):
        client.sample(probs[3:], **options)


def test_a_call_in_place_is_cut_at_its_limit(client, local, monkeypatch):
    monkeypatch.setattr("warpline._shared.loan._MAX_IN_PLACE_BYTES", A.nbytes)
    a, out = shared_copy(client, A), client.shared_array(C.shape, C.dtype)
    assert np.array_equal(client.gemm(a, "b", out=out), C)
    assert served(local, "gemm") == 2


def test_a_shared_array_is_freed_with_its_last_view(client, local):
    view = shared_copy(client, PROBS)[4:]
    client.sample(view)
    [inode] = regions_of(local.pid)
    gc.collect()
    assert client.sample(view).tokens.tolist() == list(range(4, 16))
    del view
    gc.collect()
    assert inode not in regions_of(os.getpid())
    wait_until(lambda: not regions_of(local.pid))


@pytest.mark.parametrize("case", ["tcp", "no socket", "no room"])
def test_without_shared_memory_the_bytes_are_sent(form, case, start_local, server, tmp_path, sent):
    if case != "tcp":
        server = start_local(*["--max-shared-bytes", "128KiB"] * (case == "no room"))
    if case == "no socket":
        (tmp_path / "s.regions").unlink()
    with connect(form, server.target, piece_bytes=PIECE) as client:
        out = client.shared_array(C.shape, C.dtype)
        assert np.array_equal(client.gemm(shared_copy(client, A), B, out=out), C)
        assert client.sample(shared_copy(client, PROBS)).tokens.tolist() == list(range(16))
    assert sum(sent) > A.nbytes + PROBS.nbytes


def test_regions_follow_a_restart(client, local, start_local, sent):
    a, out = shared_copy(client, A), client.shared_array(C.shape, C.dtype)
    client.gemm(a, "b", out=out)
    local.kill()
    again = start_local()

    def is_shared_again():
        out.fill(0)
        assert np.array_equal(client.gemm(a, "b", out=out), C)
        return list(regions_of(again.pid).values()).count(a.nbytes) >= 2

    wait_until(is_shared_again)
    sent.clear()
    check_every_kind_of_call(client)
    assert max(sent) < 2**16


def wait_for_requests(server, count):
    """Until this many GEMMs have ended, in whatever way."""
    wait_until(lambda: server.metric("warpline_requests_total", operation="gemm") >= count)
    wait_until(lambda: server.metric("warpline_busy_lanes") == 0)


def test_a_frozen_server_cannot_write_into_an_array_after_a_timeout(client, local):
    a, out = shared_copy(client, A), client.shared_array((2, *C.shape), C.dtype)
    client.gemm(a, "b", out=out[0])
    # It starts and ends inside a page.
    result = out.reshape(-1)[C.size - 100 : -100].reshape(C.shape)
    with paused(local), within(3), pytest.raises(warpline.DeadlineExceededError):
        client.gemm(a, "b", out=result, timeout=0.2)
    before = out.copy()
    wait_for_requests(local, 2)
    assert np.array_equal(out, before)

    # It is ordinary memory now, until it is a whole result.
    assert np.array_equal(client.gemm(a, "b", out=out[1]), C)
    with pytest.raises(warpline.NotFoundError):
        client.gemm(np.stack([A, A]), "absent", out=out)
    assert np.array_equal(out[1], C)
    twice, so_far = shared_copy(client, np.stack([A, -A])), served(local, "gemm")
    assert np.array_equal(client.gemm(twice, "b", out=out), [C, -C])
    assert served(local, "gemm") == so_far + 1


def test_a_launch_that_outlives_its_call_cannot_write_into_the_array(client, local):
    """The launch has begun, so the server is sure to write."""
    a, out = shared_copy(client, A), client.shared_array(C.shape, C.dtype)
    raw.inject(local, "stall")
    call = in_background(client.gemm, a, "b", out=out, timeout=1)
    wait_until(lambda: local.metric("warpline_busy_lanes"))
    with paused(local):
        assert isinstance(call.exception(), warpline.DeadlineExceededError)
    raw.inject(local, "resume")
    wait_for_requests(local, 1)
    assert not out.any()


def test_a_call_beside_a_failed_one_redoes_its_rows(form, local):
    with connect(form, local.target, piece_bytes=PIECE, connections=1) as client:
        a, out = shared_copy(client, A), client.shared_array(C.shape, C.dtype)
        client.gemm(a, "b", out=out)
        out.fill(0)
        # The two results meet inside a page.
        with paused(local):
            patient = in_background(client.gemm, a[:501], "b", out=out[:501])
            with pytest.raises(warpline.DeadlineExceededError):
                client.gemm(a[501:], "b", out=out[501:], timeout=0.3)
        assert np.array_equal(patient.result(), C[:501])
        wait_for_requests(local, 3)
        assert not out[501:].any()


def test_pooled_regions_of_an_unanswered_request_are_thrown_away(client, local):
    for _ in range(2):  # The first learns the result's size.
        client.gemm(A[:256], "b")
    used = set(regions_of(local.pid))
    assert len(used) == 2
    with paused(local), pytest.raises(warpline.DeadlineExceededError):
        client.gemm(-A[:256], "b", timeout=0.2)
    assert np.array_equal(client.gemm(A[:256], "b"), C[:256])
    gc.collect()
    wait_until(lambda: len(now := set(regions_of(local.pid))) == 2 and not now & used)


def test_a_cancelled_task_leaves_its_array_alone(local):
    async def main():
        async with warpline.AsyncClient(local.target, piece_bytes=PIECE) as client:
            a, out = shared_copy(client, A), client.shared_array(C.shape, C.dtype)
            raw.inject(local, "stall")
            task = asyncio.create_task(client.gemm(a, "b", out=out))
            await asyncio.to_thread(wait_until, lambda: local.metric("warpline_busy_lanes"))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            raw.inject(local, "resume")
            await asyncio.to_thread(wait_for_requests, local, 1)
            assert not out.any()
            # These pieces are large enough to be copied on other threads.
            async with warpline.AsyncClient(local.target) as usual:
                assert np.array_equal(await usual.gemm(np.tile(A, (9, 1)), "b"), np.tile(C, (9, 1)))

    asyncio.run(main())


def test_an_error_leaves_an_array_shared(client, local):
    a, out = shared_copy(client, np.float32(A)), client.shared_array((2, *C.shape), C.dtype)
    a[7] = 60000
    with pytest.raises(warpline.InvalidArgumentError, match="row 7"):
        client.gemm(a, "b", out=out[0])
    a[7] = A[7]
    assert np.array_equal(client.gemm(a, "b", out=out[0]), C)
    assert served(local, "gemm") == 1


def test_a_forked_child_shares_nothing(local):
    program = """
        import os, sys, numpy, warpline

        def shared():
            sockets = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
            sockets = [n for n in sockets if os.path.exists(n) and "socket" in os.readlink(n)]
            maps = [line for line in open("/proc/self/maps") if "memfd:warpline" in line]
            return len(sockets), sum(line.split()[1].endswith("s") for line in maps)

        before = shared()
        used, unused = warpline.Client(sys.argv[1]), warpline.Client(sys.argv[1])
        probs = used.shared_array((2, 2**15), "f4")
        probs[:, 5] = 1
        used.sample(probs), used.sample(probs.copy())
        assert shared()[1] == 2
        if os.fork() == 0:
            assert shared() == before, shared()
            probs[:, 5:7] = [0, 1]
            print(unused.sample(probs).tokens)
            sys.exit()
        print(os.wait()[1], used.sample(probs).tokens)
    """
    assert run_program(program, local.target) == "[6 6]\n0 [5 5]\n"


def test_wrong_arrays_are_named(client):
    frozen = C.copy()
    frozen.flags.writeable = False
    a = A.copy()
    for out, options, message in [
        (C[1:].copy(), {}, r"out: shape is \[1023, 256\]; expected \[1024, N\]"),
        (C[:, 1:].copy(), {}, "out: got 255 columns; expected 256"),
        (np.float64(C), {}, "out: dtype is float64"),
        (C.copy(), {"result_dtype": "float32"}, "out: dtype is float16, but result_dtype"),
        (frozen, {}, "out: it is read-only"),
        (a, {}, "out: it may overlap"),
        (C.tolist(), {}, "out: got a list"),
    ]:
        with pytest.raises(warpline.InvalidArgumentError, match=message):
            client.gemm(a, "b", out=out, **options)
    with pytest.raises(warpline.InvalidArgumentError, match="out: got 3 columns"):
        client.gemm(a[0], "b", out=np.empty(3, np.float16))
    for shape, dtype, message in [(-1, "f4", "shape"), (1.5, "f4", "shape"), (2, object, "dtype")]:
        with pytest.raises(warpline.InvalidArgumentError, match=message):
            client.shared_array(shape, dtype)
    assert client.shared_array((0, 3), "f4").shape == (0, 3)
    assert client.shared_array(5, np.int64).tolist() == [0] * 5
