"""The examples in docs/clients.md that use only the proto and stock tooling."""

import json
import os
import shutil
import subprocess

import pytest
from harness import ROOT
from markdown import code_blocks


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def run_block(program, server, scratch):
    """Runs the shell block that uses `program`, and returns what it prints."""
    [block] = [block for block in code_blocks("docs/clients.md", "sh") if f"{program} " in block]
    return subprocess.check_output(
        ["bash", "-euc", block.replace("127.0.0.1:50051", server.target)],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(scratch)},
        text=True,
        timeout=60,
    )


@needs("grpcurl")
def test_grpcurl_through_reflection(server, tmp_path):
    description, brace, reply = run_block("grpcurl", server, tmp_path).partition("\n{")
    assert "rpc Gemm" in description
    assert json.loads(brace + reply)["tokens"] == ["1"]


@needs("ruby")
def test_ruby(server, tmp_path):
    [shown] = code_blocks("docs/clients.md", "text")
    assert run_block("ruby", server, tmp_path).strip() == shown.strip()


@needs("buf")
def test_buf_lint():
    lint = ["buf", "lint"]
    done = subprocess.run(lint, cwd=ROOT / "proto", capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
