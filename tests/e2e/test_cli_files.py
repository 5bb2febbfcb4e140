"""Files as people have them. An id hashes every stored bit, so `put` shows what was read."""

import gzip
import hashlib
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
from cli_runner import Runner
from safetensors.numpy import save_file

MATRIX = np.random.default_rng(0).standard_normal((37, 53))


@pytest.fixture
def run(bin_dir, server, tmp_path):
    return Runner(bin_dir, server.target, tmp_path)


def id_of(matrix, dtype=np.float16):
    name = "f16" if dtype == np.float16 else "bf16"
    stored = np.atleast_2d(matrix).astype(dtype)
    header = f"{name} {list(stored.shape)}\n".encode()
    return hashlib.sha256(header + stored.tobytes()).hexdigest()[:32]


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("order", "CF")
def test_npy_types_and_orders(run, dtype, order):
    matrix = MATRIX.astype(dtype, order=order)
    result = run("put", matrix)
    assert result.stdout == id_of(matrix) + "\n"
    assert ("rounding" in result.stderr) == (matrix.itemsize > 2)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(run, tmp_path, version):
    with open(tmp_path / "no-extension", "wb") as file:
        np.lib.format.write_array(file, MATRIX, version)
    assert run.put("no-extension") == id_of(MATRIX)


def test_one_dimension_is_a_row(run):
    assert run.put(MATRIX[0]) == id_of(MATRIX[0])


def test_bfloat16(run):
    single = MATRIX.astype(np.float32)
    expected = id_of(single, ml_dtypes.bfloat16)
    assert run.put(single.astype(ml_dtypes.bfloat16)) == expected
    assert run.put(single, "--dtype", "bf16") == expected


def test_bfloat16_that_plain_numpy_saved_again(run, tmp_path):
    matrix = MATRIX.astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "first.npy", matrix)
    np.save(tmp_path / "again.npy", np.load(tmp_path / "first.npy"))
    assert b"'|V2'" in (tmp_path / "again.npy").read_bytes()
    assert run.put("again.npy") == id_of(matrix, ml_dtypes.bfloat16)


def test_checkpoint(run, tmp_path):
    tensors = {f"layers.{i}.mlp.weight": np.ones((2, 2), np.float32) for i in range(300)}
    tensors |= {
        "lm_head.weight": MATRIX.astype(ml_dtypes.bfloat16),
        "dense/kernel:0": MATRIX.astype(np.float32),
        "norm.weight": np.ones(3, np.float16),
        "attn.mask": np.ones((1, 1, 4, 4), bool),
        "conv": np.ones((2, 3, 4), np.float16),
        "positions": np.arange(4),
    }
    save_file(tensors, tmp_path / "run 12:30.safetensors", {"format": "pt", "dtype": '{"a": [1]}'})
    file = "run 12:30.safetensors"

    assert run.put(f"{file}:lm_head.weight") == id_of(tensors["lm_head.weight"], ml_dtypes.bfloat16)
    assert run.put(f"{file}:dense/kernel:0") == id_of(tensors["dense/kernel:0"])
    unnamed = run.error("put", file)
    assert "306 tensors" in unnamed
    assert "lm_head.weight  BF16 [37, 53]" in unnamed
    misspelt = run.error("put", f"{file}:nrom.weight_").splitlines()
    assert "no tensor 'nrom.weight_'" in misspelt[0]
    assert [line.split()[0] for line in misspelt[1:4]] == [
        "dense/kernel:0",
        "lm_head.weight",
        "conv",
    ]
    assert misspelt[-1].strip() == "and 286 more"
    assert "[1, 1, 4, 4]" in run.error("put", f"{file}:attn.mask")
    assert "[2, 3, 4]" in run.error("put", f"{file}:conv")
    assert "integers" in run.error("put", f"{file}:positions")


def test_the_only_tensor_needs_no_name(run, tmp_path):
    save_file({"w": MATRIX}, tmp_path / "w.safetensors", {"format": "np"})
    assert run.put("w.safetensors") == id_of(MATRIX)


def write(content):
    return lambda path: path.write_bytes(content)


def save(function, value):
    def make(path):
        with open(path, "wb") as file:
            function(file, value)

    return make


def cut(make):
    return lambda path: (make(path), os.truncate(path, path.stat().st_size - 1))


BAD_FILES = {
    "No such file": lambda path: None,
    "is empty": write(b""),
    "model.safetensors": os.mkdir,
    "is a pipe": os.mkfifo,
    ".npz": save(np.savez, MATRIX),
    "pickle": write(pickle.dumps(MATRIX)),
    "gzip": write(gzip.compress(b"data")),
    "git lfs pull": write(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"),
    "is text": save(np.savetxt, MATRIX),
    "not a .npy or .safetensors": write(MATRIX.tobytes()),
    "truncated: it has 15815 bytes and needs at least 15816": cut(save(np.save, MATRIX)),
    "is truncated": cut(lambda path: save_file({"a": MATRIX, "b": MATRIX}, path)),
    "Python objects": save(np.save, {"a": 1}),
    "structured": save(np.save, np.zeros(2, [("x", "f4")])),
    "'<c16'": save(np.save, MATRIX.astype(complex)),
    "holds a mask": save(np.save, MATRIX > 0),
    "leaves only zeros": save(np.save, MATRIX * 1e-9),
    "scalar": save(np.save, 1.5),
    "70000 at row 1, column 0 does not fit f16": save(np.save, [[1.0], [7e4]]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(run, tmp_path, cause):
    BAD_FILES[cause](tmp_path / "bad.npy")
    message = run.error("put", "bad.npy")
    assert "bad.npy: " in message
    assert cause in message


def test_a_huge_row_is_refused_before_it_is_read(run, tmp_path):
    np.lib.format.open_memmap(tmp_path / "wide.npy", "w+", np.float32, (1 << 33,))
    assert "8589934592 columns" in run.error("sample", "--probs", "wide.npy")
