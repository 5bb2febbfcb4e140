"""One step of `generate`: transformers' logits processors, as the options of one `sample` call."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from warpline_kernels._api import sample
from warpline_kernels._head import Head
from warpline_kernels._results import SampleResult

# In the only order that gives Warpline's distribution. Each has the name of its option.
_IN_ORDER = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}
# Those that ban tokens: the attribute with the ids, and whether they are banned at a length.
_BANS: dict[str, tuple[str, Callable[[Any, int], bool]]] = {
    "MinLengthLogitsProcessor": ("eos_token_id", lambda ban, length: length < ban.min_length),
    "MinNewTokensLengthLogitsProcessor": (
        "eos_token_id",
        lambda ban, length: length - ban.prompt_length_to_skip < ban.min_new_tokens,
    ),
    "SuppressTokensLogitsProcessor": ("suppress_tokens", lambda ban, length: True),
    "SuppressTokensAtBeginLogitsProcessor": (
        "begin_suppress_tokens",
        lambda ban, length: length == ban.begin_index,
    ),
}
# The settings behind those that have no counterpart.
_SETTINGS = {
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "PrefixConstrainedLogitsProcessor": "prefix_allowed_tokens_fn",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "SynthIDTextWatermarkLogitsProcessor": "watermarking_config",
    "TopHLogitsWarper": "top_h",
    "TypicalLogitsWarper": "typical_p",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "WatermarkLogitsProcessor": "watermarking_config",
}


def refuse(setting: str, reason: str) -> NoReturn:
    raise ValueError(f"warpline_kernels.generate cannot honour {setting}: {reason}")


class Step:
    """Draws the next token of each sequence from its last hidden state."""

    def __init__(
        self, head: Head, processors: Any, do_sample: bool, seed: int, prompt_length: int
    ) -> None:
        self._head = head
        self._prompt_length = prompt_length
        self._options: dict[str, Any] = {}
        self._unpenalised: Any = None  # How many tokens at the start of each sequence.
        self._bans: list[tuple[Any, Tensor, Callable[[Any, int], bool]]] = []
        self._masks: dict[tuple[bool, ...], Tensor] = {}
        for processor in processors:
            self._read(processor)
        if self._options.get("min_p") and "top_p" in self._options and do_sample:
            refuse("min_p together with top_p", "Warpline applies them in the other order")
        self._options["seed"] = seed
        if not do_sample:
            self._options["temperature"] = 0.0

    def _read(self, processor: Any) -> None:
        kind = type(processor).__name__
        if kind == "LogitNormalization":  # It changes no token.
            return
        if kind not in _IN_ORDER and kind not in _BANS:
            refuse(_SETTINGS.get(kind, f"logits_processor {kind}"), "no kernel applies it")
        order = [option for option, _ in _IN_ORDER.values()]
        # A ban must come before the filters, and anything else before what follows it in order.
        place = order.index("top_k" if kind in _BANS else _IN_ORDER[kind][0])
        if (
            any(later in self._options for later in order[place:])
            or getattr(processor, "min_tokens_to_keep", 1) != 1
            or getattr(processor, "filter_value", -math.inf) != -math.inf
        ):
            refuse(f"logits_processor {kind}", "give it as a setting of the generation config")
        if kind in _BANS:
            attribute, applies = _BANS[kind]
            self._bans.append((processor, getattr(processor, attribute), applies))
            return
        option, attribute = _IN_ORDER[kind]
        self._options[option] = getattr(processor, attribute)
        if option == "repetition_penalty":
            self._unpenalised = getattr(processor, "prompt_ignore_length", None)

    def _allowed(self, length: int) -> Tensor | None:
        active = tuple(applies(processor, length) for processor, _, applies in self._bans)
        if any(active) and active not in self._masks:
            weight = self._head.weight
            tokens = torch.arange(len(weight), device=weight.device)
            banned = [ban[1].reshape(-1) for ban, on in zip(self._bans, active, strict=True) if on]
            self._masks[active] = ~torch.isin(tokens, torch.cat(banned).to(weight.device))
        return self._masks.get(active)

    def _penalised(self, input_ids: Tensor) -> Tensor | None:
        if "repetition_penalty" not in self._options:
            return None
        if self._unpenalised is not None:
            skipped = torch.as_tensor(self._unpenalised, device=input_ids.device).reshape(-1, 1)
            positions = torch.arange(input_ids.shape[1], device=input_ids.device)
            input_ids = input_ids.masked_fill(positions < skipped, -1)
        return input_ids.to(self._head.weight.device)

    def __call__(self, hidden: Tensor, input_ids: Tensor) -> SampleResult:
        length = input_ids.shape[1]
        return sample(
            hidden=hidden.to(self._head.weight.device),
            head=self._head,
            step=length - self._prompt_length,
            allowed_tokens=self._allowed(length),
            prompt_tokens=self._penalised(input_ids),
            **self._options,
        )
