"""Runs `warpline` in a test's own folder, with NumPy arrays standing for .npy files."""

import itertools
import os
import subprocess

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

    def start(self, *args, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        words = ["warpline", *map(self._word, args)]
        return subprocess.Popen(words, cwd=self.folder, env=self.env, **options)

    def __call__(self, *args, status=0, **options):
        with self.start(*args, **options) as process:
            try:
                out, err = process.communicate(timeout=240)
            finally:
                process.kill()
        assert process.returncode == status, err
        return subprocess.CompletedProcess(process.args, status, out, err)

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
