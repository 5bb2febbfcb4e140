"""Runs the C++ reader of checkpoints and its Python twin, and checks that they agree."""

import json
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import warpline
from warpline._checkpoint import Head, open_head, open_tensor

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
CPP_OPTIONS, PYTHON_OPTIONS = "--bias, --scale and --soft-cap", "bias=, scale= and soft_cap="


def assert_same_head(actual, expected):
    assert (actual.scale, actual.soft_cap) == (expected.scale, expected.soft_cap)
    for one, other in [(actual.matrix, expected.matrix), (actual.bias, expected.bias)]:
        assert (one is None) == (other is None)
        if one is not None:
            assert (one.dtype, one.shape) == (other.dtype, other.shape)
            assert one.tobytes() == other.tobytes()


class Readers:
    """`what` is "head" for OpenHead and open_head, or "tensor" for OpenTensor and open_tensor."""

    def __init__(self, bin_dir):
        self._program = bin_dir / "print-head"

    def cpp(self, spec, what="head"):
        with tempfile.TemporaryDirectory() as out:
            command = [self._program, what, spec, out]
            done = subprocess.run(command, capture_output=True, text=True, timeout=120)
            if done.returncode == 1:
                raise warpline.InvalidArgumentError(done.stderr)
            done.check_returncode()
            parts = json.loads(done.stdout)
            for name in ("matrix", "bias"):
                if parts[name]:
                    dtype, shape = parts[name]
                    parts[name] = np.fromfile(Path(out, name), TYPES[dtype]).reshape(shape)
            return Head(**parts)

    def python(self, spec, what="head"):
        return open_head(spec) if what == "head" else Head(open_tensor(spec))

    def read(self, spec, what="head"):
        """The head that both readers find."""
        head = self.python(spec, what)
        assert_same_head(self.cpp(spec, what), head)
        return head

    def error(self, spec, what="head"):
        """The message with which both readers refuse, in the C++ reader's spelling of options."""
        with pytest.raises(warpline.InvalidArgumentError) as cpp:
            self.cpp(spec, what)
        with pytest.raises(warpline.InvalidArgumentError) as python:
            self.python(spec, what)
        assert str(python.value) == str(cpp.value).replace(CPP_OPTIONS, PYTHON_OPTIONS)
        return str(cpp.value)
