import io
import os
import signal
import time

import ml_dtypes
import numpy as np
import pytest
from cli_runner import Runner
from harness import wait_until
from safetensors.numpy import load_file, save_file

A = np.random.default_rng(0).standard_normal((9, 67), np.float32)
B = np.random.default_rng(1).standard_normal((35, 67), np.float32)
A16, B16 = A.astype(np.float16), B.astype(np.float16)


@pytest.fixture
def run(bin_dir, server, tmp_path):
    return Runner(bin_dir, server.target, tmp_path)


def assert_product(c, a, b):
    expected = a.astype(float) @ b.astype(float).T
    np.testing.assert_allclose(c.astype(float), expected, rtol=0.005, atol=0.005, strict=True)


def test_every_way_to_give_the_operands_has_the_same_bits(run):
    c = run.gemm("--a", A16, "--b", B16)
    assert c.dtype == np.float16
    assert_product(c, A16, B16)
    for operands in (("--a", A, "--b", B), ("--a", A, "--weights", run.put(B))):
        assert run.gemm(*operands).tobytes() == c.tobytes()
    assert run.gemm("--a", A16[4], "--b", B16).tobytes() == c[4].tobytes()
    assert run.gemm("--a", A16[:0], "--b", B16).shape == (0, 35)
    assert run.gemm("--a", A16, "--b", B16[:0]).shape == (9, 0)
    assert run.gemm("--a", A16[:1, :0], "--b", B16[:2, :0]).tolist() == [[0, 0]]


def test_it_speaks_only_when_it_rounds(run):
    quiet = run("gemm", "--a", A16, "--b", B16, "--out", "c.npy")
    assert (quiet.stdout, quiet.stderr) == ("", "")
    assert "from f32 to f16" in run("gemm", "--a", A16, "--b", B, "--out", "c.npy").stderr


def test_f32_result_holds_what_f16_cannot(run):
    large = np.full((1, 4), 256, np.float16)
    assert run.gemm("--a", large, "--b", large).tolist() == [[np.inf]]
    assert run.gemm("--a", large, "--b", large, "--f32-result").tolist() == [[262144]]


def test_overflow_is_an_error_unless_the_user_chose_the_type(run):
    fives = np.full((2, 4096), 5, np.float32)
    for a, b in ((fives, fives), (fives.astype(float), fives.astype(np.float16))):
        message = run.error("gemm", "--a", a, "--b", b, "--out", "-")
        assert "result_dtype" in message
        assert "--f32-result" in message
    assert (run.gemm("--a", fives, "--b", fives, "--dtype", "f16") == np.inf).all()
    assert (run.gemm("--a", fives, "--b", fives, "--f32-result") == 102400).all()


def test_rounding_to_zeros_is_an_error(run):
    a = A.copy()
    a[2] = 0
    assert_product(run.gemm("--a", a, "--b", B), a.astype(np.float16), B16)
    a[5] *= 1e-9
    assert "only zeros of row 5" in run.error("gemm", "--a", a, "--b", B, "--out", "-")
    assert "only zeros of the matrix" in run.error("gemm", "--a", A, "--b", B * 1e-9, "--out", "-")
    assert not run.gemm("--a", B, "--b", a)[:, 5].any()


def test_bf16_result(run, tmp_path):
    b = B.astype(ml_dtypes.bfloat16)
    run("gemm", "--a", A, "--b", b, "--out", "c.safetensors")
    c = load_file(tmp_path / "c.safetensors")["c"]
    assert c.dtype == b.dtype
    assert_product(c, A.astype(b.dtype), b)
    widened = run.gemm("--a", A, "--b", B, "--dtype", "bf16")
    np.testing.assert_array_equal(widened, c.astype(np.float32), strict=True)


def test_operands_that_do_not_fit_are_explained(run):
    def error(*operands):
        return run.error("gemm", *operands, "--out", "c.npy")

    assert "a is [9, 67] but b is [35, 66]; b must be [N, 67]" in error("--a", A, "--b", B[:, 1:])
    assert "save its transpose" in error("--a", A, "--b", B.T)
    assert "swapped" in error("--a", B.T, "--b", A)
    assert "a is f16 but b is bf16" in error("--a", A16, "--b", B.astype(ml_dtypes.bfloat16))
    assert "That is a path: upload it with `warpline put" in error("--a", A, "--weights", B)
    swapped = run("gemm", "--a", np.ones((80, 67)), "--b", A, "--out", "c.npy")
    assert "the result is [80, 9]; if --a holds the weights, swap" in swapped.stderr


def test_bits_do_not_depend_on_where_a_file_is_cut(run):
    a = np.random.default_rng(2).standard_normal((70_000, 67), np.float32).astype(np.float16)
    c = run.gemm("--a", a, "--b", B16)
    assert_product(c, a, B16)
    assert run.gemm("--a", a[65_000:], "--b", B16).tobytes() == c[65_000:].tobytes()


