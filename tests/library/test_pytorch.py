"""The calls among PyTorch's threads, streams, CUDA graphs and compiler."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import warpline_kernels as wk
from cases import assert_same_bits


def inputs(device, seed, rows=4):
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        "hidden": torch.randn(rows, 256, generator=generator).bfloat16(),
        "top_k": torch.randint(0 if seed % 3 == 2 else 1, 3, (rows,), generator=generator) * 10,
        "temperature": torch.rand(rows, generator=generator) + 4,
        "row_seeds": torch.randint(2**62, (rows,), generator=generator),
        "step": torch.tensor(seed),
        "output_tokens": torch.randint(-1, 8192, (rows, 9), generator=generator),
        "allowed_tokens": torch.rand(rows, 8192, generator=generator) < 0.8,
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def make_head(device):
    weight = torch.randn(8192, 256, device=device).bfloat16()
    return wk.Head(weight, bias=torch.randn(8192, device=device), soft_cap=80.0, screen=True)


def every_call(head, hidden, **options):
    drawn = wk.sample(
        hidden=hidden, head=head, presence_penalty=0.5, logit_bias={3: 1.0}, kept=2, **options
    )
    scored = wk.score(drawn.tokens, logits=wk.gemm(hidden, head), logprobs=2)
    return drawn, scored, wk.top(hidden, head, 3), wk.gemm(hidden, head.weight)


def test_threads_and_streams(device):
    head = make_head(device)
    cases = [inputs(device, seed, rows=1 + seed) for seed in range(4)]
    expected = [every_call(head, **case) for case in cases]
    if device == "cuda":
        torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for results in [every_call(head, **cases[index]) for _ in range(10)]:
                assert_same_bits(results, expected[index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_torch_compile(device, backend):
    torch.compiler.reset()
    head = make_head(device)
    compiled = torch.compile(every_call, fullgraph=True, backend=backend)
    # More steps than PyTorch would compile anew for, with changing batches and weights.
    for seed in range(12):
        case = inputs(device, seed, rows=2 + seed % 3) | {"step": seed}
        head.weight.normal_()
        assert_same_bits(compiled(head, **case), every_call(head, **case))
    draw = torch.compile(lambda x: wk.sample(x.T + 1).tokens, fullgraph=True, backend=backend)
    probs = torch.zeros(1000, 50, device=device)
    assert not torch.equal(draw(probs), draw(probs))


def test_calls_queue_on_the_current_stream_and_do_not_wait(cuda):
    head, case = make_head(cuda), inputs(cuda, 0)
    expected = every_call(head, **case)
    late = torch.zeros_like(case["hidden"])
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # So that PyTorch has this stream's memory at hand, and every kernel is loaded.
        every_call(head, **case)
        wk.wait_for_plans()
        torch.cuda._sleep(10**9)
        results = every_call(head, **case | {"hidden": late.copy_(case["hidden"])})
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(results, expected)


def test_a_graph_follows_its_tensors(cuda):
    head, static = make_head(cuda), inputs(cuda, 0)
    probs = torch.ones(50, 1000, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results, unseeded = every_call(head, **static), wk.sample(probs)
    draws = set()
    for seed in range(1, 7):
        case = inputs(cuda, seed)
        for name, tensor in case.items():
            static[name].copy_(tensor)
        graph.replay()
        assert_same_bits(results, every_call(head, **case))
        draws.add(tuple(unseeded.tokens.tolist()))
    assert len(draws) == 6


def test_plans_change_no_bits_and_break_no_capture(cuda):
    a = torch.randn(1030, 1024, device=cuda).bfloat16()
    b = torch.randn(4096, 1024, device=cuda).bfloat16()
    # A pointer that is not 256-byte aligned always takes our own kernel.
    expected = wk.gemm(a, b.new_empty(b.numel() + 8)[8:].view_as(b).copy_(b))
    for _ in ("while planning", "with plans"):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [wk.gemm(a[:m], b) for m in (1, 7, 200, 1024, 1029, 1030)]
            wk.wait_for_plans()
        graph.replay()
        for c in results:
            assert_same_bits(c, expected[: len(c)])


def test_importing_takes_no_gpu_and_first_calls_can_be_captured(cuda, run_python):
    code = """
import ctypes, torch, warpline_kernels as wk
wk.sample(torch.ones(2, 5))
flags, active = ctypes.c_uint(), ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
assert not active.value and not torch.cuda.is_initialized()
w = torch.eye(4096, device="cuda").half()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    drawn = wk.sample(hidden=w[:300], head=wk.Head(w, screen=True), temperature=0)
graph.replay()
assert drawn.tokens.tolist() == list(range(300))
for m in range(1, 200):  # The process ends with plans still to be made.
    wk.gemm(w[:m], w)
"""
    run_python("-c", code)


def test_the_device_is_the_tensors(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    results = []
    for device in ("cuda:0", "cuda:1"):
        torch.manual_seed(0)
        results.append(every_call(make_head(device), **inputs(device, 0)))
    assert_same_bits(*results)
    assert torch.cuda.current_device() == 0
