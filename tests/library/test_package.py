"""The package as users get it: its wheel, its manual, and the solutions that it writes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import warpline_kernels as wk
from harness import ROOT
from markdown import code_blocks

USE = """
import pathlib, torch, transformers, warpline_kernels as wk
weight = torch.eye(64).half()
assert wk.sample(hidden=weight[5], head=wk.Head(weight), temperature=0).tokens == 5
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12)).half()
tokens = model.generate(torch.tensor([[1]]), max_new_tokens=2, custom_generate=wk.generate)
assert tokens.shape == (1, 3)
package = pathlib.Path(wk.__file__).parent
assert package.parent == pathlib.Path.cwd() and (package / "py.typed").exists()
loaded = [line.split()[-1] for line in open("/proc/self/maps") if "libhwy" in line]
assert loaded and all(path.startswith(str(package)) for path in loaded), loaded
"""


def python(*args, **options):
    return subprocess.check_output([sys.executable, *map(str, args)], text=True, **options)


def check_installed(folder):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    python("-c", USE, cwd=folder, env=env)
    for module in folder.glob("warpline_kernels/*.so"):
        needed = subprocess.check_output(["ldd", module], text=True).splitlines()
        assert all(str(folder) in line for line in needed if re.search("libabsl|libhwy", line))


@pytest.mark.long
def test_a_wheel_runs_outside_the_checkout(tmp_path):
    python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT / "kernels/python")
    (wheel,) = tmp_path.glob("warpline_kernels-*-py3-none-*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    check_installed(tmp_path / "site")


@pytest.mark.long
def test_it_installs_from_a_git_url_with_no_toolkit(tmp_path):
    url = f"git+{ROOT.as_uri()}#subdirectory=kernels/python"
    env = {**os.environ, "SKBUILD_CMAKE_DEFINE": "WARPLINE_CUDA=OFF"}
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path, url, env=env)
    check_installed(tmp_path)


def test_the_manuals_example_prints_what_it_shows(capsys):
    (code,) = code_blocks("docs/library.md", "python", "Example")
    exec(code, {})
    assert [capsys.readouterr().out] == code_blocks("docs/library.md", "text", "Example")


def test_the_manuals_graph(cuda):
    (code,) = code_blocks("docs/library.md", "python", "CUDA graphs and torch.compile")
    head = wk.Head(torch.randn(9000, 64, device=cuda).half())
    names = {"torch": torch, "wk": wk, "head": head, "hidden": head.weight[:4] / 9}
    exec(code, names)
    expected = wk.sample(hidden=names["hidden"], head=head, top_k=50, seed=1, step=1)
    assert torch.equal(names["drawn"].tokens, expected.tokens)


def test_the_solutions_run(device, tmp_path, run_python):
    runs = {}
    for path in run_python("-m", "warpline_kernels.solutions", tmp_path / "new").split():
        solution, names = json.loads(Path(path).read_text()), {}
        exec(solution["sources"][0]["content"], names)
        runs[solution["definition"]] = names[solution["spec"]["entry_point"].split("::")[1]]
    probs = torch.randn(3, 128256, device=device).softmax(-1)
    top_k = torch.ones(3, dtype=torch.int32, device=device)
    assert torch.equal(runs.pop("top_k_sampling_from_probs_v128256")(probs, top_k), probs.argmax(1))
    assert sorted(runs) == ["gemm_n4096_k4096", "gemm_n5120_k2048"]
    a = torch.randint(-3, 4, (5, 64), device=device).half()
    assert all(torch.equal(run(a, a[:2]), a @ a[:2].T) for run in runs.values())
