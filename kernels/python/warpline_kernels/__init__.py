"""Warpline's kernels, run inside this process on PyTorch tensors. See docs/library.md."""

from warpline_kernels._api import gemm, sample, score, top
from warpline_kernels._generate import generate
from warpline_kernels._head import Head
from warpline_kernels._native import wait_for_plans
from warpline_kernels._results import KeptSets, SampleResult, ScoreResult, Status, TopResult

__all__ = [
    "Head",
    "KeptSets",
    "SampleResult",
    "ScoreResult",
    "Status",
    "TopResult",
    "gemm",
    "generate",
    "sample",
    "score",
    "top",
    "wait_for_plans",
]
