"""Runs FlashInfer-Bench's own evaluator on the solutions that warpline_kernels writes.

Usage: python tests/bench/library/evaluate_solutions.py [DEFINITION...]

It needs a GPU and flashinfer-bench. That project keeps its definitions and workloads in a data set.
So that this runs offline, they are stated here, with the same names, shapes and types.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import flashinfer_bench as fib
from flashinfer_bench.bench.evaluators import resolve_evaluator
from flashinfer_bench.compile import BuilderRegistry
from warpline_kernels import solutions

_DRAW = """\
import torch
def run(probs, top_k):
    best = probs.topk(int(top_k.max()))
    return best.indices.gather(1, torch.multinomial(best.values, 1))[:, 0]
"""
_PRODUCT = "def run(A, B):\n    return A @ B.T\n"


def tensor(dtype: str, *shape: str) -> dict[str, Any]:
    return {"dtype": dtype, "shape": list(shape)}


def define(name: str) -> tuple[Any, list[dict[str, int]]]:
    """The definition, and the sizes to try."""
    if name.startswith("gemm"):
        constants = {part[0].upper(): int(part[1:]) for part in name.split("_")[1:]}
        axis, sizes, kind, reference = "M", [1, 16, 256, 8192], "gemm", _PRODUCT
        inputs = {"A": tensor("float16", "M", "K"), "B": tensor("float16", "N", "K")}
        outputs = {"C": tensor("float16", "M", "N")}
    else:
        constants = {"vocab_size": 128256}
        axis, sizes, kind, reference = "batch_size", [1], "sampling", _DRAW
        inputs = {"probs": tensor("float32", axis, "vocab_size"), "top_k": tensor("int32", axis)}
        outputs = {"samples": tensor("int64", axis)}
    axes = {key: {"type": "const", "value": value} for key, value in constants.items()}
    axes[axis] = {"type": "var"}
    definition = fib.Definition(
        name=name, op_type=kind, axes=axes, inputs=inputs, outputs=outputs, reference=reference
    )
    return definition, [{axis: size} for size in sizes]


def evaluate(solution: Any, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    definition, sizes = define(solution.definition)
    runnable = BuilderRegistry.get_instance().build(definition, solution)
    evaluator, config = resolve_evaluator(definition), fib.BenchmarkConfig()
    inputs: dict[str, Any] = {name: {"type": "random"} for name in definition.inputs}
    if "top_k" in inputs:
        save_file({"top_k": torch.tensor([50], dtype=torch.int32)}, folder / "k")
        inputs["top_k"] = {"type": "safetensors", "path": str(folder / "k"), "tensor_key": "top_k"}
    for axes in sizes:
        workload = fib.Workload(axes=axes, inputs=inputs, uuid="local")
        base = evaluator.build_baseline(definition, workload, config, "cuda:0")
        log = str(folder / "log")
        verdict = evaluator.evaluate(
            definition, runnable, base.inputs, base.outputs, base.mean_latency_ms, config, log,
            "cuda:0",
        )  # fmt: skip
        print(definition.name, axes, verdict.status.value, verdict.correctness, verdict.performance)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in solutions.write(Path(folder)):
            solution = fib.Solution.model_validate_json(path.read_text())
            if solution.definition in sys.argv[1:] or not sys.argv[1:]:
                evaluate(solution, Path(folder))


if __name__ == "__main__":
    main()
