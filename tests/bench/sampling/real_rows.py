"""Writes a language model's next-token logits, or probabilities, on English prose as f32 .npy."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--probs", action="store_true", help="apply the softmax")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, help="default: a chapter of Python's manual")
    flags = parser.parse_args()

    text = flags.text.read_text() if flags.text else topics["execmodel"]
    ids = AutoTokenizer.from_pretrained(flags.model)(
        " ".join(text.split()), truncation=True, max_length=CONTEXT + flags.rows
    )["input_ids"]
    if len(ids) < CONTEXT + flags.rows:
        parser.error(f"the text has {len(ids)} tokens; {CONTEXT + flags.rows} are needed")
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(flags.model)
        rows = model(torch.tensor([ids])).logits[0, CONTEXT:].float()
    np.save(flags.out, (rows.softmax(-1) if flags.probs else rows).numpy())


if __name__ == "__main__":
    main()
