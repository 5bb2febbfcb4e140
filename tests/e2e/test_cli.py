"""What all commands share, the store, verify and bench, and the examples in docs/cli.md."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from cli_runner import Runner
from harness import ROOT
from markdown import code_blocks

COMMANDS = ["info", "list", "delete", "put", "gemm", "sample", "score", "top", "verify", "bench"]
MANUAL = (ROOT / "docs/cli.md").read_text()
WEIGHTS = np.arange(12, dtype=np.float16).reshape(3, 4)


@pytest.fixture
def run(bin_dir, server, tmp_path):
    return Runner(bin_dir, server.target, tmp_path)


def test_help_has_examples_and_the_manual_has_every_flag(run):
    for command in ([], *([name] for name in COMMANDS)):
        text = run(*command, "--help").stdout
        assert " ".join(["warpline", *command]) in text.partition("Examples:")[2]
        for flag in set(re.findall(r"--[a-z][a-z0-9-]*", text)) - {"--version"}:
            assert re.search(rf"{flag}\b", MANUAL), flag


def test_version_and_info(run):
    info = dict(line.split(maxsplit=1) for line in run("info").stdout.splitlines())
    assert run("--version").stdout == f"warpline {info['version']}\n"
    assert info["backend"] in ("cpu", "cuda")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Subcommands"),
        (["smaple"], "smaple"),
        (["sample"], "--probs"),
        (["sample", "--logit", "l"], "`--logit l`"),
        (["sample", "--logits", "l", "--topk", "5"], "`--topk 5`"),
        (["info", "--timeout", "5s"], "expected a number"),
        (["sample", "--probs", "p", "--logits", "l"], "Exactly 1"),
        (["sample", "--hidden", "h"], "--weights"),
        (["sample", "--probs", "p", "--seed", ""], "--seed"),
        (["gemm", "--a", "a", "--b", "b"], "--out"),
        (["info", "--timeout", "nan"], "--timeout"),
        (["info", "--tls-cert", "c"], "--tls-key"),
        (["info", "--timeout", "0x10"], "expected a number"),
        (["info", "--connections", "0x10"], "decimal"),
        (["bench", "--count", "1e3"], "decimal"),
        (["sample", "--probs", "p", "--first-row", "-1"], "expected 0 to"),
        (["sample", "--seed=", "--probs", "p"], "--seed: is empty"),
        (["sample", "--logits", "l", "--allowed-ids", "1", "--allowed-tokens", "2"], "excludes"),
        (["score", "--logits", "l"], "--tokens is required"),
        (["score", "--logits", "l", "--tokens", "t", "--seed", "1"], "`--seed 1`"),
        (["sample", "--logits", "l", "--logprobs-mode", "raw_logits"], "{raw,processed}"),
        (["sample", "--logits", "l", "--kept", "1025"], "expected 0 to 1024"),
        (["top", "--weights", "w"], "--hidden"),
        (["top", "--hidden", "h", "--weights", "w", "--n", "0"], "expected 1 to 1024"),
        (["top", "--hidden", "h", "--weights", "w", "--top-k", "5"], "`--top-k 5`"),
        (["bench", "--callers", "0"], "expected 1 to 4096"),
    ],
)
def test_wrong_flags(run, words, cause):
    assert cause in run.error(*words, status=2)


def test_bench_does_not_pretend_to_share_memory_over_tcp(run):
    assert "unix:PATH" in run.error("bench", "--job", "probs", "--shared")


def test_an_unreachable_server_says_what_to_change(run, tmp_path):
    target = f"unix:{tmp_path}/nobody"
    for words in (["--target", target, "info"], ["info", "--target", target]):
        message = run.error(*words)
        assert all(part in message for part in (target, "warpline-server", "WARPLINE_TARGET"))
    assert "HOST:PORT" in run.error("info", "--target", "http://" + run.env["WARPLINE_TARGET"])


def test_mutual_tls(bin_dir, start_server, certificates, tmp_path):
    run = Runner(bin_dir, start_server(*certificates.server_flags).target, tmp_path)
    trust = ("--tls-ca", certificates.ca)
    identity = ("--tls-cert", certificates.client_cert, "--tls-key", certificates.client_key)
    assert "add --tls-ca" in run.error("info")
    assert "--tls-cert" in run.error("info", *trust)
    assert "--tls-ca" in run.error("info", "--tls", *identity)
    assert "--tls-server-name" in run.error("info", *trust, *identity, "--tls-server-name", "other")
    assert run.tokens("--logits", WEIGHTS, "--top-k", 1, *trust, *identity) == [3, 3, 3]
    run.env |= {
        "WARPLINE_TLS_CA": str(certificates.ca),
        "WARPLINE_TLS_CERT": str(certificates.client_cert),
        "WARPLINE_TLS_KEY": str(certificates.client_key),
        "WARPLINE_TLS_SERVER_NAME": "localhost",
    }
    assert "replica" in run("info").stdout


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        ("20200101", "20200102", "expired at 2020-01-02"),
        ("20990101", "20990102", "not valid until 2099"),
    ],
)
def test_a_certificate_that_is_out_of_date_is_named(
    bin_dir, start_server, certificates, tmp_path, start, end, cause
):
    (tmp_path / "index").touch()
    (tmp_path / "ca.conf").write_text(
        "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\n"
        "default_md=sha256\npolicy=any\n[any]\ncommonName=supplied\n"
    )
    key = certificates.client_key
    request = ["req", "-new", "-key", key, "-subj", "/CN=client", "-out", "csr"]
    sign = ["ca", "-batch", "-config", "ca.conf", "-in", "csr", "-out", "dated.crt"]
    sign += ["-cert", certificates.ca, "-keyfile", certificates.ca.with_suffix(".key")]
    sign += ["-startdate", f"{start}000000Z", "-enddate", f"{end}000000Z"]
    for words in (request, sign):
        subprocess.run(["openssl", *words], cwd=tmp_path, check=True, capture_output=True)
    run = Runner(bin_dir, start_server(*certificates.server_flags).target, tmp_path)
    message = run.error(
        "info", "--tls-ca", certificates.ca, "--tls-cert", "dated.crt", "--tls-key", key
    )
    assert "certificate dated.crt" in message
    assert cause in message


def test_a_proxy_is_not_used_for_loopback(run, server):
    port = server.target.rpartition(":")[2]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        run.env = {key: value for key, value in run.env.items() if "proxy" not in key.lower()}
        run.env |= dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy)
        for host in ("127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1"):
            assert "replica" in run("info", "--target", f"{host}:{port}").stdout


def test_logits_given_as_probabilities(run):
    assert "are these logits?" in run.error("sample", "--probs", -WEIGHTS)


def test_timeout(run, start_server):
    frozen = start_server()
    os.kill(frozen.pid, signal.SIGSTOP)
    try:
        assert "--timeout" in run.error("info", "--target", frozen.target, "--timeout", 0.2)
    finally:
        os.kill(frozen.pid, signal.SIGCONT)


def test_a_result_that_cannot_be_printed_is_a_failure(run):
    with open("/dev/full", "w") as full:
        assert "standard output" in run("info", stdout=full, status=1).stderr


def test_store(bin_dir, start_server, tmp_path):
    np.save(tmp_path / "head.npy", WEIGHTS)
    run = Runner(bin_dir, start_server("--preload", f"head={tmp_path}/head.npy").target, tmp_path)
    preloaded, *description = run("list").stdout.split("\t")
    assert description[:3] == ["f16 [3, 4]", "24 B", "head"]
    assert run.tokens("--hidden", WEIGHTS[0], "--weights", "head", "--top-k", 1) == [2]
    assert "f16 [3, 4]  head" in run.error("sample", "--hidden", WEIGHTS, "--weights", "haed")
    assert "preloaded" in run.error("delete", preloaded)

    uploaded = run.put(WEIGHTS.T)
    assert f"{uploaded}\tf16 [4, 3]" in run("list").stdout
    run("delete", uploaded)
    assert uploaded in run.error("delete", uploaded)
    run.gemm("--a", WEIGHTS, "--b", -WEIGHTS)
    assert [line.split()[0] for line in run("list").stdout.splitlines()] == [preloaded]


@pytest.mark.parametrize("words", [["put"], ["sample", "--logits"]])
def test_progress_shows_on_a_terminal(run, words):
    screen, terminal = pty.openpty()
    result = run(*words, WEIGHTS, stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
        while chunk := reader.read(4096):
            shown += chunk
    assert re.search(rb"\[#+\] 100%[^\r]*\r\x1b\[K", shown)
    assert "%" not in result.stdout


def test_memory_does_not_grow_with_the_file(run, tmp_path):
    rows = 1000  # 513 MB of zeros, which take no room on disk.
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, (rows, 128256))
    with open(tmp_path / "out.txt", "w") as out:
        assert run.peak_bytes("sample", "--logits", "big.npy", "--top-k", 1, stdout=out) < 250 << 20
    assert (tmp_path / "out.txt").read_text() == "0\n" * rows


@pytest.mark.parametrize(
    ("job", "call_bytes"),
    [
        ("probs", 816),
        ("hidden", 80),
        ("score", 80),
        ("top", 864),
        ("gemm", 160),
        ("gemm-inline", 928),
    ],
)
def test_bench_jobs(run, job, call_bytes):
    sizes = ("--rows", 2, "--vocab", 100, "--n", 24, "--k", 16)
    report = json.loads(
        run("bench", "--job", job, *sizes, "--callers", 3, "--count", 50, "--json").stdout
    )
    assert (report["calls"], report["errors"]) == (50, 0)
    assert report["rows_per_s"] == pytest.approx(100 / report["seconds"])
    assert report["bytes_per_s"] == pytest.approx(call_bytes * report["calls_per_s"])
    latency, split = report["latency_us"], report["split_us"]
    assert 0 < latency["p50"] <= latency["p99"] <= latency["p999"] <= latency["max"]
    assert split["kernel"] > 0
    assert split["wire"] > 0


def test_bench_keeps_to_its_rate(run):
    words = ("bench", "--job", "gemm", "--weights", run.put(WEIGHTS), "--rate", 100, "--count", 20)
    assert json.loads(run(*words, "--json").stdout)["calls_per_s"] <= 100
    table = run(*words).stdout
    assert all(part in table for part in ("[1, 4] in, N = 3", "20 in", "p99.9", "kernel"))


def test_the_manual_runs(run, tmp_path):
    def output(*shell):
        return subprocess.check_output(shell, cwd=tmp_path, env=run.env, text=True)

    output(sys.executable, "-c", *code_blocks("docs/cli.md", "python"))
    outputs = [output("bash", "-ec", code) for code in code_blocks("docs/cli.md", "sh")]
    assert np.load(tmp_path / "c.npy").shape == (4, 5120)

    (verified,) = (text for text in outputs if "All results are right" in text)
    jobs = re.findall(r"^(top-k sample|score|top|gemm M=\d+ N=\d+) .* ok: ", verified, re.MULTILINE)
    assert {"top-k sample", "score", "top", "gemm M=1 N=4096", "gemm M=972 N=5120"} <= set(jobs)
    assert len(jobs) == (9 if " on cuda " in verified else 7)
