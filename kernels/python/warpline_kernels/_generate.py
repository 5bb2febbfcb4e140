"""A decode loop for transformers, with the head and the sampling done by Warpline."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpline_kernels._head import HALVES, Head
from warpline_kernels._step import Step, refuse

# For fewer tokens, making a screen may take longer than it saves.
_TOKENS_FOR_SCREEN = 32
_UNAVAILABLE = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    seed: int | None = None,
    stream_to: Any = None,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=warpline_kernels.generate)`.

    A setting that this cannot honour raises a ValueError that names it.

    Args:
        seed: Without one, PyTorch's generator picks it. The n-th new token is drawn with step n.
        stream_to: A streamer. transformers does not pass its own `streamer` argument on to us.
    """
    config = generation_config
    _check_mode(config)
    is_long = config.max_length - input_ids.shape[1] >= _TOKENS_FOR_SCREEN
    head = head_of(model, screen=None if is_long else False)
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if config.do_sample else 0
    step = Step(head, logits_processor, config.do_sample, seed, input_ids.shape[1])
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
    if stream_to is not None:
        stream_to.put(input_ids.cpu())

    with torch.no_grad(), _hidden_states_of(model.get_output_embeddings()) as hidden:
        outputs = model._prefill(input_ids, config, model_kwargs)
        while True:
            model_kwargs = model._update_model_kwargs_for_generation(outputs, model_kwargs)
            drawn = step(hidden.pop(), input_ids)
            tokens = drawn.tokens.to(input_ids.device)
            if pads:
                tokens = torch.where(finished, config._pad_token_tensor.to(tokens.device), tokens)
            if int(tokens.min()) < 0 and (bad_rows := drawn.bad_rows):
                raise RuntimeError(f"the model's logits are bad in these rows: {bad_rows}")
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            if stream_to is not None:
                stream_to.put(tokens.cpu())
            finished |= stopping_criteria(input_ids, None)
            if finished.all():
                break
            inputs = model.prepare_inputs_for_generation(
                input_ids,
                next_sequence_length=1 if model_kwargs["use_cache"] else None,
                **model_kwargs,
            )
            outputs = model(**inputs, return_dict=True)

    if stream_to is not None:
        stream_to.end()
    return _as_output(input_ids, model_kwargs) if config.return_dict_in_generate else input_ids


def head_of(model: Any, screen: bool | None = None) -> Head:
    """The model's head, if the table of families says what that is. The weights are not copied."""
    table = json.loads(Path(__file__).with_name("_model_families.json").read_text())
    model_type = model.config.model_type
    family = table["usual"] | table["families"].get(model_type, {})
    if family.get("architecture") not in [kind.__name__ for kind in type(model).__mro__]:
        refuse(
            f"{type(model).__name__} (model_type {model_type})",
            "its head has not been checked; build a Head and call sample in a loop of your own",
        )
    layer = model.get_output_embeddings()
    if type(layer) is not torch.nn.Linear or type(layer.weight) is not torch.nn.Parameter:
        refuse(f"a head of type {type(layer).__name__}", "it must be a plain, unsharded Linear")
    if layer.weight.dtype not in HALVES:
        refuse(f"dtype {layer.weight.dtype}", "load the model with dtype bfloat16 or float16")
    settings = getattr(model.config, family["section"]) if family["section"] else model.config

    def setting(field: str) -> Any:
        return None if family[field] is None else getattr(settings, *family[field])

    scale = setting("multiply_by") if family["divide_by"] is None else 1 / setting("divide_by")
    steps = {"bias": layer.bias, "scale": scale, "soft_cap": setting("soft_cap")}
    return Head(layer.weight, **steps, screen=screen, copy=False)


def _check_mode(config: Any) -> None:
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        causes = ("num_beams", "penalty_alpha", "dola_layers", "prompt_lookup_num_tokens")
        named = [name for name in causes if getattr(config, name, None) not in (None, 1)]
        refuse(", ".join(named) or mode, "only greedy search and sampling are served")
    for name in _UNAVAILABLE if config.return_dict_in_generate else ():
        if getattr(config, name):
            refuse(name, "only the tokens and the cache are returned")


@contextlib.contextmanager
def _hidden_states_of(layer: torch.nn.Module) -> Iterator[list[Tensor]]:
    """Puts the last position's input to `layer` in the list, and gives `layer` no rows."""
    latest: list[Tensor] = []
    thread = threading.get_ident()

    def intercept(_layer: torch.nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        if threading.get_ident() != thread:
            return None
        latest[:] = [args[0][:, -1]]
        return args[0][:, :0]

    with layer.register_forward_pre_hook(intercept):
        yield latest


def _as_output(sequences: Tensor, model_kwargs: dict[str, Any]) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput

    # The cache's name depends on the version of transformers.
    fields = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}
    name = "cache" if "cache" in fields else "past_key_values"
    cache = model_kwargs.get("cache", model_kwargs.get("past_key_values"))
    return GenerateDecoderOnlyOutput(sequences=sequences, **{name: cache})