def test_a_late_failure_leaves_the_old_output(run, tmp_path):
    a = np.ones((70_000, 4), np.float32)
    a[69_999, 3] = 1e6
    np.save(tmp_path / "a.npy", a)
    (tmp_path / "c.npy").write_text("old")
    np.save(tmp_path / "b.npy", a[:2])
    assert "row 69999" in run.error("gemm", "--a", "a.npy", "--b", "b.npy", "--out", "c.npy")
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "b.npy", "c.npy"]
    assert (tmp_path / "c.npy").read_text() == "old"


def test_an_output_that_cannot_be_written_leaves_nothing(run, tmp_path):
    limited = ["env", "--ignore-signal=XFSZ", "prlimit", "--fsize=200"]
    (tmp_path / "out").mkdir()
    command = ("gemm", "--a", A16, "--b", B16, "--out")
    assert "File too large" in run(*command, "out/c.npy", status=1, under=limited).stderr
    assert "No such file" in run.error(*command, "out/missing/c.npy")
    assert "Is a directory" in run.error(*command, "out")
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(run, tmp_path, interrupt):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float16, (1 << 26, 67))
    out = tmp_path / "out"
    out.mkdir()
    with run.start(
        *("gemm", "--a", "a.npy", "--b", B16[:1], "--out", out / "c.npy"),
        under=["env", f"--default-signal={interrupt.name}"],
    ) as process:
        wait_until(lambda: any(file.stat().st_size for file in out.iterdir()))
        process.send_signal(interrupt)
    assert process.returncode == -interrupt
    assert os.listdir(out) == []


def test_output_through_a_link_or_a_pipe(run, tmp_path):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "c.npy").symlink_to("real.npy")
    c = run.gemm("--a", A16, "--b", B16)
    assert (tmp_path / "c.npy").is_symlink()
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600
    piped = run("gemm", "--a", A16, "--b", B16, "--out", "/dev/stdout", text=False).stdout
    np.testing.assert_array_equal(np.load(io.BytesIO(piped)), c)


def test_the_output_is_never_an_input(run, tmp_path, certificates):
    np.save(tmp_path / "a.npy", A16)
    save_file({"w": B16}, tmp_path / "m.safetensors")
    (tmp_path / "ca.npy").write_bytes(certificates.ca.read_bytes())
    os.link(tmp_path / "m.safetensors", tmp_path / "hard.safetensors")
    (tmp_path / "soft.npy").symlink_to("a.npy")
    (tmp_path / "here").symlink_to(".")
    files = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    command = ("gemm", "--a", "a.npy", "--b", "m.safetensors:w", "--tls-ca", "ca.npy", "--out")
    for out in (*files, "a.npy", "here/m.safetensors"):
        assert "is the same file as --" in run.error(*command, out)
    with open(tmp_path / "a.npy", "ab") as appended:
        assert "same file as --a" in run(*command, "-", stdout=appended, status=1).stderr
    assert files == {path: path.read_bytes() for path in files}


def test_the_name_of_the_output_tells_its_format(run, tmp_path):
    command = ("gemm", "--a", A16, "--b", B16, "--out")
    (tmp_path / "link.npy").symlink_to("c.safetensors")
    for name in ("c.csv", "c.npz", "c.npy.gz", "c.pt", "link.npy"):
        assert f"--out {name}: " in run.error(*command, name)
        assert not (tmp_path / name).exists()
    run(*command, "C.SafeTensors")
    run(*command, "plain")
    np.testing.assert_array_equal(
        load_file(tmp_path / "C.SafeTensors")["c"], np.load(tmp_path / "plain")
    )
    run(*command, "/dev/null")


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_standard_output_is_appended_to(run, tmp_path, name):
    run.gemm("--a", A16, "--b", B16)
    log = tmp_path / "log.txt"
    log.write_bytes(b"earlier\n")
    with open(log, "ab") as appended:
        run("gemm", "--a", A16, "--b", B16, "--out", name, stdout=appended)
    assert log.read_bytes() == b"earlier\n" + (tmp_path / "c.npy").read_bytes()
    assert not (tmp_path / "-").exists()


def test_a_named_pipe_is_written_and_does_not_outlast_the_timeout(run, tmp_path):
    os.mkfifo(tmp_path / "c.fifo")
    command = ("gemm", "--a", A16, "--b", B16, "--out", "c.fifo")
    with run.start(*command):
        assert_product(np.load(io.BytesIO((tmp_path / "c.fifo").read_bytes())), A16, B16)
    start = time.monotonic()
    assert "--timeout" in run.error(*command, "--timeout", 0.3)
    assert time.monotonic() - start < 5
