"""Torch tensors, the text-generation example and a real checkpoint. Run in .venv-models."""

import copy
import hashlib
import importlib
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
def tiny(transformers, tmp_path):
    def make(family, **options):
        """A tiny model that was loaded from a folder, as a real one is."""
        tiny_models = importlib.import_module("tiny_models")
        folder = tiny_models.save(tiny_models.build(family, **options), tmp_path / family)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")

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
        lambda: client.sample(logits=w, logprobs_mode="processed"),
        lambda: client.sample(logits=w, kept=1),
        lambda: client.score([0] * 4, logits=w),
        lambda: client.top(x, handle),
        lambda: client.top(w, x[0]),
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


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_trainer_puts_its_parameters_and_scores_a_batch(torch, client, dtype):
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 300, dtype=getattr(torch, dtype))
    scale = torch.nn.Parameter(torch.tensor(0.5))
    hidden, ids = torch.randn(2, 6, 8).bfloat16(), torch.randint(300, (2, 6))
    labels = ids.masked_fill(torch.arange(6) < 3, -100)
    temperature = torch.tensor([[0.5], [2]])
    for _ in range(2):
        layer.weight.data = layer.weight.data.bfloat16().to(layer.weight.dtype)
        # With gradients on, as they are after optimizer.step().
        head = client.put(
            layer.weight, bias=layer.bias, scale=scale, name="policy", f32_as=torch.bfloat16
        )
        logits = 0.5 * (hidden.double() @ layer.weight.double().T + layer.bias.double()).detach()
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter.normal_()  # The next step, which the version just put must not see.
        options = {"temperature": temperature, "logprobs_mode": "processed"}
        result = client.score(labels[:, 1:], hidden=hidden[:, :-1], weights=head, **options)
        shaped = (logits[:, :-1] / temperature[..., None]).transpose(1, 2)
        loss = torch.nn.functional.cross_entropy(shaped, labels[:, 1:], reduction="none")
        np.testing.assert_allclose(result.logprobs, -loss, atol=1e-5)
        assert client.top(hidden, "policy", 3).ids.tolist() == logits.topk(3).indices.tolist()
    client.delete("policy")
    with pytest.raises(warpline.InvalidArgumentError, match="weights: "):
        client.put(layer.weight.to("meta"))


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
            "output_tokens": torch.randint(40, (30, 200)),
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


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", "bfloat16")]
    + [(family, "float32") for family in ("phi", "cohere", "gemma2", "mamba", "codegen")],
)
def test_other_architectures(torch, example, client, tiny, family, dtype):
    """Warpline does not know the last two, and the last one has a bias."""
    model = tiny(family, tied=False, dtype=dtype)
    rounded = torch.bfloat16 if dtype == "bfloat16" else torch.float16
    # A scale or a cap keeps the order of the logits, but not beside a bias that is added later.
    bias = {token: 1.0 for token in range(3, 300, 2)}
    ours = list(example["generate"](client, model, [5, 6, 7], 10, temperature=0, logit_bias=bias))
    own_bias = [[[token], value] for token, value in bias.items()]
    assert ours == own_greedy(torch, model, [5, 6, 7], 10, rounded, sequence_bias=own_bias)
    assert len(set(ours)) > 1


@pytest.mark.parametrize("family", ["phi", "cohere", "gemma2", "granite"])
def test_a_bfloat16_head_passes_the_examples_check(example, client, tiny, family):
    head = example["upload_head"](client, tiny(family, dtype="bfloat16"), [5, 6, 7])
    assert head.has_bias or head.scale or head.soft_cap


def test_a_head_that_would_give_other_logits_is_refused(example, client, tiny):
    unknown_and_capped, scaled_input = tiny("vaultgemma"), tiny("llama")
    scaled_input.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] * 0.9)
    for model, reason in [
        (unknown_and_capped, "scales, caps.*vaultgemma"),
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
