"""Client for Warpline: token sampling and half-precision GEMM on a GPU server.

with warpline.Client("localhost:50051") as client:
    tokens = client.sample(probs, top_k=50).tokens
    c = client.gemm(a, client.put(b))
"""

from warpline._client import AsyncClient, Client
from warpline._errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from warpline._results import KeptSets, SampleResult, ScoreResult, TopResult
from warpline._tls import Tls
from warpline._weights import Weights

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "KeptSets",
    "NotFoundError",
    "ResourceExhaustedError",
    "SampleResult",
    "ScoreResult",
    "Tls",
    "TopResult",
    "UnavailableError",
    "Weights",
]
