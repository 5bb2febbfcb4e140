"""Times hidden state to token on a GPU: with the screen, without it, and with its peers.

Needs PyTorch and flashinfer-python. Prints a Markdown table for each head.
Set WARPLINE_BIN to the folder of the built programs.
"""

import argparse
import ctypes
import os
import statistics
from collections.abc import Callable
from ctypes import byref, c_float, c_int64, c_void_p
from pathlib import Path

import torch
from flashinfer import cake_sampling, sampling
from fused_peer import fused_sampler
from safetensors.torch import load_file

SHAPES = ("128256x4096", "151936x1024", "262144x1152")
HEADINGS = (
    *("Rows", "k", "Bits", "Candidates a row", "Fell back", "Reading once", "Best peer", "Peer"),
    "Fused peer",
    *("Dense", "Screened", "Peer / in service", "Dense / screened", "Dense / screened, edited"),
    *("Tie / dense", "Wrong guess / dense", "Tied wrong guesses / dense"),
)
TOP_P = 0.9
EDITS = 1000
TIES = (500, 2000, 4000, 8000, 30000)
MOST_ROWS = 1024
MOST_SCREENED_ROWS = 64
# Launches take turns on copies of the head that add up to this, so that none finds it in L2.
COLD_BYTES = 1 << 30

# Queues launch i of a series on the current stream.
Launch = Callable[[int], object]

library = ctypes.CDLL(
    str(Path(os.getenv("WARPLINE_BIN", "build/bin"), "libwarpline_screen_bench.so"))
)
library.NewGpu.restype = c_void_p
library.BytesOfScreen.restype = c_int64


class Call(ctypes.Structure):
    _fields_ = [
        *(
            (name, c_void_p)
            for name in ("weights", "screen", "hidden", "sums", "results", "reports")
        ),
        *((name, c_int64) for name in ("tokens", "width", "rows", "stride")),
    ]


def stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream)


def microseconds(sides: dict[str, Launch], launches: int) -> dict[str, float]:
    """Each side's median time a launch, over replays of CUDA graphs that take turns."""
    graphs = {name: torch.cuda.CUDAGraph() for name in sides}
    for name, launch in sides.items():
        launch(0)
        graphs[name].capture_begin()
        for i in range(launches):
            launch(i)
        graphs[name].capture_end()
    events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in sides}
    for _ in range(6):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            events[name].append([start, end])
    torch.cuda.synchronize()
    return {
        name: statistics.median(a.elapsed_time(b) for a, b in pairs[1:]) * 1000 / launches
        for name, pairs in events.items()
    }


