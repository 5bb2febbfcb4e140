"""Top, against a full sort of the logits."""

import numpy as np
import pytest
from raw import Code, connect, fails, gemm, head_logits, normal, pb, put, tensor

VECTORS, QUERIES = normal(0, 5003, 24), normal(1, 9, 24)
BIAS = normal(2, 5003, dtype=np.float32)


@pytest.fixture(scope="module")
def stub(start_shared_server):
    return connect(start_shared_server())


def top(stub, weights, n, hidden=QUERIES, **options):
    return stub.Top(pb.TopRequest(hidden=tensor(hidden), weights=weights, n=n, **options))


@pytest.mark.parametrize("n", [1, 10, 1024])
@pytest.mark.parametrize("head", [{}, {"scale": 0.25, "soft_cap": 0.5}], ids=["plain", "capped"])
def test_the_lists_are_a_sort_of_what_gemm_gives(stub, head, n):
    weights = put(stub, VECTORS, **head, **({"bias": tensor(BIAS)} if head else {}))
    logits = gemm(stub, QUERIES, weights=weights, result_dtype=pb.D_TYPE_F32)
    exact = head_logits(QUERIES, VECTORS, BIAS if head else 0, **head)
    reply = top(stub, weights, n)
    assert reply.weights == weights
    for found, row, exact_row in zip(reply.rows, logits, exact, strict=True):
        assert found.ids == np.argsort(-row, kind="stable")[:n].tolist()
        assert found.scores == row[found.ids].tolist()
        np.testing.assert_allclose(found.scores, np.sort(exact_row)[::-1][:n], atol=1e-4)


def test_the_allowed_set_in_either_form_and_lists_that_run_short(stub):
    weights = put(stub, np.float16([[3], [1], [3], [2], [-np.inf]]))
    ones = np.ones((3, 1), np.float16)
    assert [row.ids for row in top(stub, weights, 1024, ones).rows] == [[0, 2, 3, 1]] * 3
    ids = [{"tokens": [3, 1, 2]}, {}, {"all": True}]
    mask = tensor(np.int32([[0b1110], [0], [-1]]))
    for allowed in {"allowed_ids": ids}, {"allowed_tokens": mask}:
        assert [row.ids for row in top(stub, weights, 2, ones, **allowed).rows] == [
            [2, 3],
            [],
            [0, 2],
        ]
    assert not top(stub, weights, 2, ones[:0]).rows


def test_many_rows_are_cut_into_launches_without_a_change(stub):
    weights = put(stub, VECTORS)
    queries = np.tile(QUERIES, (62, 1))  # More lists than one launch's output holds.
    reply = top(stub, weights, 1024, queries)
    assert reply.timing.launch_rows < len(queries)
    assert list(reply.rows) == list(top(stub, weights, 1024).rows) * 62


def test_bad_requests_and_bad_rows(stub):
    weights = put(stub, VECTORS)
    for n in 0, -1, 1025:
        with fails(Code.INVALID_ARGUMENT, f"n: {n} is out of range; expected 1 to 1024"):
            top(stub, weights, n)
    with fails(Code.INVALID_ARGUMENT, "hidden: missing"):
        stub.Top(pb.TopRequest(weights=weights, n=1))
    with fails(Code.INVALID_ARGUMENT, "weights: missing"):
        top(stub, "", 1)
    with fails(Code.INVALID_ARGUMENT, "hidden is [9, 8] but weights is [5003, 24]"):
        top(stub, weights, 1, QUERIES[:, :8])
    queries = QUERIES[:2] * np.float16([[np.nan], [1]])
    with fails(Code.INVALID_ARGUMENT, "hidden: row 5, multiplied by the weights, has a NaN"):
        top(stub, weights, 3, queries, first_row=5)
    reply = top(stub, weights, 3, queries, skip_bad_rows=True)
    assert [len(row.ids) for row in reply.rows] == [0, 3] and reply.bad_rows[0].row == 0
