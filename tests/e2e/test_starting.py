"""Mistakes in starting the server, and Ctrl-C while it starts or stops."""

import json
import signal
import subprocess

import numpy as np
import pytest
from harness import StartError, backend, wait_until
from safetensors.numpy import save_file


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_wait_for_preloading(bin_dir, tmp_path, stop):
    file = tmp_path / "big.npy"  # 4 GiB of zeros, which take no room on disk.
    np.lib.format.open_memmap(file, "w+", np.float32, (1 << 18, 4096))
    command = [bin_dir / "warpline-server", "--listen", "127.0.0.1:0", "--backend", backend()]
    with subprocess.Popen(
        [*command, "--preload", f"head={file}"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert any("preloading" in line for line in process.stderr)
            process.send_signal(stop)
            assert [line.split()[2] for line in process.stderr] == ["stopped"]
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_second_ctrl_c_ends_the_drain(start_server):
    server = start_server("--drain-delay", 1000)
    server.process.send_signal(signal.SIGINT)
    wait_until(lambda: "draining" in server.log())
    server.process.terminate()
    assert server.get("/readyz")[0] == 503
    server.process.send_signal(signal.SIGINT)
    assert server.wait() == 0


def test_a_wrong_tensor_name_lists_the_others(start_server, tmp_path):
    names = [f"model.layers.{i}.mlp.down_proj.weight" for i in range(20)]
    save_file({name: np.ones((1, 1), np.float16) for name in names}, tmp_path / "m.safetensors")
    flags = ("--preload", f"head={tmp_path}/m.safetensors:lm_head")
    with pytest.raises(StartError) as text:
        start_server(*flags)
    assert all(f"\n  {name}  F16 [1, 1]\n" in str(text.value) for name in names)
    with pytest.raises(StartError) as lines:
        start_server(*flags, "--log-format", "json")
    assert [json.loads(line) for line in str(lines.value).splitlines()][-1]["level"] == "error"


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((2, 3), np.int64), r"w\.npy: holds integers"),
        (np.ones((2, 1, 3), np.float16), r"shape \[2, 1, 3\].*\[:, -1\]"),
    ],
)
def test_a_file_that_is_not_weights(start_server, tmp_path, array, cause):
    np.save(tmp_path / "w.npy", array)
    with pytest.raises(StartError, match=cause):
        start_server("--preload", f"head={tmp_path}/w.npy")


def test_seconds_with_a_unit_are_not_called_out_of_range(start_server):
    with pytest.raises(StartError, match=r"--stall-timeout: .*30s") as error:
        start_server("--stall-timeout", "30s")
    assert "range" not in str(error.value)


@pytest.mark.parametrize("flag", ["--listen", "--admin-listen"])
def test_an_address_in_use_is_reported_before_preloading(start_server, tmp_path, flag):
    np.save(tmp_path / "w.npy", np.ones((1, 1), np.float16))
    with pytest.raises(StartError, match=f"{flag}: .*in use") as error:
        start_server(flag, start_server().target, "--preload", f"head={tmp_path}/w.npy")
    assert "preloading" not in str(error.value)


def test_numbers_in_flags_are_decimal(start_server):
    server = start_server(
        *("--lanes", "010", "--devices", "00,0", "--max-streams", "08"),
        *("--max-weights-bytes", "010MiB", "--max-admitted-bytes", "01048576"),
    )
    assert server.metric("warpline_lanes") == 20
    assert server.metric("warpline_weights_limit_bytes") == 10 << 20
    assert server.metric("warpline_admitted_limit_bytes") == 1 << 20
    for flag, value in ("--lanes", "0x10"), ("--lanes", "1.5"), ("--stall-timeout", "nan"):
        with pytest.raises(StartError, match=flag):
            start_server(flag, value)
