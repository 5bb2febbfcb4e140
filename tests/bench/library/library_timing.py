"""Times a Python call in three ways. Each result is the median of several rounds, in µs a call."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

# It takes the number of the call, by which it picks one of several copies of its input.
Call = Callable[[int], Any]

_ROUNDS = 5
_COLD_BYTES = 160 << 20  # Three times an H200's L2 cache.


def cold_copies(tensor: Any) -> list[Any]:
    """Enough copies that, read in turn, none is still in the cache."""
    return [tensor, *(tensor.clone() for _ in range(_COLD_BYTES // tensor.nbytes))]


def _timed(run: Callable[[], Any], calls: int, *, wait: bool = True) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def _loop(call: Call, calls: int) -> Callable[[], None]:
    def run() -> None:
        for i in range(calls):
            call(i)

    return run


def _in_turns(runs: Sequence[Callable[[], Any]], calls: int, *, wait: bool = True) -> list[float]:
    """The contenders take turns, so that a change of the GPU's clock treats them alike."""
    rounds = [[_timed(run, calls, wait=wait) for run in runs] for _ in range(_ROUNDS + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def eager(contenders: Sequence[Call], calls: int) -> list[float]:
    """Calls in a loop and then one wait, so the slower of host and GPU sets the time."""
    return _in_turns([_loop(call, calls) for call in contenders], calls)


def host(contenders: Sequence[Call]) -> list[float]:
    """Without the wait. The calls are too few to fill the GPU's queue."""
    return _in_turns([_loop(call, 50) for call in contenders], 50, wait=False)


def graphed(contenders: Sequence[Call], calls: int) -> list[float]:
    """Replays of a CUDA graph that holds all the calls."""
    graphs = [torch.cuda.CUDAGraph() for _ in contenders]
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for graph, call in zip(graphs, contenders, strict=True):
            call(0)
            graph.capture_begin()
            _loop(call, calls)()
            graph.capture_end()
    return _in_turns([graph.replay for graph in graphs], calls)


def print_row(*cells: Any) -> None:
    texts = [f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")
