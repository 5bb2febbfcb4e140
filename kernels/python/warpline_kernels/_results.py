"""What the calls return. Every tensor is on the input's device, and has its leading dimensions."""

import enum
from typing import NamedTuple

from torch import Tensor


class Status(enum.IntEnum):
    """The values in a result's `status`. A row with any but OK is a bad row."""

    OK = 0
    NAN = 1
    INFINITE = 2
    NEGATIVE = 3
    NO_MASS = 4
    BAD_OPTION = 5


_REASONS = {
    Status.NAN: "has a NaN",
    Status.INFINITE: "has an infinite value",
    Status.NEGATIVE: "has a negative probability (pass logits as logits=)",
    Status.NO_MASS: "has no mass",
    Status.BAD_OPTION: "has an option out of range; give the options as CPU tensors to learn which",
}


def _bad_rows(result: "SampleResult | ScoreResult | TopResult") -> dict[int, str]:
    """Why each bad row is bad, by its number in the flattened input. This waits for the GPU."""
    statuses = result.status.reshape(-1).tolist()
    return {row: _REASONS[status] for row, status in enumerate(statuses) if status}


class KeptSets(NamedTuple):
    """For each row, the tokens that could have been drawn after every option.

    Attributes:
        counts: How many there are, however few are listed. 0 for a bad row.
        tokens: [..., kept]: the likeliest of them, best first, and then -1.
        logprobs: [..., kept]: their processed log-probabilities, and then -inf.
    """

    counts: Tensor
    tokens: Tensor
    logprobs: Tensor


class SampleResult(NamedTuple):
    """What `sample` drew.

    Attributes:
        tokens: int64, and -1 for a bad row.
        status: int32: a `Status` for each row.
        seed: With the same `step` (0 if none was given), replays the call. None with `row_seeds`.
        logprobs: Each token's, if `logprobs` or `logprobs_mode` was given. NaN for a bad row.
        entropy: Each row's, in nats, whenever there are `logprobs`.
        top_tokens: [..., logprobs]: the likeliest tokens, best first, and then -1.
        top_logprobs: [..., logprobs]: their log-probabilities, and then -inf.
        kept: If `kept` was given.
    """

    tokens: Tensor
    status: Tensor
    seed: int | Tensor | None
    logprobs: Tensor | None
    entropy: Tensor | None
    top_tokens: Tensor | None
    top_logprobs: Tensor | None
    kept: KeptSets | None

    @property
    def bad_rows(self) -> dict[int, str]:
        return _bad_rows(self)


class ScoreResult(NamedTuple):
    """What `score` found. The attributes are as in SampleResult. Padding scores 0."""

    logprobs: Tensor
    entropy: Tensor
    status: Tensor
    top_tokens: Tensor | None
    top_logprobs: Tensor | None
    kept: KeptSets | None

    @property
    def bad_rows(self) -> dict[int, str]:
        return _bad_rows(self)


class TopResult(NamedTuple):
    """What `top` found.

    Attributes:
        ids: [..., n]: rows of the weights, best first. A short list ends in -1s.
        scores: [..., n]: their logits, and -inf where the id is -1.
        status: As in SampleResult.
    """

    ids: Tensor
    scores: Tensor
    status: Tensor

    @property
    def bad_rows(self) -> dict[int, str]:
        return _bad_rows(self)
