"""Mixed traffic for a long time, with every answer checked."""

import contextlib
import os
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import warpline
from harness import backend, wait_until
from raw import (
    MIB,
    Code,
    Stream,
    assert_product,
    assert_recovered,
    connect,
    fails,
    gemm,
    normal,
    pb,
    put,
    tensor,
)
from raw_regions import Caller

SECONDS = float(os.environ.get("WARPLINE_SOAK_SECONDS", 600 if backend() == "cpu" else 60))


class Traffic:
    """Each public method is one kind of call. It takes random rows of tensors whose answers were
    checked against NumPy once, and expects those rows' answers to the bit."""

    def __init__(self, server):
        self._server = server
        stub = connect(server)
        self._client = warpline.Client(server.target)
        self._a, self._b = normal(0, 700, 512), normal(1, 2048, 512)
        self._weights = put(stub, self._b)
        self._c = gemm(stub, self._a, weights=self._weights)
        assert_product(self._c, self._a, self._b)
        self._probs = np.exp(3 * normal(2, 24, 128_256, dtype=np.float32))
        self._tokens = stub.Sample(self._from_probs(slice(0, 24))).tokens
        for row, token in zip(self._probs, self._tokens, strict=True):
            assert (row > row[token]).sum() < 50
        logits = gemm(stub, self._a, weights=self._weights, result_dtype=pb.D_TYPE_F32)
        assert_product(logits, self._a, self._b)
        self._head_options = {"temperature": [9], "top_p": [0.9], "seed": 2, "step": [0]}
        request = pb.SampleRequest(logits=tensor(logits), **self._head_options)
        self._head_tokens = stub.Sample(request).tokens
        self._best = np.argsort(-logits, axis=1, kind="stable")[:, :5]
        self._scores = self._client.score(self._best[:, 0], logits=logits).logprobs
        wide = logits.astype(np.float64)
        expected = -np.log(np.exp(wide - wide.max(axis=1, keepdims=True)).sum(axis=1))
        np.testing.assert_allclose(self._scores, expected, atol=1e-4)
        self._shared_probs = self._client.shared_array(self._probs.shape, np.float32)
        self._shared_probs[...] = self._probs
        self._threads = ThreadPoolExecutor(32)

    def close(self):
        self._threads.shutdown()
        self._client.close()
        connect(self._server).DeleteTensor(pb.DeleteTensorRequest(id=self._weights))

    def _from_probs(self, rows):
        probs = tensor(self._probs[rows])
        return pb.SampleRequest(probs=probs, top_k=[50], seed=1, step=[0], first_row=rows.start)

    @staticmethod
    def _rows(draw, total):
        count = draw.choice([1, 1, 1, 2, 7, draw.randint(1, total)])
        first = draw.randint(0, total - count)
        return slice(first, first + count)

    def sample(self, stub, draw):
        rows = self._rows(draw, 24)
        assert stub.Sample(self._from_probs(rows)).tokens == self._tokens[rows]

    def resident_gemm(self, stub, draw):
        rows = self._rows(draw, 700)
        assert gemm(stub, self._a[rows], weights=self._weights).tobytes() == self._c[rows].tobytes()

    def one_off_gemm(self, stub, draw):
        rows = self._rows(draw, 700)
        c = np.asarray(self._client.gemm(self._a[rows], self._b))
        assert c.tobytes() == self._c[rows].tobytes()

    def stream_of_hidden_states(self, stub, draw):
        stream = Stream(stub)
        rows = draw.sample(range(700), 16)
        for row in rows:
            request = {"hidden": tensor(self._a[row : row + 1]), "weights": self._weights}
            stream.send(row, sample=request | self._head_options | {"first_row": row})
        got = {reply.tag: reply.sample.tokens[0] for reply in stream.close()}
        assert got == {row: self._head_tokens[row] for row in rows}

    def bundle_of_hidden_states(self, stub, draw):
        rows = draw.sample(range(700), 32)
        common = {"weights": self._weights, **self._head_options}
        bundle = [
            {"tag": row, "sample": {"hidden": tensor(self._a[[row]]), "first_row": row, **common}}
            for row in rows
        ]
        messages = stub.Run(iter([pb.RunRequest(bundle=bundle)]))
        got = {one.tag: one.sample.tokens[0] for each in messages for one in each.bundle or [each]}
        assert got == {row: self._head_tokens[row] for row in rows}

    def concurrent_top(self, stub, draw):
        rows = draw.sample(range(700), 32)
        lists = self._threads.map(
            lambda row: self._client.top(self._a[[row]], self._weights, n=5), rows
        )
        assert np.array_equal([one.ids[0] for one in lists], self._best[rows])

    def score(self, stub, draw):
        rows = self._rows(draw, 700)
        scored = self._client.score(
            self._best[rows, 0], hidden=self._a[rows], weights=self._weights
        )
        assert scored.logprobs.tobytes() == self._scores[rows].tobytes()

    def sample_through_shared_memory(self, stub, draw):
        rows = self._rows(draw, 24)
        probs = draw.choice([self._probs, self._shared_probs])[rows]
        result = self._client.sample(probs, top_k=50, seed=1, step=0, first_row=rows.start)
        assert result.tokens.tolist() == self._tokens[rows]

    def gemm_into_a_new_shared_array(self, stub, draw):
        rows = self._rows(draw, 700)
        out = self._client.shared_array(self._c[rows].shape, np.float16)
        with contextlib.suppress(warpline.DeadlineExceededError):
            self._client.gemm(
                -self._a[rows], self._weights, out=out, timeout=draw.uniform(1e-4, 0.005)
            )
        self._client.gemm(self._a[rows], self._weights, out=out)
        assert out.tobytes() == self._c[rows].tobytes()

    def abandoned_region(self, stub, draw):
        with Caller(self._server) as caller:
            region = caller.add(1, 4 * MIB)
            request = {"a": region.tensor(self._a), "into": region.array(self._c)[1]}
            request = pb.GemmRequest(weights=self._weights, **request)
            call = stub.Gemm(request, metadata=caller.metadata)
            time.sleep(draw.uniform(0, 0.005))
        call.cancel()

    def upload_use_delete(self, stub, draw):
        # A last row of its own gives it an id that no other caller deletes.
        columns = self._rows(draw, 2048)
        weights = put(stub, np.vstack([self._b[columns], normal(draw.getrandbits(63), 1, 512)]))
        assert (
            gemm(stub, self._a[:3], weights=weights)[:, :-1].tobytes()
            == self._c[:3, columns].tobytes()
        )
        stub.DeleteTensor(pb.DeleteTensorRequest(id=weights))

    def bad_row(self, stub, draw):
        hidden = tensor(self._a[:2] * np.float16([[1], [np.nan]]))
        with fails(Code.INVALID_ARGUMENT, "row 1"):
            stub.Sample(pb.SampleRequest(hidden=hidden, weights=self._weights))

    def cancelled(self, stub, draw):
        call = stub.Gemm(pb.GemmRequest(a=tensor(self._a), weights=self._weights))
        time.sleep(draw.uniform(0, 0.005))
        call.cancel()


