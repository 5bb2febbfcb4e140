"""Tiny random models of each family that Warpline reads, and transformers' own logits for them.

Needs torch and transformers, so import it only in tests that run in .venv-models.
"""

import copy
import json

import torch
import transformers

VOCABULARY, WIDTH = 300, 32

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GPT_SIZES = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
_GPT_SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}

# Values that change the logits, and are not any family's default.
HEAD_SETTINGS = {"final_logit_softcapping": 2.5, "logit_scale": 0.3, "logits_scaling": 7.0}

# Every family is given all of HEAD_SETTINGS, so transformers alone decides which of them count.
_TEXT = _SIZES | HEAD_SETTINGS
_SETTINGS = {
    "codegen": _GPT_SIZES | {"n_head": 4, "rotary_dim": 8},
    "deepseek_v3": _TEXT
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8},
    "gemma3": {"text_config": _TEXT, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "gpt2": _GPT_SIZES | HEAD_SETTINGS,
    "gpt_bigcode": _GPT_SIZES | HEAD_SETTINGS,
    "gpt_oss": _TEXT | _EXPERTS | {"num_local_experts": 4},
    "gptj": _GPT_SIZES | HEAD_SETTINGS | {"rotary_dim": 8},
    "olmoe": _TEXT | _EXPERTS | {"num_experts": 4},
    "qwen2_moe": _TEXT | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": _TEXT | _EXPERTS | {"num_experts": 4},
}


def build(family, *, tied=None, dtype="float32"):
    """A seeded model whose head's bias, scale and cap, where it has them, all move its logits.

    `family` is a model_type. With `tied` None, it is tied if the family is by default.
    """
    settings = _SETTINGS.get(family, _TEXT)
    if tied is not None:
        settings = settings | {"tie_word_embeddings": tied}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # A new model has a bias of zeros, and logits too small for a cap to bend.
    for parameter in model.get_output_embeddings().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def save(model, folder, *, sharded=False, leave_out=()):
    """Saves as save_pretrained does, then removes the keys in `leave_out` from config.json."""
    model.save_pretrained(folder, **({"max_shard_size": "20KB"} if sharded else {}))
    assert (folder / "model.safetensors.index.json").exists() == sharded
    config = json.loads((folder / "config.json").read_text())
    for section in (config, config.get("text_config", {})):
        for key in leave_out:
            section.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def hidden_and_logits(folder, tokens=(5, 17, 250, 3, 99, 42), rounded=None):
    """Loads a folder with transformers and runs it in float32.

    Returns the last hidden states and the logits as NumPy arrays, with a row for each token.
    `rounded` names a type that the head's two operands are first rounded to, as a server's are.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()
    if rounded:
        head, dtype = model.get_output_embeddings(), getattr(torch, rounded)
        # A new parameter, which leaves a tied embedding as it is.
        head.weight = torch.nn.Parameter(head.weight.to(dtype).float())
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype).float())
    ids = torch.tensor([tokens])
    with torch.no_grad():
        return model.base_model(ids).last_hidden_state[0].numpy(), model(ids).logits[0].numpy()
