"""Writes FlashInfer-Bench solutions that call this package.

Usage: python -m warpline_kernels.solutions FOLDER
"""

import argparse
import json
from pathlib import Path

_SAMPLE = """\
import warpline_kernels as wk


def run(probs, top_k):
    return wk.sample(probs, top_k=top_k).tokens
"""
_GEMM = """\
import warpline_kernels as wk

seen = set()


def run(A, B):
    C = wk.gemm(A, B)
    if len(A) not in seen:  # Otherwise the search for a plan would run while this is timed.
        seen.add(len(A))
        wk.wait_for_plans()
    return C
"""
_SOURCES = {
    "top_k_sampling_from_probs_v128256": _SAMPLE,
    "gemm_n4096_k4096": _GEMM,
    "gemm_n5120_k2048": _GEMM,
}


def write(folder: Path) -> list[Path]:
    """Writes one JSON file for each definition, and returns their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for definition, source in _SOURCES.items():
        solution = {
            "name": f"warpline_{definition}",
            "definition": definition,
            "author": "warpline",
            "description": "Warpline's batch-invariant kernel, through warpline_kernels.",
            "spec": {
                "language": "python",
                "target_hardware": ["NVIDIA_H100", "NVIDIA_H200", "NVIDIA_B200"],
                "entry_point": "main.py::run",
                "dependencies": ["warpline-kernels"],
                "destination_passing_style": False,
            },
            "sources": [{"path": "main.py", "content": source}],
        }
        paths.append(folder / f"warpline_{definition}.json")
        paths[-1].write_text(json.dumps(solution, indent=2) + "\n")
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m warpline_kernels.solutions",
        description="Writes FlashInfer-Bench solutions for top-k sampling and two GEMMs.",
    )
    parser.add_argument("folder", type=Path, help="such as a trace set's solutions/ folder")
    try:
        print(*write(parser.parse_args().folder), sep="\n")
    except OSError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
