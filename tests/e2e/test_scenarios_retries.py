"""Scenarios with a scripted server: what each library sends, and what it does about failures."""

import socket
import threading

import grpc
import numpy as np
import pytest
import warpline
from scripted import BUSY, STOPPING, Failure

Code = grpc.StatusCode
PROBS = np.ones((12, 4), np.float32)
ONE_ROW = PROBS[0].nbytes


def test_ranges_share_a_seed_and_take_several_connections(connect, scripted):
    options = {"connections": 3, "piece_bytes": ONE_ROW, "metadata": {"x-request-id": "r1"}}
    # No range is answered until three are under way.
    together = threading.Barrier(3, timeout=30)
    scripted.fail = lambda request: together.wait() < 0
    with connect(scripted.target, **options) as client:
        result = client.sample(PROBS)
    assert result.tokens.tolist() == list(range(12))
    assert {(r.seed, tuple(r.step)) for r in scripted.requests} == {(result.seed, (0,))}
    assert len(scripted.peers) == 3
    assert scripted.metadata["x-request-id"] == "r1"


@pytest.mark.parametrize("method", ["sample", "put"])
def test_passing_failures_are_retried_with_the_same_request(connect, scripted, method):
    cancelled = Failure(Code.CANCELLED, "CANCELLED", ends_stream=True)
    any_code = Failure(Code.ABORTED, "only the flag says so", retryable=True)
    failures = [STOPPING, BUSY, cancelled, any_code, BUSY._replace(ends_stream=True)]
    scripted.fail_with(*failures)
    with connect(scripted.target) as client:
        getattr(client, method)(PROBS)
    assert scripted.requests == [scripted.requests[0]] * (len(failures) + 1)


@pytest.mark.parametrize("method", ["sample", "put"])
def test_other_failures_are_raised_at_once_whatever_their_words(connect, scripted, method):
    kinds = {
        Code.INVALID_ARGUMENT: warpline.InvalidArgumentError,
        Code.NOT_FOUND: warpline.NotFoundError,
        Code.FAILED_PRECONDITION: warpline.FailedPreconditionError,
        Code.RESOURCE_EXHAUSTED: warpline.ResourceExhaustedError,
        Code.DEADLINE_EXCEEDED: warpline.DeadlineExceededError,
        Code.INTERNAL: warpline.Error,
    }
    with connect(scripted.target) as client:
        for code, kind in kinds.items():
            scripted.fail_with(Failure(code, "the cause; try again"))
            with pytest.raises(kind, match="the cause") as raised:
                getattr(client, method)(PROBS)
            assert raised.value.code == code
    assert len(scripted.requests) == len(kinds)


def test_retries_back_off_and_end_with_the_timeout(connect, scripted):
    scripted.fail = lambda request: BUSY
    with connect(scripted.target) as client, pytest.raises(warpline.DeadlineExceededError):
        client.sample(PROBS, timeout=0.2)
    assert len(scripted.requests) < 12


@pytest.mark.parametrize("method", ["sample", "put"])
def test_retries_end_with_retry_for(connect, scripted, method):
    scripted.fail = lambda request: BUSY
    with (
        connect(scripted.target, retry_for=0.05) as client,
        pytest.raises(warpline.ResourceExhaustedError, match="max-admitted-bytes"),
    ):
        getattr(client, method)(PROBS)
    assert 1 < len(scripted.requests) < 12


def test_the_earliest_failing_range_gives_the_error(connect, scripted):
    later_failed = threading.Event()

    def fail(request):
        if request.first_row == 0:
            later_failed.wait(30)
        later_failed.set()
        return Failure(Code.INVALID_ARGUMENT, f"row {request.first_row}")

    scripted.fail = fail
    with (
        connect(scripted.target, connections=2, piece_bytes=ONE_ROW) as client,
        pytest.raises(warpline.InvalidArgumentError, match="row 0"),
    ):
        client.sample(PROBS)
    assert len(scripted.requests) == 2


def test_a_target_that_never_answered_is_not_waited_for(connect):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with connect(target, retry_for=3600, piece_bytes=ONE_ROW) as client:
            for call, arguments in [(client.sample, [PROBS]), (client.gemm, [PROBS, PROBS])]:
                with pytest.raises(warpline.UnavailableError):
                    call(*arguments, timeout=30)
