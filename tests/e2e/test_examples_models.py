"""Torch tensors, the text-generation example and a real checkpoint. Run in .venv-models."""

import copy
import hashlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import warpline
from harness import ROOT
from markdown import code_blocks

pytestmark = pytest.mark.long

GPT2 = "openai-community/gpt2"
TINY = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def example(transformers):
    return runpy.run_path(ROOT / "client/examples/generate.py")


@pytest.fixture
def client(server):
    with warpline.Client(server.target) as client:
        yield client


@pytest.fixture
def tiny(torch, transformers):
    def make(kind, dtype="float32", **settings):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **TINY, **settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    return make


def own_greedy(torch, model, prompt, count, rounded, **options):
    """What transformers generates when the head's operands are rounded as the server's are."""
    head = copy.deepcopy(model.get_output_embeddings())
    head.weight.data = head.weight.data.to(rounded).float()
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].to(rounded).float())
    model = copy.deepcopy(model)
    model.set_output_embeddings(head)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
    return ids[0, len(prompt) :].tolist()


def test_no_gradient_vanishes_silently(torch, client):
    x, w = torch.ones(2, 3, 8), torch.ones(4, 8, requires_grad=True)
    handle = client.put(w)
    with torch.no_grad():
        detached = client.put(w)
    calls = [
        lambda: client.gemm(w, x[0]),
        lambda: client.gemm(x, w),
        lambda: client.gemm(x, handle),
        lambda: client.sample(logits=w, logprobs=0),
        lambda: client.sample(hidden=x[0], weights=handle, logprobs=0),
    ]
    for call in calls:
        with pytest.raises(warpline.InvalidArgumentError, match=r"detach.*no_grad"):
            call()
        with torch.no_grad():
            call()
    assert torch.equal(client.gemm(x, detached), torch.full((2, 3, 4), 8, dtype=torch.float16))
    # Tokens have no gradient to lose.
    assert len(client.sample(hidden=w, weights=handle).tokens) == 4
    client.delete(handle)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_torch_tensors(torch, server, name):
    torch.manual_seed(0)
    x = torch.randint(-4, 5, (40, 30)).to(getattr(torch, name)).requires_grad_().T
    assert not x.is_contiguous()
    exact = (x.float() @ x.float().T).detach()
    with warpline.Client(server.target, piece_bytes=500) as client, torch.no_grad():
        c = client.gemm(x, x)
        assert c.dtype == (torch.bfloat16 if name == "bfloat16" else torch.float16)
        assert torch.equal(c, exact.to(c.dtype))
        row = client.gemm(x[3], client.put(x, f32_as=torch.bfloat16), result_dtype=torch.float32)
        assert torch.equal(row, exact[3])

        options = {
            "top_k": torch.arange(30),
            "temperature": torch.tensor(2, dtype=torch.bfloat16),
            "row_seeds": torch.arange(30),
            "step": torch.tensor(1),
            "output_tokens": torch.randint(40, (30, 5)),
            "presence_penalty": torch.rand(30),
            "allowed_tokens": torch.rand(30, 40) < 0.5,
        }
        lists = {name: value.tolist() for name, value in options.items()}
        expected = client.sample(logits=x.tolist(), **lists).tokens
        assert client.sample(logits=x, **options).tokens.tolist() == expected.tolist()

        with pytest.raises(warpline.InvalidArgumentError, match=r"probs: .*cpu\(\)"):
            client.sample(x.to("meta"))


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}])
def test_gpt2_greedy_text_is_transformers_own(torch, transformers, example, client, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    prompt = transformers.AutoTokenizer.from_pretrained(GPT2)("The lighthouse keeper").input_ids
    ours = list(example["generate"](client, model, prompt, 40, temperature=0, **options))
    assert ours == own_greedy(torch, model, prompt, 40, torch.float16, **options)


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "bfloat16"), ("mamba", "float32")])
def test_other_architectures(torch, example, client, tiny, kind, dtype):
    model = tiny(kind, dtype, initializer_range=0.5, tie_word_embeddings=False)
    rounded = torch.bfloat16 if dtype == "bfloat16" else torch.float16
    ours = list(example["generate"](client, model, [5, 6, 7], 10, temperature=0))
    assert ours == own_greedy(torch, model, [5, 6, 7], 10, rounded)


def test_a_head_that_is_more_than_a_product_is_refused(torch, example, client, tiny):
    biased, scaled_input = tiny("phi"), tiny("llama")
    torch.nn.init.normal_(biased.lm_head.bias)
    scaled_input.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] * 0.9)
    for model, reason in [
        (biased, "has a bias"),
        (tiny("cohere", logit_scale=0.0625), "scales, caps"),
        (tiny("gemma2", final_logit_softcapping=30.0), "scales, caps"),
        (scaled_input, "first step's logits"),
    ]:
        with pytest.raises(example["UnsupportedModelError"], match=reason):
            example["upload_head"](client, model, [5, 6, 7])


def test_the_manuals_command_generates_text(transformers, server):
    [command] = [block for block in code_blocks("docs/python.md", "sh") if "generate.py" in block]
    assert "--target 127.0.0.1:50051" in command
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    text = subprocess.check_output(
        ["bash", "-c", command.replace("127.0.0.1:50051", server.target).strip() + " --seed 1"],
        cwd=ROOT,
        env={**os.environ, "PATH": path, "PYTHONPATH": str(ROOT / "client/python")},
        text=True,
        timeout=600,
    )
    assert text.startswith("The meaning of life is")
    assert len(text.split()) > 10


def test_gpt2s_checkpoint_loads_by_put_and_by_preload(transformers, start_server, cli):
    from safetensors import safe_open

    path = transformers.utils.cached_file(GPT2, "model.safetensors")
    with safe_open(path, "np") as checkpoint:
        head = checkpoint.get_tensor("wte.weight").astype(np.float16)
    expected_id = hashlib.sha256(b"f16 [50257, 768]\n" + head.tobytes()).hexdigest()[:32]
    hidden = np.random.default_rng(0).standard_normal((4, 768)).astype(np.float16)
    greedy = (hidden.astype(np.float32) @ head.astype(np.float32).T).argmax(axis=1)

    empty, preloaded = start_server(), start_server("--preload", f"gpt2={path}:wte.weight")
    assert cli("put", f"{path}:wte.weight", "--target", empty.target).stdout.strip() == expected_id
    for server, name in ((empty, expected_id), (preloaded, "gpt2")):
        with warpline.Client(server.target) as client:
            assert [weights.id for weights in client.list()] == [expected_id]
            assert (client.sample(hidden=hidden, weights=name, top_k=1).tokens == greedy).all()
