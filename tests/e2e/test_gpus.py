"""Starting on GPUs of other sizes and ages, and the report for a GPU's owner."""

import re
import subprocess

import pytest
from harness import StartError, backend
from warpline import Client

MIB = 1 << 20

needs_gpu = pytest.mark.skipif(backend() != "cuda", reason="needs a GPU")


def store_mib(server):
    """The store's size, on which the log and the API must agree."""
    logged = int(re.search(r"store_mib=(\d+)", server.log())[1])
    assert server.metric("warpline_weights_limit_bytes") == logged * MIB
    with Client(server.target) as client:
        assert client.info().limits.max_weights_bytes == logged * MIB
    return logged


def pretend(bin_dir, card):
    return {"LD_PRELOAD": str(bin_dir / "libsmaller_gpu.so"), "WARPLINE_PRETEND_GPU": card}


@pytest.mark.parametrize(
    ("free", "flags", "expected"),
    [
        (80000, [], 8192),
        (5600, [], 4160),
        (5600, ["--max-weights-bytes=auto"], 4160),
        (5600, ["--max-weights-bytes=5GiB"], 5120),
        (100, [], 64),
    ],
)
def test_the_store_fits_the_free_memory(start_faulty, free, flags, expected):
    server = start_faulty(*flags, env={"WARPLINE_FREE_MIB": str(free)})
    assert store_mib(server) == expected
    assert f"left_mib={free - expected}" in server.log()


def test_a_store_that_does_not_fit_is_an_error(start_faulty):
    with pytest.raises(StartError, match=r"5600 MiB free .* --max-weights-bytes \(8192 MiB\)"):
        start_faulty("--max-weights-bytes=8GiB", env={"WARPLINE_FREE_MIB": "5600"})
    with pytest.raises(StartError, match="50 MiB free .* lower --lanes"):
        start_faulty(env={"WARPLINE_FREE_MIB": "50"})
    for flag in "--max-weights-bytes=0", "--max-admitted-bytes=auto":
        with pytest.raises(StartError, match=flag.split("=")[0]):
            start_faulty(flag)


@needs_gpu
def test_the_defaults_fit_a_mig_slice(start_server, bin_dir):
    env = pretend(bin_dir, "h100-mig-1g.10gb")
    assert 4096 < store_mib(start_server(env=env)) < 8192
    with pytest.raises(StartError, match=r"cannot open lane \d+ of --lanes 64: .*out of memory"):
        start_server("--lanes=64", env=env)


@needs_gpu
def test_an_old_gpu_is_named(start_server, bin_dir):
    with pytest.raises(StartError, match="t4 is too old: .* 7.5, .* 8.0 or later.*--backend cpu"):
        start_server(env=pretend(bin_dir, "t4"))


def report(bin_dir, *flags):
    command = [bin_dir / "warpline-server", "--gpu-report", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@needs_gpu
def test_the_report_covers_every_operation(bin_dir):
    result = report(bin_dir)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"(\w+) \| passed", result.stdout) == ["gemm", "sample", "score", "top"]
    assert re.search(r"\| 8192 × 28672 \| 1024 \| own kernel( \| [\d.]+){4} \|", result.stdout)


def test_the_report_fails_without_its_gpu(bin_dir):
    result = report(bin_dir, "--devices=1023")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search("no usable GPU|no GPU 1023|built without CUDA", result.stderr)
