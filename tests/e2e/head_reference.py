"""Heads and log-probabilities in float64, and tiny checkpoints, for the clients' tests."""

import json

import numpy as np
from safetensors.numpy import save_file

ARCHITECTURES = {
    "cohere": "CohereForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "llama": "LlamaForCausalLM",
    "phi": "PhiForCausalLM",
}


def normal(*shape, seed=0, dtype=np.float16):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def logits_of(hidden, matrix, bias=0, scale=1, soft_cap=None):
    logits = scale * (hidden.astype(np.float64) @ matrix.astype(np.float64).T + bias)
    return logits if soft_cap is None else soft_cap * np.tanh(logits / soft_cap)


def log_softmax(logits, temperature=1, top_k=None):
    x = logits.astype(np.float64) / temperature
    if top_k:
        x = np.where(x >= np.sort(x)[:, -top_k, None], x, -np.inf)
    return x - np.logaddexp.reduce(x, axis=1, keepdims=True)


def entropy_of(logprobs):
    return -(np.exp(logprobs) * np.where(logprobs > -np.inf, logprobs, 0)).sum(axis=1)


def pick(values, ids):
    """Each row's values at its own id, or ids."""
    ids = np.asarray(ids)
    return np.take_along_axis(values, ids.reshape(len(values), -1), 1).reshape(ids.shape)


def best(values, n):
    return np.argsort(-values, axis=1, kind="stable")[:, :n]


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=3e-5)


def write_model(folder, family, matrix, bias=None, **settings):
    """A checkpoint with a shard for each tensor."""
    folder.mkdir()
    config = {"model_type": family, "architectures": [ARCHITECTURES[family]], **settings}
    config["vocab_size"], config["hidden_size"] = matrix.shape
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {"lm_head.weight": matrix} | ({} if bias is None else {"lm_head.bias": bias})
    shards = {name: f"{name}.safetensors" for name in tensors}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder
