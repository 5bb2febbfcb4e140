"""Checkpoints, as read and as served, against transformers' own logits. Run in .venv-models."""

import importlib
import itertools
import json

import numpy as np
import pytest
import warpline
from checkpoint_readers import Readers
from safetensors.numpy import load_file, save_file
from warpline._checkpoint_json import families

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def tiny_models(transformers):
    return importlib.import_module("tiny_models")


@pytest.fixture
def check(bin_dir, tiny_models):
    def check(folder):
        """Compares the head that is found in `folder` with what transformers computes."""
        head = Readers(bin_dir).read(folder)
        hidden, expected = tiny_models.hidden_and_logits(folder)
        logits = hidden.astype(np.float64) @ head.matrix.astype(np.float64).T
        if head.bias is not None:
            logits += head.bias.astype(np.float64)
        if head.scale is not None:
            logits *= head.scale
        if head.soft_cap is not None:
            logits = head.soft_cap * np.tanh(logits / head.soft_cap)
        assert expected.std() > 0.1
        # transformers sums in float32.
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
        return head

    return check


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("family", families())
def test_a_saved_model(check, tiny_models, tmp_path, family, tied, sharded):
    model = tiny_models.build(family, tied=tied, dtype="bfloat16" if sharded else "float32")
    check(tiny_models.save(model, tmp_path, sharded=sharded))


@pytest.mark.parametrize("family", families())
def test_a_server_gives_the_models_own_logits(start_server, server, tiny_models, tmp_path, family):
    folders = {}
    for tied, sharded in itertools.product([False, True], repeat=2):
        model = tiny_models.build(family, tied=tied, dtype="bfloat16" if sharded else "float32")
        name = f"{'tied' if tied else 'untied'}-{'sharded' if sharded else 'whole'}"
        folders[name] = tiny_models.save(model, tmp_path / name, sharded=sharded)
    flags = [part for name, folder in folders.items() for part in ("--preload", f"{name}={folder}")]
    with (
        warpline.Client(start_server(*flags).target) as preloaded,
        warpline.Client(server.target) as empty,
    ):
        for name, folder in folders.items():
            head = empty.put(folder)
            assert any(name in one.names and one == head for one in preloaded.list())
            hidden, expected = tiny_models.hidden_and_logits(folder, rounded=head.dtype.name)
            assert expected.std() > 0.1
            for client, weights in [(preloaded, name), (empty, head.id)]:
                logits = client.gemm(hidden, weights, result_dtype="float32")
                np.testing.assert_allclose(
                    logits, expected, rtol=0, atol=1e-5 * abs(expected).max()
                )
            empty.delete(head)


@pytest.mark.parametrize("family", families())
def test_keys_left_out_take_the_familys_defaults(check, tiny_models, tmp_path, family):
    keys = ["tie_word_embeddings", *tiny_models.HEAD_SETTINGS]
    check(tiny_models.save(tiny_models.build(family), tmp_path, leave_out=keys))


@pytest.mark.parametrize("family", families())
def test_the_table_has_the_default_shape_and_tying(transformers, family):
    config = transformers.AutoConfig.for_model(family)
    text = config.get_text_config()
    assert families()[family]["shape"] == [text.vocab_size, text.hidden_size]
    assert families()[family]["tied"] == config.tie_word_embeddings


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", [name for name in families() if name != "gemma3"])
def test_tensors_without_the_base_models_prefix(check, tiny_models, tmp_path, family):
    model = tiny_models.build(family, tied=True)
    prefix = f"{model.base_model_prefix}."
    tiny_models.save(model, tmp_path)
    check(rewrite(tmp_path, lambda old: {name.removeprefix(prefix): old[name] for name in old}))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["gemma3", "gpt_neox"])
def test_tensors_named_as_they_are_in_memory(check, tiny_models, tmp_path, family, tied):
    tiny_models.build(family, tied=tied).save_pretrained(tmp_path, save_original_format=False)
    check(tmp_path)


@pytest.mark.parametrize("embedding_too", [False, True])
def test_a_tied_model_that_stores_its_head(check, tiny_models, tmp_path, embedding_too):
    tiny_models.save(tiny_models.build("llama", tied=False), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    if not embedding_too:
        rewrite(tmp_path, lambda old: {name: old[name] for name in old if "embed" not in name})
    check(tmp_path)


def test_a_null_cap_is_no_cap(check, tiny_models, tmp_path):
    model = tiny_models.build("gemma2")
    model.config.final_logit_softcapping = None
    assert check(tiny_models.save(model, tmp_path)).soft_cap is None


def test_a_reward_model_is_refused(bin_dir, transformers, tiny_models, tmp_path):
    config = tiny_models.build("qwen2", tied=True).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    assert "'Qwen2ForSequenceClassification'" in Readers(bin_dir).error(tmp_path)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("openai-community/gpt2", (50257, 768)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (49152, 576)),
    ],
)
def test_a_published_model_in_the_hubs_cache(check, name, shape):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    assert check(folder).matrix.shape == shape
