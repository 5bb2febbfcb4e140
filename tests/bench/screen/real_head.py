"""Writes a language model's head, and its hidden states on prose and code, as bf16 safetensors."""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as openai-community/gpt2")
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=2048, help=f"a multiple of {2 * CONTEXT}")
    flags = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    prose = " ".join(" ".join(topics.values()).split())
    ids = [
        tokenizer(text, truncation=True, max_length=flags.rows // 2)["input_ids"]
        for text in (prose, inspect.getsource(argparse))
    ]
    with torch.no_grad():
        hidden = model.base_model(torch.tensor(ids).view(-1, CONTEXT)).last_hidden_state
    # Neighbouring positions have similar candidates, which would flatter a batch.
    order = torch.randperm(flags.rows, generator=torch.Generator().manual_seed(0))
    tensors = {"head": model.lm_head.weight.detach(), "hidden": hidden.flatten(0, 1)[order]}
    save_file({name: values.bfloat16() for name, values in tensors.items()}, flags.out)


if __name__ == "__main__":
    main()
