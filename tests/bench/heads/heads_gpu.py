"""Times heads, scoring and top-n on a GPU, beside PyTorch, and prints Markdown tables.

The head is 128,256 x 4,096 in bf16, twenty times the L2 cache, so every launch reads it cold.
"""

import sys
from collections.abc import Callable, Iterable
from ctypes import Structure, byref
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "sampling"))
import sampler_lib
from sampler_lib import BF16, F32, NO_HEAD, PROCESSED, SCORE, TOP
from sampler_timing import Launch, Timer, Warpline, stream

VOCABULARY, WIDTH = 128256, 4096
BATCHES = (1, 8, 32, 64, 128, 256)
SCORED_ROWS = 8192
LAUNCH_ROWS = 256  # The server's most: what a lane's scratch holds, down to a multiple of 128.
SCALE, CAP = 0.9, 30.0

Times = dict[str, float]


def then(*steps: Launch) -> Launch:
    return lambda i: [step(i) for step in steps]


class Head:
    """Gaussian weights and hidden states, whose logits have a deviation of 4."""

    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.weights = (torch.randn(VOCABULARY, WIDTH, device="cuda") / 16).bfloat16()
        self.hidden = torch.randn(SCORED_ROWS, WIDTH, device="cuda").bfloat16()
        self.bias = torch.randn(VOCABULARY, device="cuda")
        self.sums = torch.empty(SCORED_ROWS, VOCABULARY, device="cuda")
        self.transform = sampler_lib.HeadTransform(self.bias.data_ptr(), SCALE, CAP)

    def gemm(self, rows: int) -> Launch:
        """Launch i multiplies the i-th range of so many hidden rows, into the start of `sums`."""

        def args(i: int) -> Structure:
            pointers = (x.data_ptr() for x in (self.hidden[i * rows :], self.weights, self.sums))
            shape = rows, VOCABULARY, WIDTH, VOCABULARY, max(rows, LAUNCH_ROWS)
            return sampler_lib.GemmArgs(BF16, F32, *pointers, *shape)

        torch.cuda.synchronize()
        self.timer.library.PlanGemm(self.timer.gpu, byref(args(0)))
        return lambda i: self.timer.library.RunGemm(self.timer.gpu, byref(args(i)), stream())

    def reader(
        self, rows: int, launches: int, options: dict[str, float], head: Structure = NO_HEAD
    ) -> Warpline:
        return Warpline(self.timer, [self.sums[:rows]] * launches, True, options, head)

    def torch_mm(self, rows: int, i: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        hidden = self.hidden[i * rows : (i + 1) * rows]
        if dtype == torch.bfloat16:
            return torch.mm(hidden, self.weights.T)
        return torch.mm(hidden, self.weights.T, out_dtype=dtype)


def time_head(head: Head, batch: int) -> Times:
    launches, options = 8, {"top_k": 50, "top_p": 0.9}
    gemm = head.gemm(batch)
    plain = head.reader(batch, launches, options)
    capped = head.reader(batch, launches, options, head.transform)
    place = head.sums.data_ptr(), VOCABULARY
    args = sampler_lib.LogitsArgs(head.transform, *place, F32, *place, batch, VOCABULARY)
    sides = {
        "gemm": gemm,
        "logits": then(gemm, lambda _: head.timer.library.WriteLogits(byref(args), stream())),
        "plain": then(gemm, plain),
        "capped": then(gemm, capped),
    }
    times = head.timer.microseconds(sides, launches)
    capped.check(head.torch_mm(batch, 0) + head.bias, slack=1)
    return times


def time_top(head: Head, batch: int, n: int) -> Times:
    launches = 8
    top = head.reader(batch, launches, {"task": TOP, "list_size": n})
    sides: dict[str, Launch] = {
        "torch f32": lambda i: head.torch_mm(batch, i).topk(n),
        "torch bf16": lambda i: head.torch_mm(batch, i, torch.bfloat16).topk(n),
        "warpline": then(head.gemm(batch), top),
    }
    times = head.timer.microseconds(sides, launches)
    scores = top.lists[..., 1].view(torch.float32)
    assert torch.equal(scores, head.sums[:batch].topk(n).values), "the scores are wrong"
    return {"warpline": times["warpline"], "torch": min(times["torch f32"], times["torch bf16"])}


def time_scoring(head: Head) -> Times:
    """Milliseconds for all the rows."""
    token = 1234

    def torch_score(rows: int, i: int) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = head.torch_mm(rows, i).log_softmax(-1)
        return logprobs[:, token].clone(), -(logprobs.exp() * logprobs).sum(-1)

    launches = SCORED_ROWS // LAUNCH_ROWS
    gemm = head.gemm(LAUNCH_ROWS)

    def scorer(transform: Structure = NO_HEAD, **options: float) -> Warpline:
        options = {"task": SCORE, "token": token, **options}
        return head.reader(LAUNCH_ROWS, launches, options, transform)

    raw = scorer()
    sides: dict[str, Launch] = {
        "The GEMM alone": gemm,
        "Score, raw": then(gemm, raw),
        "Score, raw, with bias, scale and cap": then(gemm, scorer(head.transform)),
        "Score, processed, T = 0.7": then(gemm, scorer(mode=PROCESSED, temperature=0.7)),
        "Score, processed, k = 50, p = 0.9": then(
            gemm, scorer(mode=PROCESSED, top_k=50, top_p=0.9)
        ),
        "Score, processed, p = 0.9": then(gemm, scorer(mode=PROCESSED, top_p=0.9)),
        "PyTorch": lambda i: torch_score(LAUNCH_ROWS, i),
    }
    times = {name: t * launches for name, t in head.timer.microseconds(sides, launches).items()}
    ours = raw.results[0, :, 2:4].view(torch.float32).T
    torch.testing.assert_close(ours, torch.stack(torch_score(LAUNCH_ROWS, 0)), atol=1e-3, rtol=0)
    whole: dict[str, Launch] = {
        "`torch.mm` alone, in one cuBLAS call": lambda i: head.torch_mm(SCORED_ROWS, i),
        "PyTorch, in one launch": lambda i: torch_score(SCORED_ROWS, i),
    }
    return {name: t / 1000 for name, t in (times | head.timer.microseconds(whole, 1)).items()}


def print_table(rows: Iterable[Iterable[object]]) -> None:
    header, *body = [[str(cell) for cell in row] for row in rows]
    for cells in header, ["---"] * len(header), *body:
        print("|", " | ".join(cells), "|")
    print(flush=True)


def by_batch(cases: list[Times], lines: dict[str, Callable[[Times], str]]) -> list[list[str]]:
    return [[name, *map(cell, cases)] for name, cell in lines.items()]


def main() -> None:
    torch.manual_seed(0)
    head = Head(Timer())
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    header = ["µs, batch", *map(str, BATCHES)]

    lines: dict[str, Callable[[Times], str]] = {
        "Hidden state to token": lambda t: f"{t['plain']:.0f}",
        "Bias, scale and cap add": lambda t: f"{t['capped'] / t['plain'] - 1:.1%}",
        "GEMM to f32": lambda t: f"{t['gemm']:.0f}",
        "Writing its logits out adds": lambda t: f"{t['logits'] / t['gemm'] - 1:.1%}",
    }
    print_table([header, *by_batch([time_head(head, batch) for batch in BATCHES], lines)])

    table = [header]
    for n in 10, 1000:
        lines = {
            f"Warpline, n = {n}": lambda t: f"{t['warpline']:.0f}",
            f"PyTorch, n = {n}": lambda t: f"{t['torch']:.0f}",
            "Speed-up": lambda t: f"{t['torch'] / t['warpline']:.2f}×",
        }
        table += by_batch([time_top(head, batch, n) for batch in BATCHES], lines)
    print_table(table)

    times = time_scoring(head)
    alone = times["The GEMM alone"]
    table = [[name, f"{time:.1f}", f"{time / alone:.2f}×"] for name, time in times.items()]
    print_table([[f"{SCORED_ROWS:,} rows", "ms", "Over the GEMM"], *table])


if __name__ == "__main__":
    main()
