"""Runs FlashInfer-Bench's own evaluator on the solutions that warpline_kernels writes.

Usage: python tests/bench/library/evaluate_solutions.py TRACE_SET [DEFINITION...]

It needs a GPU and flashinfer-bench. TRACE_SET is a folder of that project's definitions and
workloads. For sampling, the evaluator reads back 500,000 tokens for each row, one at a time. So
that takes about half a minute a row, and far longer on a shared GPU.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import flashinfer_bench as fib
from flashinfer_bench.bench.evaluators import resolve_evaluator
from flashinfer_bench.compile import BuilderRegistry
from warpline_kernels import solutions

_DEVICE = "cuda:0"


def evaluate(solution: Any, trace_set: Any, log: Path) -> None:
    definition = trace_set.definitions[solution.definition]
    runnable = BuilderRegistry.get_instance().build(definition, solution)
    evaluator, config = resolve_evaluator(definition), fib.BenchmarkConfig()
    for trace in trace_set.workloads[definition.name]:
        base = evaluator.build_baseline(definition, trace.workload, config, _DEVICE, trace_set.root)
        verdict = evaluator.evaluate(
            definition, runnable, base.inputs, base.outputs, base.mean_latency_ms, config, str(log),
            _DEVICE,
        )  # fmt: skip
        figures = verdict.correctness, verdict.performance
        print(definition.name, trace.workload.axes, verdict.status.value, *figures, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("trace_set", type=Path)
    parser.add_argument("definitions", nargs="*")
    args = parser.parse_args()
    trace_set = fib.TraceSet.from_path(args.trace_set)
    with tempfile.TemporaryDirectory() as folder:
        for path in solutions.write(Path(folder)):
            solution = fib.Solution.model_validate_json(path.read_text())
            if solution.definition in args.definitions or not args.definitions:
                evaluate(solution, trace_set, Path(folder) / "log")


if __name__ == "__main__":
    main()
