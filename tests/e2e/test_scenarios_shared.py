"""Every library on a Unix socket, where large payloads go through shared memory."""

import os
import tempfile

import numpy as np
import pytest
import warpline
from harness import wait_until
from scenarios import in_background, integers, one_hot, paused, product, served, within

A, B = integers(3000, 256), integers(1000, 256)
PROBS = one_hot(40, 50_000)
TOKENS = list(range(40))


@pytest.fixture
def listen():
    with tempfile.TemporaryDirectory() as folder:
        yield ["--listen", f"unix:{folder}/s", "--max-weights-bytes", "1GiB"]


def shared_copy(client, content):
    array = client.shared_array(content.shape, content.dtype)
    array[...] = content
    return array


def assert_serves(client):
    assert client.sample(PROBS).tokens.tolist() == TOKENS
    assert np.array_equal(client.gemm(A, B), product(A, B))
    assert client.sample(shared_copy(client, PROBS)).tokens.tolist() == TOKENS
    out = client.shared_array((len(A), len(B)), np.float16)
    client.gemm(shared_copy(client, A), shared_copy(client, B), out=out)
    assert np.array_equal(out, product(A, B))


def test_payloads_bypass_grpc_and_the_regions_go_with_the_client(connect, start_server, listen):
    server = start_server(*listen, "--max-message-bytes", "128KiB")
    with connect(server.target) as client:
        assert_serves(client)
        for _ in range(20):
            client.sample(PROBS)
        assert 0 < server.metric("warpline_shared_regions") < 64
    wait_until(lambda: server.metric("warpline_shared_bytes") == 0)


def test_a_call_on_shared_arrays_is_one_request(connect, start_server, listen):
    server = start_server(*listen)
    with connect(server.target) as client:
        assert client.sample(shared_copy(client, PROBS)).tokens.tolist() == TOKENS
        out = client.shared_array((len(A), len(B)), np.float16)
        client.gemm(shared_copy(client, A), client.put(B), out=out)
        assert np.array_equal(out, product(A, B))
        assert (served(server, "sample"), served(server, "gemm")) == (1, 1)


@pytest.mark.parametrize("lack", ["no socket", "no room", "tcp"])
def test_without_shared_memory_the_answers_are_the_same(connect, start_server, listen, lack):
    flags = {"no socket": listen, "no room": [*listen, "--max-shared-bytes", "1MiB"], "tcp": []}
    server = start_server(*flags[lack])
    if lack == "no socket":
        os.unlink(server.target.removeprefix("unix:") + ".regions")
    with connect(server.target) as client:
        assert_serves(client)
        assert server.metric("warpline_shared_regions") == 0


def test_a_restarted_server_is_given_the_regions_again(connect, start_server, listen):
    server = start_server(*listen, "--max-message-bytes", "128KiB")
    with connect(server.target) as client:
        assert_serves(client)
        server.kill()
        start_server(*listen, "--max-message-bytes", "128KiB")
        assert_serves(client)


def test_a_call_that_timed_out_cannot_spoil_later_ones(connect, start_server, listen):
    server = start_server(*listen)
    with connect(server.target) as client:
        weights = client.put(B)
        client.gemm(A, weights)
        with paused(server):
            with within(10), pytest.raises(warpline.DeadlineExceededError):
                client.gemm(-A, weights, timeout=0.3)
            later = in_background(client.gemm, A, weights)
        assert np.array_equal(later.result(), product(A, B))
        assert_serves(client)
