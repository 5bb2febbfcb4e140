"""The Python package as users get it: installed, typed, and doing what its page says."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from harness import ROOT
from markdown import code_blocks

PACKAGE = ROOT / "client/python"
PROJECT = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]


def run(*command, **options):
    done = subprocess.run(command, text=True, capture_output=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def manual(target="127.0.0.1:0"):
    """The page's snippets as one program."""
    program = "\n".join(code_blocks("docs/python.md", "python"))
    assert program.count("Client(") == program.count('Client("127.0.0.1:50051")') > 0
    return program.replace("127.0.0.1:50051", target)


def test_the_stubs_are_in_step_with_the_proto(tmp_path):
    if "libprotoc 3.21." not in run("protoc", "--version"):
        pytest.skip("the stubs are generated with protoc 3.21")
    run(PACKAGE / "generate.sh", tmp_path)
    fresh = list(tmp_path.glob("warpline/v1/*"))
    assert len(fresh) == 3
    for path in fresh:
        committed = PACKAGE / path.relative_to(tmp_path)
        assert committed.read_text() == path.read_text(), "run client/python/generate.sh"


def test_the_version_is_the_projects():
    assert (
        f"project(warpline VERSION {PROJECT['version']} " in (ROOT / "CMakeLists.txt").read_text()
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_with_no_compiler_and_runs_its_manual(source, server, tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    checkout = tmp_path / "checkout"
    shutil.copytree(PACKAGE, checkout / "client/python")

    def pip(command, *arguments):
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        run(sys.executable, "-m", "pip", command, *offline, *arguments, env={"PATH": str(tools)})

    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, checkout / "client/python")
        [requirement] = tmp_path.glob("warpline-*-py3-none-any.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *command)
        requirement = f"git+{checkout.as_uri()}#subdirectory=client/python"
    site = tmp_path / "site"
    pip("install", "--target", site, requirement)

    assert (site / "warpline/py.typed").exists()
    program = manual(server.target) + "\nprint(warpline.__file__)"
    output = run(sys.executable, "-c", program, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert Path(output.strip()).is_relative_to(site)


def test_it_works_beside_tritonclient(server):
    python = ROOT / ".venv-triton/bin/python"
    if not python.exists():
        pytest.skip("no .venv-triton; ./dev test makes it")
    program = f"import tritonclient.grpc\n{manual(server.target)}\nprint('done')"
    assert run(python, "-c", program, env={"PYTHONPATH": str(PACKAGE)}) == "done\n"


@pytest.mark.long
def test_it_works_with_its_oldest_dependencies(bin_dir, tmp_path):
    if sys.version_info >= (3, 12):
        pytest.skip("those releases have no wheels for this Python")
    venv.create(tmp_path, with_pip=True)
    oldest = [re.sub(">=", "==", requirement) for requirement in PROJECT["dependencies"]]
    needed = ["--requirement", ROOT / "tests/requirements.txt"]
    run(tmp_path / "bin/pip", "install", "--only-binary", ":all:", *oldest, *needed)
    folder = Path(__file__).parent
    topics = ("", "_connections", "_faults", "_heads", "_lines", "_options", "_scores", "_shared")
    suites = [folder / f"test_python{topic}.py" for topic in topics]
    suites += [*folder.glob("test_scenarios*.py"), "-k", "not cpp"]
    environment = {**os.environ, "WARPLINE_BIN": str(bin_dir)}
    assert " passed" in run(tmp_path / "bin/pytest", "-q", *suites, env=environment, cwd=ROOT)
