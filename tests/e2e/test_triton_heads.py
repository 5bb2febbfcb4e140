"""Scoring, top-n and named heads through NVIDIA's client. Run in .venv-triton."""

import numpy as np
import pytest
from raw import connect, normal, pb, put, tensor
from triton_inputs import inputs, triton

HEAD, HIDDEN = normal(0, 500, 16), normal(1, 4, 16)
LOGITS = normal(2, 4, 500, dtype=np.float32)
TOKENS = np.int64([3, 499, -100, 0])


@pytest.fixture(scope="module")
def server(start_shared_server):
    server = start_shared_server()
    put(connect(server), HEAD, name="policy.v1", soft_cap=5)
    return server


def padded(lists, width, fill):
    return [[*one, *[fill] * (width - len(one))] for one in lists]


@pytest.mark.parametrize(
    ("model", "name", "rows"),
    [
        ("score_probs", "probs", np.exp(LOGITS)),
        ("score_logits", "logits", LOGITS),
        ("score.policy.v1", "hidden", HIDDEN),
    ],
)
def test_score_gives_the_native_values(triton_client, server, model, name, rows):
    tensors = inputs(**{name: rows}, tokens=TOKENS, top_k=np.int32([3, 400, 5, 0]))
    plain = triton_client.infer(model, tensors).get_response()
    assert [output.name for output in plain.outputs] == ["logprobs", "entropy"]

    options = {"logprobs": 2, "kept": 4}
    output = triton_client.infer(
        model, tensors, parameters={"logprobs_mode": "processed", **options}
    ).as_numpy
    options |= {name: tensor(rows), "weights": model.partition(".")[2], "top_k": [3, 400, 5, 0]}
    want = connect(server).Score(
        pb.ScoreRequest(tokens=TOKENS, logprobs_mode=pb.LOGPROBS_MODE_PROCESSED, **options)
    )
    assert output("logprobs").tolist() == want.logprobs
    assert output("entropy").tolist() == want.entropy
    assert output("top_tokens").tolist() == [one.tokens for one in want.top_logprobs]
    assert output("kept_count").tolist() == [3, 400, 5, 500]
    assert output("kept_tokens").tolist() == padded([one.tokens for one in want.kept], 4, -1)
    assert output("kept_logprobs").tolist() == padded([k.logprobs for k in want.kept], 4, -np.inf)


def test_sampling_reports_what_scoring_gives(triton_client):
    options = {"logprobs_mode": "processed", "top_p": 0.8, "temperature": 1.5}
    drawn = triton_client.infer("sample.policy.v1", inputs(hidden=HIDDEN), parameters=options)
    tensors = inputs(hidden=HIDDEN, tokens=drawn.as_numpy("samples"))
    scored = triton_client.infer("score.policy.v1", tensors, parameters=options)
    for name in "logprobs", "entropy":
        assert drawn.as_numpy(name).tobytes() == scored.as_numpy(name).tobytes()
    with pytest.raises(triton.InferenceServerException, match='"cooked" is not one of raw, proc'):
        triton_client.infer("score.policy.v1", tensors, parameters={"logprobs_mode": "cooked"})


def test_top_gives_the_native_values(triton_client, server):
    want = connect(server).Top(pb.TopRequest(hidden=tensor(HIDDEN), weights="policy.v1", n=7)).rows
    for result in [
        triton_client.infer("top.policy.v1", inputs(hidden=HIDDEN, n=np.int32([7]))),
        triton_client.infer("top.policy.v1", inputs(hidden=HIDDEN), parameters={"n": 7}),
    ]:
        assert result.as_numpy("ids").tolist() == [row.ids for row in want]
        assert result.as_numpy("scores").tolist() == [row.scores for row in want]
    few = inputs(hidden=HIDDEN[:1], allowed_ids=np.int32([9]))
    result = triton_client.infer("top.policy.v1", few, parameters={"n": 2})
    assert (result.as_numpy("ids").tolist(), result.as_numpy("scores")[0, 1]) == (
        [[9, -1]],
        -np.inf,
    )
    for n in {}, {"n": 2**40}:
        with pytest.raises(triton.InferenceServerException, match="n: .* expected 1 to 1024"):
            triton_client.infer("top.policy.v1", inputs(hidden=HIDDEN), parameters=n)


def test_the_new_models_describe_themselves(triton_client):
    config = triton_client.get_model_config("score.policy.v1").config
    assert [one.name for one in config.input if not one.optional] == ["hidden", "tokens"]
    metadata = triton_client.get_model_metadata("top.policy.v1")
    assert [(one.name, one.datatype, one.shape) for one in metadata.outputs] == [
        ("ids", "INT32", [-1, -1]),
        ("scores", "FP32", [-1, -1]),
    ]


@pytest.mark.parametrize(("bools", "cause"), [(499, "padded"), (501, "expected 500")])
def test_a_mask_of_bools_must_fit_to_the_token(triton_client, bools, cause):
    mask = np.ones((1, bools), bool)
    for model, rows in (
        ("sample.policy.v1", {"hidden": HIDDEN}),
        ("sample_logits", {"logits": LOGITS}),
    ):
        with pytest.raises(triton.InferenceServerException, match=f"has {bools} bools.*{cause}"):
            triton_client.infer(model, inputs(**rows, allowed_tokens=mask))
