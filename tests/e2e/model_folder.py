"""A Hugging Face folder with nothing in it but a head, for tests that have no PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file

ONES = np.ones((100, 8), np.float16)


def write_model(folder, matrix=ONES, bias=None, **settings):
    """A Llama, or with a bias a Phi. `settings` go into its config.json."""
    family = "Llama" if bias is None else "Phi"
    config = {"model_type": family.lower(), "architectures": [family + "ForCausalLM"]}
    config["vocab_size"], config["hidden_size"] = matrix.shape
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    tensors = {"lm_head.weight": matrix} | ({} if bias is None else {"lm_head.bias": bias})
    save_file(tensors, folder / "model.safetensors")
