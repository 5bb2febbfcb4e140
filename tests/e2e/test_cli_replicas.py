"""Commands that last while replicas differ, pause or go away."""

import os
import re
import signal
import time

import numpy as np
from cli_runner import Runner
from harness import wait_until
from scenarios import paused, target_of

SLABS = np.ones((300_000, 4), np.float16)  # A slab has 65,536 rows.


def two_versions(bin_dir, start_server, folder):
    """Replicas whose `head` is all ones and all twos, by its id, and a runner for both."""
    servers = {}
    for value in (1, 2):
        np.save(folder / f"head{value}.npy", np.full((8, 4), value, np.float16))
        server = start_server("--preload", f"head={folder}/head{value}.npy")
        servers[Runner(bin_dir, server.target, folder)("list").stdout.split()[0]] = server, value
    target = "ipv4:" + ",".join(server.target for server, _ in servers.values())
    return servers, Runner(bin_dir, target, folder)


def versions_used(messages):
    return re.findall(r"using weights (\w+) for 'head'", messages)


def test_a_command_uses_one_version_and_says_which(bin_dir, start_server, tmp_path):
    servers, run = two_versions(bin_dir, start_server, tmp_path)
    result = run("gemm", "--a", SLABS, "--weights", "head", "--out", "c.npy")
    (used,) = versions_used(result.stderr)
    assert (np.load(tmp_path / "c.npy") == 4 * servers[used][1]).all()
    for weights, (_, value) in servers.items():
        assert (run.gemm("--a", SLABS, "--weights", weights) == 4 * value).all()


def test_a_command_starts_again_when_its_version_is_lost(bin_dir, start_server, tmp_path):
    servers, run = two_versions(bin_dir, start_server, tmp_path)
    os.mkfifo(tmp_path / "c")  # Opening it holds the command until the replica is gone.
    with run.start("gemm", "--a", SLABS[:9], "--weights", "head", "--out", "c") as process:
        (first,) = versions_used(process.stderr.readline())
        servers.pop(first)[0].kill()
        with open(tmp_path / "c", "rb") as pipe:
            (tmp_path / "c.npy").write_bytes(pipe.read())
        assert versions_used(process.stderr.read()) == list(servers)
    assert process.returncode == 0
    ((_, value),) = servers.values()
    assert (np.load(tmp_path / "c.npy") == 4 * value).all()


def test_a_temporary_that_idles_out_is_sent_again(bin_dir, start_server, tmp_path):
    targets = [start_server("--idle-timeout", 1).target for _ in range(2)]
    run = Runner(bin_dir, "ipv4:" + ",".join(targets), tmp_path)
    with run.start("gemm", "--a", SLABS, "--b", SLABS[:8], "--out", "-", text=False) as process:
        start = process.stdout.read(1)
        time.sleep(2)  # The command waits on the full pipe, with slabs still to send.
        (tmp_path / "c.npy").write_bytes(start + process.stdout.read())
    assert process.returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), np.full((len(SLABS), 8), 4))


def test_the_timeout_holds_when_the_server_pauses_in_mid_command(bin_dir, start_server, tmp_path):
    server = start_server("--listen", f"unix:{tmp_path}/socket")
    run = Runner(bin_dir, server.target, tmp_path)
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float16, (1 << 24, 1024))
    out = tmp_path / "out"
    out.mkdir()
    operands = ("--a", "a.npy", "--b", np.ones((1, 1024), np.float16))
    start = time.monotonic()
    with run.start("gemm", *operands, "--out", out / "c.npy", "--timeout", 3) as process:
        wait_until(lambda: process.poll() or any(file.stat().st_size for file in out.iterdir()))
        os.kill(server.pid, signal.SIGSTOP)
        try:
            assert "--timeout" in process.communicate(timeout=30)[1]
        finally:
            os.kill(server.pid, signal.SIGCONT)
    assert time.monotonic() - start < 6
    assert process.returncode == 1
    assert os.listdir(out) == []


def test_a_replica_that_misses_a_name_is_reported(bin_dir, start_server, tmp_path):
    servers = [start_server(), start_server()]
    run = Runner(bin_dir, target_of(servers), tmp_path)
    assert run("put", SLABS[:8], "--name", "head").stderr == run("list").stderr == ""
    with paused(servers[1]):
        said = run("put", -SLABS[:8], "--name", "head").stderr
    assert "1 of the target's replicas did not answer" in said
    assert "the replicas have 2 versions of 'head'" in run("list").stderr
