"""Runs `warpline` in a test's own folder, with NumPy arrays standing for .npy files."""

import contextlib
import itertools
import os
import re
import subprocess
from pathlib import Path

import numpy as np


class Runner:
    def __init__(self, bin_dir, target, folder):
        self.folder = folder
        self.env = {
            **os.environ,
            "WARPLINE_TARGET": target,
            "PATH": f"{os.path.abspath(bin_dir)}:{os.environ['PATH']}",
        }
        self._names = (f"in{i}.npy" for i in itertools.count())

    def _word(self, arg):
        if not isinstance(arg, np.ndarray):
            return str(arg)
        name = next(self._names)
        np.save(self.folder / name, arg)
        return name

    def start(self, *args, under=(), **options):
        """`under` is a command that runs it. A preexec_fn could crash beside grpcio's threads."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        words = [*under, "warpline", *map(self._word, args)]
        return subprocess.Popen(words, cwd=self.folder, env=self.env, **options)

    def __call__(self, *args, status=0, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(*args, **options) as process:
            try:
                out, err = process.communicate(input, timeout=240)
            finally:
                process.kill()
        assert process.returncode == status, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def peak_bytes(self, *args, stdout):
        """The most resident memory of a command that must succeed."""
        peak_kib = 0
        with self.start(*args, stdout=stdout) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_kib = max([peak_kib, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.02)
            assert process.returncode == 0, process.stderr.read()
        assert peak_kib > 0
        return peak_kib << 10

    def error(self, *args, status=1):
        """The message of a command that must fail and print no result."""
        result = self(*args, status=status)
        assert result.stdout == ""
        return result.stderr

    def tokens(self, *args):
        return [int(line) for line in self("sample", *args).stdout.splitlines()]

    def put(self, *args):
        return self("put", *args).stdout.removesuffix("\n")

    def gemm(self, *args):
        self("gemm", *args, "--out", "c.npy")
        return np.load(self.folder / "c.npy")