class Bench:
    """One head. Each launch of a series has its own copy of it, and its own hidden rows."""

    def __init__(self, gpu: c_void_p, weights: torch.Tensor, hidden: torch.Tensor) -> None:
        self.gpu = gpu
        self.tokens, self.width = weights.shape
        self.weights = [weights.clone() for _ in range(max(2, COLD_BYTES // weights.nbytes))]
        self.launches = max(8, len(self.weights))
        needed = MOST_SCREENED_ROWS * self.launches + MOST_ROWS
        self.hidden = hidden.repeat(-(-needed // len(hidden)), 1)
        size = library.BytesOfScreen(c_int64(self.tokens), c_int64(self.width))
        self.screens = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in self.weights]
        self.sums = torch.empty(MOST_ROWS, -(-self.tokens // 64) * 64, device="cuda")
        words = library.BytesOfResult() // 4
        self.results = torch.zeros(
            self.launches, MOST_ROWS, words, dtype=torch.int32, device="cuda"
        )
        self.reports = torch.zeros(self.launches, MOST_ROWS, 2, dtype=torch.int32, device="cuda")
        self.mask = torch.randint(1 << 32, (self.tokens // 32 + 1,), device="cuda").int()
        self.edits = torch.zeros(EDITS, 4, dtype=torch.int32, device="cuda")
        self.edits[:, 0] = torch.randperm(self.tokens)[:EDITS].sort().values
        self.edits[:, 3] = 1
        self.rows = self.k = 1
        build = microseconds({"build": self.ours("Build")}, len(self.weights))
        self.build_microseconds = build["build"]

    def hidden_rows(self, i: int) -> torch.Tensor:
        return self.hidden[MOST_SCREENED_ROWS * i :][: self.rows]

    def call(self, i: int) -> Call:
        copy = i % len(self.weights)
        tensors = self.weights[copy], self.screens[copy], self.hidden_rows(i), self.sums
        pointers = [t.data_ptr() for t in (*tensors, self.results[i], self.reports[i])]
        return Call(*pointers, self.tokens, self.width, self.rows, self.sums.stride(0))

    def ours(self, *functions: str) -> Launch:
        def launch(i: int) -> None:
            for function in functions:
                getattr(library, function)(self.gpu, byref(self.call(i)), stream())

        return launch

    def read(self, i: int) -> None:
        weights = self.weights[i % len(self.weights)]
        sink = c_void_p(self.sums.data_ptr())
        library.ReadOnce(c_void_p(weights.data_ptr()), c_int64(weights.nbytes), 8, sink, stream())

    def torch_mm(self, i: int) -> torch.Tensor:
        weights = self.weights[i % len(self.weights)]
        return torch.mm(self.hidden_rows(i), weights.T, out_dtype=torch.float32)

    def peers(self, fused: bool) -> dict[str, Launch]:
        """Ways to get a token from torch.mm's logits, and one without them."""

        def cake(probs: torch.Tensor, i: int) -> object:
            sample = cake_sampling.top_k_top_p_sampling_from_probs
            return sample(probs, self.k, TOP_P, philox_seed=1, philox_offset=4096 * i)

        routes: dict[str, Launch] = {
            "cake": lambda i: cake(sampling.softmax(self.torch_mm(i)), i),
            "torch softmax, cake": lambda i: cake(self.torch_mm(i).softmax(1), i),
            # It has no top-p, so it does a little less than the others.
            "top_k": lambda i: sampling.top_k_sampling_from_probs(
                sampling.softmax(self.torch_mm(i)), self.k, seed=1, offset=4096 * i
            ),
        }
        if self.k == 1:
            routes["argmax"] = lambda i: self.torch_mm(i).argmax(1)
        if fused:
            sample, heads = fused_sampler(self.k, TOP_P), self.weights
            routes["fused"] = lambda i: sample(heads[i % len(heads)], self.hidden_rows(i))
        return routes

    def choose(self, rows: int, k: int, edited: bool = False) -> None:
        self.rows, self.k = rows, k
        torch.cuda.synchronize()
        mask, edits = (c_void_p(t.data_ptr() if edited else 0) for t in (self.mask, self.edits))
        library.SetOptions(self.gpu, k, c_float(TOP_P), mask, edits, EDITS if edited else 0)
        self.ours("PlanGemm")(0)

    def tokens_of(self, launch: Launch) -> torch.Tensor:
        self.results.fill_(-1)
        for i in range(self.launches):
            launch(i)
        return self.results[:, : self.rows, 0].clone()

    def screened_over_dense(self) -> float:
        sides = {"dense": self.ours("Gemm", "Sample"), "screened": self.ours("Screen")}
        times = microseconds(sides, self.launches)
        return times["screened"] / times["dense"]

    def defeated_over_dense(self) -> float:
        ratio = self.screened_over_dense()
        assert self.reports[:, 0, 1].all(), "the first row did not fall back"
        return ratio

    def change_tokens(
        self, tokens: torch.Tensor, rows: torch.Tensor, tell_screen: bool = False
    ) -> None:
        for copy, weights in enumerate(self.weights):
            weights[tokens] = rows
            if tell_screen:
                self.ours("Build")(copy)

    def with_tie(self) -> float:
        """A row of zeros makes every token tie."""
        kept = self.hidden
        self.hidden = kept.clone()
        self.hidden[::MOST_SCREENED_ROWS] = 0
        ratio = self.defeated_over_dense()
        self.hidden = kept
        return ratio

    def with_wrong_guess(self) -> float:
        """The first row's best tokens change sign, but the screen still promises them."""
        tokens = torch.cat(
            [self.torch_mm(i)[0].topk(self.k + 200).indices for i in range(self.launches)]
        )
        kept = self.weights[0][tokens]
        self.change_tokens(tokens, -kept)
        ratio = self.defeated_over_dense()
        self.change_tokens(tokens, kept)
        return ratio

    def with_tied_wrong_guesses(self, ties: int) -> float:
        """So many tokens share the first row's best guess, and then all of them change sign."""
        kept_hidden, self.hidden = self.hidden, self.hidden.clone()
        self.hidden[::MOST_SCREENED_ROWS] = kept_hidden[0]
        tokens = torch.arange(ties, device="cuda") * (self.tokens // ties)
        kept, best = self.weights[0][tokens], 1.25 * self.weights[0][self.torch_mm(0)[0].argmax()]
        self.change_tokens(tokens, best, tell_screen=True)
        self.change_tokens(tokens, -best)
        ratio = self.defeated_over_dense()
        self.change_tokens(tokens, kept, tell_screen=True)
        self.hidden = kept_hidden
        return ratio

    def table_row(self, rows: int, k: int, fused: bool) -> list[str]:
        """Up to 64 rows the screen is timed even where it would not be used."""
        self.choose(rows, k)
        bits = library.BitsInService(self.gpu, byref(self.call(0)))
        peers = self.peers(fused and rows <= MOST_SCREENED_ROWS)
        ours = {"dense": self.ours("Gemm", "Sample")}
        if rows <= MOST_SCREENED_ROWS:
            ours["screened"] = self.ours("Screen")
        times = microseconds({**peers, "read": self.read, **ours}, self.launches)
        peer = min(peers, key=lambda name: times[name])
        cells = {
            "Rows": rows,
            "k": k,
            "Bits": bits or "not used",
            "Reading once": f"{times['read']:.1f}",
            "Best peer": peer,
            "Peer": f"{times[peer]:.1f}",
            "Dense": f"{times['dense']:.1f}",
            "Peer / in service": f"{times[peer] / times['screened' if bits else 'dense']:.2f}",
        }
        if "fused" in peers:
            cells["Fused peer"] = f"{times['fused']:.1f}"
        if "screened" in ours:
            wanted = self.tokens_of(ours["dense"])
            assert (wanted >= 0).all() and self.tokens_of(ours["screened"]).equal(wanted)
            candidates, fell_back = self.reports[:, :rows].float().mean((0, 1)).tolist()
            tied = [self.with_tied_wrong_guesses(ties) for ties in TIES if 4 * ties < self.tokens]
            cells |= {
                "Candidates a row": f"{candidates:.0f}",
                "Fell back": f"{fell_back:.0%}",
                "Screened": f"{times['screened']:.1f}",
                "Dense / screened": f"{times['dense'] / times['screened']:.2f}",
                "Tie / dense": f"{self.with_tie():.2f}",
                "Wrong guess / dense": f"{self.with_wrong_guess():.2f}",
                "Tied wrong guesses / dense": " ".join(f"{ratio:.2f}" for ratio in tied),
            }
            self.choose(rows, k, edited=True)
            cells["Dense / screened, edited"] = f"{1 / self.screened_over_dense():.2f}"
        return [str(cells.get(heading, "")) for heading in HEADINGS]


def report(name: str, bench: Bench, flags: argparse.Namespace) -> None:
    shape = f"{bench.tokens:,} × {bench.width:,}"
    print(f"\n{name}, {shape}; the screen took {bench.build_microseconds:.0f} µs to build\n")
    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
    for rows in flags.batches:
        for k in flags.ks:
            cells = bench.table_row(rows, k, fused=k in flags.fused)
            print("|", " | ".join(cells), "|", flush=True)


def gaussian(tokens: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits have a standard deviation of 3."""
    weights = torch.randn(tokens, width, device="cuda") * (3 / width**0.5)
    return weights.bfloat16(), torch.randn(4096, width, device="cuda").bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", nargs="*", type=Path, help="files from real_head.py")
    parser.add_argument(
        "--batches", nargs="+", type=int, default=[1, 4, 8, 16, 32, 64, 128, 256, 1024]
    )
    parser.add_argument("--ks", nargs="+", type=int, default=[1, 20, 50])
    parser.add_argument("--shapes", nargs="*", default=SHAPES, help="of Gaussian heads")
    parser.add_argument(
        "--fused", nargs="*", type=int, default=[], metavar="K", help="see fused_peer.py"
    )
    flags = parser.parse_args()

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    gpu = c_void_p(library.NewGpu())
    print(f"{torch.cuda.get_device_name()}; bf16; p = {TOP_P}; times in µs")
    print(f'"Edited" has half the tokens masked, and {EDITS} penalised.')
    print(f"Tied wrong guesses are timed with each of {TIES} tokens, up to a quarter of all.")
    for shape in flags.shapes:
        tokens, width = map(int, shape.split("x"))
        report("Gaussian", Bench(gpu, *gaussian(tokens, width)), flags)
    for path in flags.real:
        tensors = load_file(path, device="cuda")
        bench = Bench(gpu, tensors["head"], tensors["hidden"])
        report(f"Real ({path.stem})", bench, flags)


if __name__ == "__main__":
    main()
