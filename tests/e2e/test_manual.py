"""The README, and the pages about the server, are true. Each client's tests run its own page."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from harness import ROOT, Certificates
from markdown import code_blocks
from model_folder import write_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_python(code, server):
    env = {**os.environ, "PYTHONPATH": ROOT / "client/python", "WARPLINE_TARGET": server.target}
    code = code.replace("127.0.0.1:50051", server.target)
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)


def test_the_readme_example_prints_what_it_shows(start_server):
    (code,), (output,) = code_blocks("README.md", "python"), code_blocks("README.md", "text")
    assert run_python(code, start_server()) == output


def test_the_api_example_prints_what_its_comments_say(start_server):
    (code,) = code_blocks("docs/api.md", "python")
    assert run_python(code, start_server()).splitlines() == re.findall(r"  # (.*)", code)


def test_the_server_commands_start(start_server, tmp_path, monkeypatch):
    Certificates(tmp_path)
    write_model(tmp_path / "Qwen3-8B")
    monkeypatch.chdir(tmp_path)
    for command in code_blocks("docs/operations.md", "sh"):
        flags = shlex.split(re.sub(r"[\d.]+:\d+", "127.0.0.1:0", command))[1:]
        assert start_server(*flags).get("/readyz")[0] == 200


def test_the_operations_page_has_every_flag_and_metric(server, bin_dir):
    page = (ROOT / "docs/operations.md").read_text()
    usage = subprocess.check_output([bin_dir / "warpline-server", "--help"], text=True)
    flag, metric = r"(?<![-\w])--[a-z][a-z-]+", r"warpline_\w+"
    assert set(re.findall(flag, page)) == set(re.findall(flag, usage)) - {"--version"}
    served = re.findall(f"# TYPE ({metric})", server.get("/metrics")[1])
    assert set(re.findall(metric, page)) == set(served)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
            ]
