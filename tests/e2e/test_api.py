"""What the unary and streaming methods return, to a stub with default channel options."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import StartError, backend
from raw import (
    BF16,
    MIB,
    Code,
    assert_product,
    assert_recovered,
    channel,
    connect,
    fails,
    gemm,
    normal,
    pb,
    put,
    tensor,
    to_array,
)
from safetensors.numpy import save_file

VOCABULARY = 128_256


@pytest.fixture
def stub(server):
    return connect(server)


def sample(stub, **fields):
    return stub.Sample(pb.SampleRequest(**fields))


def test_the_core_sampling_job_goes_through_in_ranges_and_cuts_anywhere(stub):
    probs = np.exp(normal(0, 64, VOCABULARY, dtype=np.float32))
    ks = list(range(1, 65))
    reply = sample(stub, probs=tensor(probs), top_k=ks)
    for row, token in enumerate(reply.tokens):
        assert (probs[row] > probs[row, token]).sum() < ks[row]
    assert len(reply.tokens) == 64 > reply.timing.launch_rows
    assert min(reply.timing.kernel_us, reply.timing.copy_us, reply.timing.total_us) > 0
    replay = {"seed": reply.seed, "step": [0], "first_row": 41}
    assert (
        sample(stub, probs=tensor(probs[41:]), top_k=ks[41:], **replay).tokens == reply.tokens[41:]
    )


def test_a_stub_that_sets_only_the_tensor_draws_from_all_of_it_with_fresh_seeds(stub):
    probs = tensor(np.tile(np.float32([0.5, 0.25, 0.125, 0.125]), (20_000, 1)))
    first, second = sample(stub, probs=probs), sample(stub, probs=probs)
    assert first.seed != second.seed and first.tokens != second.tokens
    np.testing.assert_allclose(
        np.bincount(first.tokens) / 20_000, [0.5, 0.25, 0.125, 0.125], atol=0.03
    )


def test_row_seeds_give_a_row_its_token_in_any_company(stub):
    row = np.ones((1, VOCABULARY), np.float16)
    alone = sample(stub, probs=tensor(row), top_k=[3], row_seeds=[9], step=[4])
    assert alone.tokens[0] < 3 and not alone.HasField("seed")
    for batch in 7, 8, 256:
        rows = tensor(row.repeat(batch, 0))
        reply = sample(stub, probs=rows, top_k=[3], row_seeds=[9] * batch, step=[4], first_row=5)
        assert set(reply.tokens) == set(alone.tokens)


def test_any_k_is_an_integer_not_an_error(stub):
    reply = sample(stub, probs=tensor([[0, 1]] * 4), top_k=[2**30, 2**62, -(2**62), 2**32 + 1])
    assert reply.tokens == [1] * 4


def test_bad_rows_are_named_or_skipped(stub):
    probs = np.zeros((5, VOCABULARY), np.float32)
    probs[0, 7] = probs[2, 9] = 1
    probs[1], probs[3, -1] = np.nan, -1
    with fails(Code.INVALID_ARGUMENT, "probs: row 101 has a NaN"):
        sample(stub, probs=tensor(probs), first_row=100)
    reply = sample(stub, probs=tensor(probs), skip_bad_rows=True, logprobs=2)
    assert reply.tokens == [7, -1, 9, -1, -1]
    assert [(bad.row, bad.reason) for bad in reply.bad_rows] == [
        (1, "has a NaN"),
        (3, "has a negative probability"),
        (4, "has no mass: every probability is zero"),
    ]
    np.testing.assert_array_equal(reply.logprobs, [0, np.nan, 0, np.nan, np.nan])
    assert [list(top.tokens) for top in reply.top_logprobs] == [[7], [], [9], [], []]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("vocabulary", [61, 2045])
def test_masks_biases_and_penalties_match_numpy(stub, shared, vocabulary):
    random = np.random.default_rng(3)
    rows, lists = 300, 1 if shared else 300
    logits = normal(4, rows, vocabulary, dtype=np.float32)
    allowed = random.random((lists, vocabulary + 3)) < 0.7
    biased, prompt, output = random.integers(0, vocabulary, (3, lists, vocabulary // 2))
    bias = random.integers(-4, 5, biased.shape) / 4
    want = []
    for row in range(rows):
        i = row % lists
        x = logits[row] + np.bincount(biased[i], bias[i], vocabulary)
        counts = np.bincount(output[i], minlength=vocabulary)
        seen = (counts + np.bincount(prompt[i], minlength=vocabulary)) > 0
        x = (
            np.where(seen, np.where(x > 0, x / 1.5, x * 1.5), x)
            - 0.25 * counts
            - 0.5 * (counts > 0)
        )
        want.append(np.where(allowed[i, :vocabulary], x, -np.inf).argmax())
    reply = sample(
        stub,
        logits=tensor(logits),
        temperature=[0],
        allowed_tokens=tensor(np.packbits(allowed, axis=1, bitorder="little").view(np.int32)),
        logit_bias=[{"tokens": t, "values": v} for t, v in zip(biased, bias, strict=True)],
        prompt_tokens=[{"tokens": tokens} for tokens in prompt],
        output_tokens=[{"tokens": tokens} for tokens in output],
        repetition_penalty=[1.5],
        frequency_penalty=[0.25],
        presence_penalty=[0.5],
        logprobs=20,
    )
    assert reply.tokens == want
    raw = logits - np.log(np.exp(logits.astype(np.float64)).sum(1, keepdims=True))
    np.testing.assert_allclose(reply.logprobs, raw[np.arange(rows), want], atol=1e-5)
    assert [list(top.tokens) for top in reply.top_logprobs] == np.argsort(-raw)[:, :20].tolist()


def test_the_widest_row_with_an_edit_for_every_token(stub):
    vocabulary = 1 << 20
    reply = sample(
        stub,
        logits=tensor(np.zeros((2, vocabulary), np.float32)),
        allowed_tokens=tensor(np.full((1, vocabulary // 32), -1, np.int32)),
        prompt_tokens=[{"tokens": range(vocabulary)}],
        output_tokens=[{"tokens": range(vocabulary - 1)}],
        presence_penalty=[100],
    )
    assert reply.tokens == [vocabulary - 1] * 2


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_hidden_states_give_the_tokens_of_their_f32_logits(stub, dtype):
    head, hidden = normal(0, 50_257, 24, dtype=dtype), normal(1, 9, 24, dtype=np.float32)
    weights = put(stub, head)
    logits = gemm(stub, hidden, weights=weights, result_dtype=pb.D_TYPE_F32)
    assert_product(logits, hidden.astype(dtype), head)
    options = {"top_p": [0.9], "temperature": [3], "seed": 5, "step": range(9), "logprobs": 3}
    fused = sample(stub, hidden=tensor(hidden), weights=weights, **options)
    split = sample(stub, logits=tensor(logits), **options)
    assert (fused.tokens, fused.top_logprobs) == (split.tokens, split.top_logprobs)
    stub.DeleteTensor(pb.DeleteTensorRequest(id=weights))


def test_gemm_streams_ranges_in_order_under_the_default_message_limit(stub):
    a, b = normal(0, 1500, 33), normal(1, 5120, 33)
    replies = list(stub.Gemm(pb.GemmRequest(a=tensor(a), b=tensor(b), first_row=7)))
    assert len(replies) > 3
    starts = np.cumsum([7] + [reply.c.shape[0] for reply in replies[:-1]])
    assert [reply.first_row for reply in replies] == starts.tolist()
    assert [reply.HasField("timing") for reply in replies][-2:] == [False, True]
    c = to_array(replies)
    assert_product(c, a, b)
    assert gemm(stub, a[1234:1235], b=tensor(b)).tobytes() == c[1234].tobytes()


@pytest.mark.parametrize(
    ("a_type", "b_type", "half"),
    [
        (np.float32, np.float32, np.float16),
        (np.float32, BF16, BF16),
        (BF16, np.float32, BF16),
        (np.float16, np.float32, np.float16),
    ],
)
def test_f32_operands_are_rounded_to_the_others_type(stub, a_type, b_type, half):
    a, b = normal(0, 37, 1001, dtype=a_type), normal(1, 129, 1001, dtype=b_type)
    c = gemm(stub, a, b=tensor(b))
    assert c.dtype == half
    assert c.tobytes() == gemm(stub, a.astype(half), b=tensor(b.astype(half))).tobytes()
    assert_product(c, a.astype(half), b.astype(half))


def test_a_finite_value_that_does_not_fit_is_an_error_but_a_large_sum_overflows(stub):
    a = np.ones((3, 4), np.float32)
    a[2, 1] = -65520
    with fails(Code.INVALID_ARGUMENT, "a: the value at row 12, column 1 does not fit f16"):
        gemm(stub, a, b=tensor(np.ones((2, 4), np.float16)), first_row=10)
    large = np.full((1, 4), 200, np.float16)
    assert gemm(stub, large, b=tensor(large)) == np.inf
    assert gemm(stub, large, b=tensor(large), result_dtype=pb.D_TYPE_F32) == 160_000


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 8), (3, 0, 8), (3, 5, 0), (1, 1, 1)])
def test_empty_and_tiny_products(stub, m, n, k):
    a, b = normal(0, m, k), normal(1, n, k)
    assert_product(gemm(stub, a, b=tensor(b)), a, b)


def test_zero_rows_give_no_tokens(stub):
    assert sample(stub, probs=tensor(np.ones((0, 9), np.float32)), top_k=[5]).tokens == []


def test_weights_are_named_by_their_content_however_they_were_sent(start_server):
    server = start_server()
    stub = connect(server)
    wide = normal(0, 1100, 1031, dtype=np.float32)
    b, a = wide.astype(BF16), normal(1, 2, 1031, dtype=BF16)
    want = hashlib.sha256(b"bf16 [1100, 1031]\n" + b.tobytes()).hexdigest()[:32]
    assert put(stub, b, size=8 * MIB) == want
    assert put(stub, wide, size=99_991, store_as=pb.D_TYPE_BF16) == want
    listed = stub.ListTensors(pb.ListTensorsRequest()).tensors
    listed[0].ClearField("age_seconds")
    assert list(listed) == [pb.TensorInfo(id=want, dtype=pb.D_TYPE_BF16, shape=b.shape)]
    assert gemm(stub, a, weights=want).tobytes() == gemm(stub, a, b=tensor(b)).tobytes()
    stub.DeleteTensor(pb.DeleteTensorRequest(id=want))
    with fails(Code.NOT_FOUND):
        gemm(stub, a, weights=want)
    assert_recovered(server)


def test_preloaded_weights_have_a_name_and_cannot_be_deleted(start_server, tmp_path):
    b, a = normal(0, 9, 16, dtype=np.float32), normal(1, 2, 16)
    file = tmp_path / "model.safetensors"
    save_file({"lm_head.weight": b, "other": b[:2]}, file)
    stub = connect(start_server("--preload", f"head={file}:lm_head.weight"))
    assert_product(gemm(stub, a, weights="head"), a, b.astype(np.float16))
    (listed,) = stub.ListTensors(pb.ListTensorsRequest()).tensors
    assert (listed.names, listed.id) == (["head"], put(stub, b))
    for name in "head", listed.id:
        with fails(Code.FAILED_PRECONDITION, "preloaded"):
            stub.DeleteTensor(pb.DeleteTensorRequest(id=name))
    with pytest.raises(StartError, match=r"--preload head: .*\n  lm_head\.weight"):
        start_server("--preload", f"head={file}:lm_haed.weight")


def test_a_preloaded_checkpoint_is_not_held_twice_in_memory(start_server, tmp_path):
    head = np.tile(normal(0, 1, 1024), (128_256, 1))
    head[-1] *= 2
    save_file({"head": head}, tmp_path / "model.safetensors")
    empty = start_server().memory("VmHWM")
    server = start_server("--preload", f"head={tmp_path}/model.safetensors")
    stored = head.nbytes if backend() == "cpu" else 0
    assert server.memory("VmHWM") - empty < stored + head.nbytes / 2
    reply = sample(connect(server), hidden=tensor(head[:1]), weights="head", top_k=[1])
    assert reply.tokens == [128_255]


def test_a_device_opened_twice_serves_with_the_same_bits(start_server, stub):
    twice = start_server("--devices", "0,0", "--lanes", "2")
    other = connect(twice)
    info = other.GetServerInfo(pb.GetServerInfoRequest())
    assert (info.backend, [device.lanes for device in info.devices]) == (backend(), [2, 2])
    a, b = normal(0, 2000, 64), normal(1, 4096, 64)
    weights = put(other, b)
    want = gemm(stub, a, b=tensor(b)).tobytes()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: gemm(other, a, weights=weights).tobytes(), range(3))) == {
            want
        }
    assert all(twice.metric("warpline_launch_rows_count", device=device) for device in (0, 1))


def test_standard_health_checks(server):
    check = channel(server).unary_unary("/grpc.health.v1.Health/Check")
    serving = b"\x08\x01"
    assert check(b"") == check(b"\x0a\x1bwarpline.v1.WarplineService") == serving


def test_negative_ids_in_token_lists_are_padding(server):
    def draw(ids):
        lists = dict.fromkeys(["prompt_tokens", "output_tokens"], [{"tokens": ids}])
        options = {"presence_penalty": [5], "repetition_penalty": [2], "temperature": [0], **lists}
        request = pb.SampleRequest(logits=tensor([[3, 1, 2, 4]]), **options)
        return connect(server).Sample(request).tokens

    assert draw([-1, 0, -100, -(2**31)]) == draw([0]) == [3]
    assert draw([3, -1, 0]) == [2]


def test_allowed_ids_give_the_tokens_of_the_same_bitmask(server):
    logits = normal(0, 4, 1000, dtype=np.float32)
    lists = [range(500, 516), [999, -1, 0, 0], range(1000), [31, 32]]
    bits = np.zeros((4, 1024), bool)
    for row, ids in zip(bits, lists, strict=True):
        row[[token for token in ids if token >= 0]] = True
    mask = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
    ids = [{"all": True} if len(one) == 1000 else {"tokens": one} for one in lists]
    stub = connect(server)
    for step in range(20):
        draw = {"logits": tensor(logits), "seed": 1, "step": [step]}
        tokens = stub.Sample(pb.SampleRequest(allowed_ids=ids, **draw)).tokens
        assert tokens == stub.Sample(pb.SampleRequest(allowed_tokens=tensor(mask), **draw)).tokens
        assert bits[range(4), tokens].all()
    with fails(Code.INVALID_ARGUMENT, "row 0 has no mass"):
        stub.Sample(pb.SampleRequest(logits=tensor(logits), allowed_ids=[{}]))


def test_200000_skipped_rows_fit_a_default_stub(server):
    probs = np.zeros((200_000, 1), np.float16)
    probs[150_000:] = -1
    reply = connect(server).Sample(pb.SampleRequest(probs=tensor(probs), skip_bad_rows=True))
    assert [bad.row for bad in reply.bad_rows] == list(range(len(probs)))
    reasons = {bad.row: bad.reason for bad in reply.bad_rows if bad.reason}
    assert list(reasons) == [*range(10_000), 150_000]
    assert "no mass" in reasons[9_999] and "negative" in reasons[150_000]