@pytest.mark.long
def test_soak(start_server, tmp_path):
    server = start_server("--listen", f"unix:{tmp_path}/s", "--log-level", "warning")
    traffic = Traffic(server)
    kinds = [name for name in vars(Traffic) if not name.startswith("_") and name != "close"]
    end = time.monotonic() + SECONDS

    def caller(seed):
        draw, counts = random.Random(seed), Counter()
        while time.monotonic() < end:
            stub = connect(server)
            for kind in draw.choices(kinds, k=50):
                getattr(traffic, kind)(stub, draw)
                counts[kind] += 1
        return counts

    memory = []
    with ThreadPoolExecutor(6) as pool:
        callers = [pool.submit(caller, seed) for seed in range(6)]
        while time.monotonic() < end:
            memory.append(server.memory() // MIB)
            time.sleep(SECONDS / 400)
    counts = sum((one.result() for one in callers), Counter())
    quarter = len(memory) // 4
    quarters = [statistics.median(memory[i * quarter : (i + 1) * quarter]) for i in range(4)]
    requests = server.metric("warpline_requests_total")
    print(f"\n{SECONDS:.0f} s, {requests:.0f} requests, {dict(counts)}, MiB by quarter {quarters}")
    assert quarters[3] <= 1.05 * quarters[1] + 16
    traffic.close()
    assert_recovered(server)
    wait_until(lambda: server.metric("warpline_shared_regions") == 0)
