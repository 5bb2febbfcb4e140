"""Times warpline_kernels beside its peers, called from Python, and prints Markdown tables.

Usage: python tests/bench/library/library_gpu.py [sampling] [options] [bf16] [f16] [step] [model]

It needs a GPU, flashinfer-python and transformers. vLLM's invariant layer is timed if vllm imports.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy
import torch
import warpline_kernels as wk
from library_timing import Call, cold_copies, eager, graphed, host, print_heading, print_row

VOCABULARY = 128256
LAYERS = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (5120, 2048)]


def samplers(batch: int) -> tuple[dict[str, Call], int]:
    from flashinfer import cake_sampling, sampling

    logits = cold_copies(3 * torch.randn(batch, VOCABULARY, device="cuda"))
    probs, n = cold_copies(logits[0].softmax(-1)), len(logits)
    step = torch.zeros((), dtype=torch.int64, device="cuda")
    theirs = sampling.top_k_top_p_sampling_from_logits

    def cake(rows: Any) -> Any:
        return cake_sampling.top_k_top_p_sampling_from_probs(
            rows, 50, 0.9, philox_seed=1, philox_offset=0
        )

    return {
        "Logits: Warpline": lambda i: wk.sample(
            logits=logits[i % n], top_k=50, top_p=0.9, seed=1, step=step
        ),
        "FlashInfer": lambda i: theirs(logits[i % n], 50, 0.9, seed=1, offset=0),
        "softmax and cake": lambda i: cake(sampling.softmax(logits[i % n])),
        "Probabilities: Warpline": lambda i: wk.sample(
            probs[i % n], top_k=50, top_p=0.9, seed=1, step=step
        ),
        "cake": lambda i: cake(probs[i % n]),
    }, n


def time_sampling() -> None:
    for batch in (1, 8, 64, 256, 1024):
        named, copies = samplers(batch)
        contenders, calls = list(named.values()), max(copies, 80 if batch <= 64 else 10)
        if batch == 1:
            print_heading("Top-k 50 and top-p 0.9, µs", "Batch", "Called", *named)
            print_row(batch, "host time", *host(contenders))
        print_row(batch, "eagerly", *eager(contenders, calls))
        print_row(batch, "in a graph", *graphed(contenders, calls))


def time_options() -> None:
    """Any of these takes more than the one launch of `time_sampling`."""
    logits = torch.randn(8, VOCABULARY, device="cuda")
    shared = {"logits": logits, "top_k": 50, "top_p": 0.9, "seed": 1, "step": 0}
    named: dict[str, dict[str, Any]] = {
        "As above": {},
        "No seed": {"seed": None},
        "top_k as a tensor": {"top_k": torch.full((8,), 50, device="cuda")},
        "logprobs": {"logprobs": 0},
        "A mask": {"allowed_tokens": logits > -1},
    }

    def contender(options: dict[str, Any]) -> Call:
        return lambda _: wk.sample(**options)

    print_heading("Host time at batch 8, µs", *named)
    print_row(*host([contender(shared | options) for options in named.values()]))


def time_layer(m: int, weights: list[Any], functions: list[Any]) -> list[list[float]]:
    a = torch.randn(m, weights[0].shape[1], device="cuda", dtype=weights[0].dtype)

    def contender(function: Any) -> Call:
        return lambda i: function(a, weights[i % len(weights)])

    contenders = [contender(function) for function in functions]
    contenders[0](0)
    wk.wait_for_plans()
    calls = 40 if m <= 128 else 10 if m <= 1024 else 2
    return [eager(contenders, calls), graphed(contenders, calls)]


def time_gemm(dtype: torch.dtype) -> None:
    peers = {"linear": torch.nn.functional.linear}
    try:
        from vllm.model_executor.determinism.batch_invariant import linear_batch_invariant

        peers["vLLM"] = linear_batch_invariant
    except ImportError as error:
        print(f"vLLM is left out: {error}", file=sys.stderr)
    layers = [cold_copies(torch.randn(shape, device="cuda").to(dtype)) for shape in LAYERS]
    columns = [f"{peer}, {way}" for way in ("eagerly", "in a graph") for peer in peers]
    print_heading(f"{dtype} GEMM: our speed over theirs; geometric mean (least)", "M", *columns)
    for m in (1, 16, 128, 1024, 8192):
        times = [time_layer(m, weights, [wk.gemm, *peers.values()]) for weights in layers]
        print(f"M = {m}, µs: {numpy.round(times, 1).tolist()}", file=sys.stderr)
        ratios = [
            [layer[way][1 + peer] / layer[way][0] for layer in times]
            for way in range(2)
            for peer in range(len(peers))
        ]
        print_row(m, *(f"{statistics.geometric_mean(r):.2f}× ({min(r):.2f}×)" for r in ratios))


def steps(head: wk.Head, batch: int) -> list[Call]:
    """What each of the two loops does between the last hidden states and the next tokens."""
    import transformers
    from warpline_kernels._step import Step

    processors = transformers.LogitsProcessorList()
    processors.append(transformers.TemperatureLogitsWarper(0.7))
    processors += [transformers.TopKLogitsWarper(50), transformers.TopPLogitsWarper(0.9)]
    hidden = torch.randn(batch, head.weight.shape[1], device="cuda").bfloat16()
    ids = torch.zeros(batch, 16, dtype=torch.int64, device="cuda")
    ours = Step(head, processors, do_sample=True, seed=1, prompt_length=16)

    def theirs(_: int) -> Any:
        logits = torch.nn.functional.linear(hidden, head.weight).to(torch.float32, copy=True)
        return torch.multinomial(processors(ids, logits).softmax(-1), 1)

    return [lambda _: ours(hidden, ids), theirs]


def time_step() -> None:
    head = wk.Head((0.03 * torch.randn(VOCABULARY, 4096, device="cuda")).bfloat16())
    columns = ["Batch", "Eagerly: Warpline", "transformers", "In a graph: Warpline", "transformers"]
    print_heading("The head and sampling step, µs", *columns)
    for batch in (1, 8, 64):
        contenders = steps(head, batch)
        contenders[0](0)
        wk.wait_for_plans()
        print_row(batch, *eager(contenders, 10), *graphed(contenders, 10))


def time_model() -> None:
    import transformers

    torch.backends.cuda.enable_cudnn_sdp(False)  # It makes a plan for each new length.
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_key_value_heads=8, tie_word_embeddings=True, **sizes
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.update(do_sample=True, temperature=0.7, top_k=50, top_p=0.9)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)

    def tokens_a_second(prompts: Any, count: int, loop: Any) -> float:
        start = time.perf_counter()
        model.generate(prompts, max_new_tokens=count, custom_generate=loop).cpu()
        return len(prompts) * count / (time.perf_counter() - start)

    print_heading("Llama 3.2 1B's shape, tokens a second", "Batch", "Warpline", "transformers")
    prompts = torch.randint(1, VOCABULARY, (8, 16), device="cuda")
    # The first round is a warm-up.
    rounds = [[tokens_a_second(prompts, 32, f) for f in (wk.generate, None)] for _ in range(4)]
    print_row(len(prompts), *map(statistics.median, zip(*rounds[1:], strict=True)))


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "sampling": time_sampling,
        "options": time_options,
        "bf16": lambda: time_gemm(torch.bfloat16),
        "f16": lambda: time_gemm(torch.float16),
        "step": time_step,
        "model": time_model,
    }
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
