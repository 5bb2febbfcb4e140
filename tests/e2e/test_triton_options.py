"""Every form in which a Triton client can set an option. Run in .venv-triton."""

import queue

import numpy as np
import pytest
from raw import connect, normal, pb, tensor
from triton_inputs import inputs, triton

LOGITS = normal(0, 5, 1000, dtype=np.float32)
A, HEAD = normal(1, 5, 64), normal(2, 1000, 64)
DRAW = {"seed": 7, "step": 3}


@pytest.fixture(scope="module")
def server(start_shared_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "head.npy"
    np.save(path, HEAD)
    return start_shared_server("--preload", f"head={path}")


@pytest.fixture
def client(triton_client):
    return triton_client


def draw(client, parameters=DRAW, **arrays):
    result = client.infer("sample_logits", inputs(logits=LOGITS, **arrays), parameters=parameters)
    return result.as_numpy("samples").tolist()


def native_draw(server, **fields):
    request = pb.SampleRequest(logits=tensor(LOGITS), **{"seed": 7, "step": [3], **fields})
    return connect(server).Sample(request).tokens


@pytest.mark.parametrize(
    ("name", "value", "field"),
    [
        ("top_k", 1, [1]),
        ("top_k", "010", [10]),
        ("top_k", 2.0, [2]),
        ("top_p", 0.25, [0.25]),
        ("top_p", "0.25", [0.25]),
        ("min_p", 0.5, [0.5]),
        ("temperature", 0, [0]),
        ("seed", -1, 2**64 - 1),
        ("seed", str(2**64 - 2), 2**64 - 2),
        ("step", 9, [9]),
        ("first_row", 5, 5),
    ],
)
def test_a_parameter_sets_the_option_of_its_name(client, server, name, value, field):
    assert draw(client, {**DRAW, name: value}) == native_draw(server, **{name: field})
    assert draw(client, {**DRAW, name: value}) != draw(client)


def test_parameters_ask_for_outputs_too(client):
    logits = inputs(logits=np.float32([[0, 1], [np.nan, 0]]))
    result = client.infer(
        "sample_logits", logits, parameters={"logprobs": 1, "skip_bad_rows": True}
    )
    assert result.as_numpy("top_tokens").tolist() == [[1], [-1]]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"topk": 1}, 'no parameter "topk"'),
        ({"result_dtype": "FP32"}, 'no parameter "result_dtype"'),
        ({"weights": "head"}, 'no parameter "weights"'),
        ({"top_k": 1.5}, "top_k: .* not an integer"),
        ({"top_k": True}, "top_k: .* not an integer"),
        ({"top_p": "high"}, "top_p: .* not a number"),
        ({"top_p": -1}, "top_p: -1 is out of range"),
        ({"seed": 1, "step": -1}, "step: -1 is out of range"),
        ({"output_tokens": "1,2"}, "output_tokens: .* as an input"),
        ({"min_p": 0.5}, "min_p: sent both"),
    ],
)
def test_a_parameter_that_cannot_be_used_is_refused(client, parameters, message):
    with pytest.raises(triton.InferenceServerException, match=message):
        draw(client, parameters, min_p=np.float32([0]))


def test_gemm_and_tensors_drop_no_parameter_either(client):
    with pytest.raises(triton.InferenceServerException, match='no parameter "top_k"'):
        client.infer("gemm.head", inputs(A=A), parameters={"top_k": 1})
    with pytest.raises(triton.InferenceServerException, match="result_dtype"):
        client.infer("gemm.head", inputs(A=A), parameters={"result_dtype": 32})
    with pytest.raises(triton.InferenceServerException, match='C: .*"classification"'):
        wanted = [triton.InferRequestedOutput("C", class_count=2)]
        client.infer("gemm.head", inputs(A=A), outputs=wanted)
    for word in "FP32", "f32", "float32":
        c = client.infer("gemm.head", inputs(A=A), parameters={"result_dtype": word})
        assert c.as_numpy("C").dtype == np.float32


def test_scheduling_hints_are_taken_and_the_weights_are_named(client, server):
    hints = {"priority": 1, "timeout": 10**9, "sequence_id": 4, "sequence_start": True}
    response = client.infer("gemm.head", inputs(A=A), **hints).get_response()
    [head] = connect(server).ListTensors(pb.ListTensorsRequest()).tensors
    assert response.parameters["weights"].string_param == head.id


def test_every_form_of_the_allowed_set(client, server):
    ids = np.arange(500, 516)
    bools = np.isin(np.arange(1024), ids)[None]
    words = np.packbits(bools, axis=1, bitorder="little")
    want = native_draw(server, allowed_ids=[{"tokens": ids}])
    assert set(want) <= set(ids)
    for name, value in [
        ("allowed_tokens", bools[:, :1000]),
        ("allowed_tokens", np.repeat(bools[:, :1000], len(LOGITS), axis=0)),
        *(("allowed_tokens", words.view(dtype)) for dtype in (np.int32, np.uint32)),
        *(("allowed_bitmask", words.view(dtype)) for dtype in (np.uint32, np.int64, np.uint64)),
        ("allowed_ids", ids),
        ("allowed_ids", np.int16([[*ids, -1, -100]])),
    ]:
        assert draw(client, **{name: value}) == want, (name, value.dtype)
    for name, value, message in [
        ("allowed_tokens", ids[None], "allowed_ids"),
        ("allowed_ids", bools, "allowed_ids: datatype"),
        ("allowed_tokens", bools[:, :900], "padding"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=message):
            draw(client, **{name: value})


def test_options_take_any_type_that_holds_their_values(client, server):
    arrays = {"top_k": np.uint8([3]), "temperature": np.float16([0.5]), "top_p": np.float64([0.9])}
    arrays |= {
        "output_tokens": np.int64([*LOGITS.argmax(1), -100]),
        "presence_penalty": np.int8([9]),
    }
    fields = {name: value.tolist() for name, value in arrays.items()}
    fields["output_tokens"] = [{"tokens": fields["output_tokens"]}]
    assert draw(client, **arrays) == native_draw(server, **fields)


def test_a_stream_marks_each_response_as_final(client):
    replies = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put(error or result))
    client.async_stream_infer("gemm.head", inputs(A=A), enable_empty_final_response=True)
    reply = replies.get(timeout=30)
    client.stop_stream()
    assert reply.get_response().parameters["triton_final_response"].bool_param
    assert reply.as_numpy("C").shape == (len(A), len(HEAD))
