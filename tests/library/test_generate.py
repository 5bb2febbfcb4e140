"""`generate` against transformers' own, on tiny random models."""

import json

import pytest
import tiny_models
import torch
import transformers
import warpline_kernels as wk
from cases import assert_same_bits
from harness import ROOT
from warpline_kernels._generate import head_of

FAMILIES = json.loads((ROOT / "client/python/warpline/_model_families.json").read_text())[
    "families"
]
# Between them, these have a bias, both kinds of scale, a cap, and tied weights.
QUICK = ("llama", "gpt2", "phi", "cohere", "granite", "gemma2")
PROMPTS = torch.tensor([[0, 0, 5, 17, 250], [3, 99, 42, 7, 8]])


def build(family, device):
    # cuDNN's attention would spend a second on each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return tiny_models.build(family, dtype="bfloat16").to(device)


def generate(model, ours, **settings):
    """transformers' own gets the head's sums in float32, as ours has them."""
    prompts = PROMPTS.to(model.device)
    settings = {"max_new_tokens": 12, "pad_token_id": 0, "attention_mask": prompts != 0} | settings
    if ours:
        return model.generate(prompts, custom_generate=wk.generate, **settings)

    def in_float32(layer, args, _output):
        bias = None if layer.bias is None else layer.bias.float()
        return torch.nn.functional.linear(args[0].float(), layer.weight.float(), bias)

    with model.get_output_embeddings().register_forward_hook(in_float32):
        return model.generate(prompts, **settings)


@pytest.fixture(scope="module")
def llama(device):
    return build("llama", device)


@pytest.mark.parametrize(
    "family",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in FAMILIES],
)
def test_greedy_text_and_logits_equal_transformers(device, family):
    model = build(family, device)
    hidden = []
    layer = model.get_output_embeddings()
    with layer.register_forward_pre_hook(lambda _, args: hidden.append(args[0][:, -1])):
        theirs = generate(model, False, return_dict_in_generate=True, output_logits=True)
    assert_same_bits(generate(model, True), theirs.sequences)
    with torch.no_grad():
        logits = wk.gemm(hidden[0], head_of(model), result_dtype=torch.float32)
    torch.testing.assert_close(logits, theirs.logits[0], rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_a_real_models_greedy_text_equals_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    assert head_of(model).screened
    settings = {"max_new_tokens": 40, "min_new_tokens": 40, "repetition_penalty": 1.2}
    assert_same_bits(generate(model, True, **settings), generate(model, False, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8, "max_new_tokens": 40},
        {"eos_token_id": list(range(1, 60))},
        {"eos_token_id": list(range(1, 200)), "min_new_tokens": 5},
        {"eos_token_id": list(range(1, 200)), "min_length": 8},
        {"suppress_tokens": list(range(150)), "begin_suppress_tokens": list(range(150, 280))},
        {"use_cache": False, "renormalize_logits": True},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_settings_act_as_in_transformers(llama, settings):
    assert_same_bits(generate(llama, True, **settings), generate(llama, False, **settings))


@pytest.mark.parametrize("filters", [{"top_k": 6, "top_p": 0.8}, {"top_k": 0, "min_p": 0.3}])
def test_sampling_has_the_distribution_of_transformers(llama, filters):
    settings = {"do_sample": True, "temperature": 1.7, "max_new_tokens": 1} | filters
    scores = generate(llama, False, return_dict_in_generate=True, output_scores=True, **settings)
    drawn = generate(llama, True, num_return_sequences=1500, **settings)[:, -1].view(2, -1)
    for tokens, expected in zip(drawn, scores.scores[0].softmax(-1), strict=True):
        shares = tokens.bincount(minlength=len(expected)) / len(tokens)
        assert_same_bits(shares > 0, expected > 0)
        torch.testing.assert_close(shares, expected, rtol=0, atol=0.05)


def test_seeds_streams_and_dicts(llama):
    class Collector(list):
        put = list.append

        def end(self):
            self.append(None)

    streamed = Collector()
    first = generate(llama, True, do_sample=True, seed=1, stream_to=streamed)
    again = generate(llama, True, do_sample=True, seed=1, return_dict_in_generate=True)
    assert_same_bits(again.sequences, first)
    assert len(again) == 2  # And the cache.
    assert streamed.pop() is None
    assert_same_bits(torch.column_stack(streamed), first)
    assert not torch.equal(*(generate(llama, True, do_sample=True) for _ in "ab"))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 2},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[4, 5]]},
        {"typical_p": 0.5, "do_sample": True},
        {"min_p": 0.1, "top_p": 0.9, "do_sample": True},
        {"output_scores": True, "return_dict_in_generate": True},
        {"logits_processor": [lambda ids, scores: scores]},
        {"logits_processor": [transformers.TopPLogitsWarper(0.5)], "do_sample": True, "top_k": 5},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_other_settings_are_refused_by_name(llama, settings):
    with pytest.raises(ValueError, match=f"cannot honour {next(iter(settings))}"):
        generate(llama, True, **settings)


def test_other_models_are_refused_and_bad_logits_reported(device):
    with pytest.raises(ValueError, match="model_type codegen"):
        generate(build("codegen", device), True)
    with pytest.raises(ValueError, match="dtype torch.float32"):
        generate(build("llama", device).float(), True)
    model = build("llama", device)
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(RuntimeError, match="has a NaN"):
        generate(model, True)
    assert model(PROMPTS.to(device)).logits.shape == (2, 5, tiny_models.VOCABULARY)
