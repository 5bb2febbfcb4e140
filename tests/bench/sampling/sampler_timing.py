"""Times launches on a GPU, each on input that is not in the L2 cache."""

import statistics
from collections.abc import Callable
from ctypes import Structure, byref, c_int64, c_void_p

import numpy as np
import sampler_lib
import torch

# Queues launch i of a series on the current stream.
Launch = Callable[[int], object]

DTYPES = {
    torch.float32: sampler_lib.F32,
    torch.float16: sampler_lib.F16,
    torch.bfloat16: sampler_lib.BF16,
}
TOP_STRIDE = 32


def stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream)


def batches_of(rows: torch.Tensor, batch: int) -> list[torch.Tensor]:
    """Up to 64 separate inputs, each starting on a multiple of 16 bytes."""
    stride = -(-batch // 8) * 8
    return [rows[first : first + batch] for first in range(0, len(rows), stride)[:64]]


def random_edits(rows: int, count: int, vocabulary: int) -> torch.Tensor:
    """Edits {token, bias, count, repeated} for rising tokens, each of which was output once."""
    edits = torch.ones((rows, count, 4), dtype=torch.int32, device="cuda")
    draws = torch.randint(vocabulary - count + 1, (rows, count), device="cuda")
    edits[..., 0] = draws.sort().values + torch.arange(count, device="cuda")
    edits[..., 1] = 0
    return edits


class Timer:
    def __init__(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())
        self.library = sampler_lib.load()
        self.library.NewGpu.restype = c_void_p
        self.gpu = c_void_p(self.library.NewGpu())
        self.sink = torch.zeros(1, dtype=torch.int32, device="cuda")
        self.flush = self.read_once([torch.rand(1 << 27, device="cuda")])["read 8"]
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[str, torch.cuda.CUDAGraph] = {}

    def microseconds(self, sides: dict[str, Launch], launches: int) -> dict[str, float]:
        """Each side's median time a launch, over replays of a CUDA graph that take turns."""
        graphs = {name: torch.cuda.CUDAGraph() for name in sides}
        for name, launch in sides.items():
            launch(0)
            graphs[name].capture_begin(pool=self.pool)
            for i in range(launches):
                launch(i)
            graphs[name].capture_end()
        # The memory pool lives only while some graph uses it.
        self.graphs = graphs
        events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in sides}
        for _ in range(6):
            for name, graph in graphs.items():
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                self.flush(0)
                start.record()
                graph.replay()
                end.record()
                events[name].append([start, end])
        torch.cuda.synchronize()
        return {
            name: statistics.median(a.elapsed_time(b) for a, b in pairs[1:]) * 1000 / launches
            for name, pairs in events.items()
        }

    def read_once(self, inputs: list[torch.Tensor]) -> dict[str, Launch]:
        def reader(loads: int) -> Launch:
            return lambda i: self.library.ReadOnce(
                c_void_p(inputs[i].data_ptr()),
                c_int64(inputs[i].nbytes),
                loads,
                c_void_p(self.sink.data_ptr()),
                stream(),
            )

        return {f"read {loads}": reader(loads) for loads in (2, 8)}


class Warpline:
    """Our sampler as a Launch. Every row of every launch has its own random number."""

    def __init__(
        self,
        timer: Timer,
        inputs: list[torch.Tensor],
        logits: bool,
        options: dict[str, float],
        head: Structure = sampler_lib.NO_HEAD,
    ) -> None:
        self.timer = timer
        edited = "first_mask_word" in options or "edit_count" in options
        self.k = 0 if edited else int(options.get("top_k", 0))  # Of the input's own order.
        rows, vocabulary = inputs[0].shape
        self.host_params = sampler_lib.row_params(len(inputs) * rows, options).reshape(-1, rows)
        listed = max(int(options.get("list_size", 0)), 0)
        self.host_params["first_listed"] = listed * np.arange(rows)
        self.lists = torch.empty((rows, listed, 2), dtype=torch.int32, device="cuda")
        # As in the server, every row has its own edits and mask.
        owners = np.arange(self.host_params.size).reshape(-1, rows)
        edit_count = int(options.get("edit_count", 0))
        self.host_params["first_edit"] = edit_count * owners
        self.edits = random_edits(owners.size, edit_count, vocabulary)
        words = -(-vocabulary // 32) if "first_mask_word" in options else 0
        self.host_params["first_mask_word"] = words * owners if words else -1
        self.masks = torch.randint(1 << 32, (owners.size, words), device="cuda").int()
        self.params = torch.from_numpy(self.host_params.view("u1")).cuda()
        shape = len(inputs), rows, sampler_lib.RESULT_WORDS
        self.results = torch.full(shape, -1, dtype=torch.int32, device="cuda")
        self.top = torch.empty((rows, TOP_STRIDE, 2), device="cuda")
        self.args = [
            sampler_lib.SampleArgs(
                logits=logits,
                dtype=DTYPES[values.dtype],
                input=values.data_ptr(),
                rows=rows,
                vocabulary=vocabulary,
                row_stride=vocabulary,
                params=self.params[i].data_ptr(),
                host_params=self.host_params[i].ctypes.data,
                edits=self.edits.data_ptr(),
                masks=self.masks.data_ptr(),
                results=self.results[i].data_ptr(),
                top=self.top.data_ptr(),
                top_stride=TOP_STRIDE,
                lists=self.lists.data_ptr(),
                head=head,
            )
            for i, values in enumerate(inputs)
        ]

    def __call__(self, i: int) -> None:
        self.timer.library.SampleOnGpu(self.timer.gpu, byref(self.args[i]), stream())

    def check(self, first_input: torch.Tensor, slack: int = 0) -> None:
        """A time counts only if every row got a token, and the first launch's are in the top k."""
        assert (self.results[..., 0] >= 0).all(), "a row has no token"
        drawn = first_input.gather(1, self.results[0, :, :1].long())
        ranks = (first_input > drawn).sum(1)
        assert self.k == 0 or (ranks < self.k + slack).all(), "a token is outside the top k"
