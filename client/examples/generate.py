"""Generates text with a Hugging Face causal model whose head and sampling run on Warpline.

The head is read from the model's folder, with its bias, scale and soft cap. The model's body runs
here. For each token one hidden state goes out and one id comes back, so the logits never travel.
Needs torch, transformers and warpline.

    python generate.py "The meaning of life is" --model openai-community/gpt2 --top-k 50
"""

import argparse
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import warpline


class UnsupportedModelError(Exception):
    """The server would not give the model's own logits."""


def upload_linear_head(client: warpline.Client, model: Any, ids: Any) -> warpline.Weights:
    """For a family that Warpline does not know, whose logits must then be one linear layer's."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        raise UnsupportedModelError("its head is not a linear layer")
    # A soft cap barely moves small logits, so pass large ones through whatever follows the head.
    large = torch.linspace(-1000, 1000, head.out_features, dtype=head.weight.dtype)
    with head.register_forward_hook(lambda _, __, output: large.expand_as(output).clone()):
        if not torch.equal(model(ids).logits[0, -1].float(), large.float()):
            raise UnsupportedModelError("it scales, caps or cuts the logits after its head")
    return client.put(head.weight, bias=head.bias)


def upload_head(client: warpline.Client, model: Any, prompt: list[int]) -> warpline.Weights:
    """Puts the head of a model from `from_pretrained`, and checks its logits for `prompt`."""
    model.requires_grad_(False)
    ids = torch.tensor([prompt])
    folder = Path(str(transformers.utils.cached_file(model.name_or_path, "config.json"))).parent
    try:
        weights = client.put(folder)
    except warpline.InvalidArgumentError as refusal:
        try:
            weights = upload_linear_head(client, model, ids)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{error}, and its folder is refused: {refusal}") from None

    hidden = model.base_model(ids).last_hidden_state[0, -1]
    own = model(ids).logits[0, -1]
    errors = (client.gemm(hidden, weights, result_dtype="float32") - own).abs()
    # Rounding two operands and perhaps the sum moves each product by under 2 epsilon of itself.
    # A bias, a scale and a cap may round the logit a few times more.
    epsilon = max(torch.finfo(t).eps for t in (getattr(torch, weights.dtype.name), model.dtype))
    sizes = (weights.scale or 1) * (model.get_output_embeddings().weight.abs() @ hidden.abs())
    if not (errors <= 2 * epsilon * (sizes + own.abs())).all():
        raise UnsupportedModelError(f"the first step's logits are off by up to {errors.max():.3g}")
    return weights


def generate(
    client: warpline.Client, model: Any, prompt: list[int], count: int, **options: Any
) -> Iterator[int]:
    """Yields up to `count` tokens. `options` are those of `Client.sample`."""
    weights = upload_head(client, model, prompt)
    end = model.generation_config.eos_token_id
    output: list[int] = []
    cache: dict[str, Any] = {}
    for step in range(count):
        unseen = output[-1:] if cache else prompt + output
        body = model.base_model(torch.tensor([unseen]), use_cache=True, **cache)
        # The cache's name varies with the model and the version of transformers.
        cache = {name: v for name, v in body.items() if isinstance(v, transformers.Cache)}
        result = client.sample(
            hidden=body.last_hidden_state[0, -1],
            weights=weights,
            step=step,
            prompt_tokens=prompt,
            output_tokens=output,
            **options,
        )
        token = int(result.tokens[0])
        if token in (end if isinstance(end, list) else [end]):
            return
        output.append(token)
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--target", default="127.0.0.1:50051", help="the Warpline server")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to generate")
    parser.add_argument("--temperature", type=float, help="0 is greedy")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--min-p", type=float)
    parser.add_argument("--repetition-penalty", type=float)
    parser.add_argument("--seed", type=int, default=secrets.randbits(64))
    options = vars(parser.parse_args())
    text, name, target, count = map(options.pop, ("prompt", "model", "target", "tokens"))

    try:
        with warpline.Client(target) as client:
            client.info()  # Fails now, not after the model has loaded.
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
            prompt = tokenizer(text).input_ids
            room = getattr(model.config, "max_position_embeddings", sys.maxsize) - count
            if not 0 < len(prompt) <= room:
                sys.exit(
                    f"the prompt has {len(prompt)} tokens; with --tokens {count}, 1 to {room} fit"
                )

            print(f"seed {options['seed']}", file=sys.stderr)
            printer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
            printer.put(torch.tensor(prompt))
            for token in generate(client, model, prompt, count, **options):
                printer.put(torch.tensor([token]))
            printer.end()
    except UnsupportedModelError as error:
        sys.exit(f"cannot use {name}: {error}")
    except warpline.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
