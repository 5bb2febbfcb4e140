"""Warpline as other projects get it: installed, packaged, or fetched from git."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "client/examples/cpp"
EXAMPLE_OUTPUT = "token 1234\nlogits 2 3 5\ngreedy token 2\n"

FETCHING_PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(next_token CXX)
include(FetchContent)
FetchContent_Declare(warpline GIT_REPOSITORY {url} GIT_TAG main)
FetchContent_MakeAvailable(warpline)
add_executable(next_token next_token.cc)
target_link_libraries(next_token PRIVATE warpline::client)
"""


def run(*command, cwd):
    done = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_example(project, *flags):
    launcher = "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"
    run("cmake", "-S.", "-Bbuild", "-GNinja", launcher, *flags, cwd=project)
    run("cmake", "--build", "build", "--parallel", os.cpu_count(), cwd=project)
    return project / "build/next_token"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def prefix(bin_dir, tmp_path_factory):
    """An installation that was moved afterwards, so that it cannot depend on its own path."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", bin_dir.parent, "--prefix", folder / "first", cwd=folder)
    return (folder / "first").rename(folder / "prefix")


def test_the_installed_package_runs_the_main_job(prefix, bin_dir, tmp_path):
    project = shutil.copytree(EXAMPLE, tmp_path / "project")
    # A build on another gRPC than the system's was told where that is.
    cache = (bin_dir.parent / "CMakeCache.txt").read_text()
    grpc = re.findall("^CMAKE_PREFIX_PATH:.*=(.+)", cache, re.MULTILINE)
    example = build_example(project, "-DCMAKE_PREFIX_PATH=" + ";".join([str(prefix), *grpc]))
    rules = (project / "build/build.ninja").read_text()
    assert str(ROOT) not in (rules.replace(grpc[0], "") if grpc else rules)

    command = [prefix / "bin/warpline-server", "--backend", "cpu", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            target = server.stdout.readline().split()[-1]
            assert run(example, target, cwd=tmp_path) == EXAMPLE_OUTPUT
            assert "cpu" in run(prefix / "bin/warpline", "info", "--target", target, cwd=tmp_path)
        finally:
            server.terminate()


def test_the_installed_proto_compiles(prefix, tmp_path):
    protos = prefix / "share/warpline/proto"
    run("protoc", f"-I{protos}", "--python_out=.", "warpline/v1/warpline.proto", cwd=tmp_path)
    assert files_in(tmp_path) == {"warpline/v1/warpline_pb2.py"}


@pytest.mark.parametrize("generator", ["TGZ", pytest.param("DEB", marks=pytest.mark.long)])
def test_a_package_holds_what_is_installed(generator, prefix, bin_dir, server, tmp_path):
    config = bin_dir.parent / "CPackConfig.cmake"
    run("cpack", "--config", config, "-G", generator, "-B", tmp_path, cwd=tmp_path)
    unpacked = tmp_path / "unpacked"
    if generator == "TGZ":
        shutil.unpack_archive(*tmp_path.glob("warpline*.tar.gz"), unpacked)
    else:
        (package,) = tmp_path.glob("warpline*.deb")
        assert "libgrpc++" in run("dpkg-deb", "--field", package, "Depends", cwd=tmp_path)
        run("dpkg-deb", "--extract", package, unpacked, cwd=tmp_path)
    (top,) = unpacked.iterdir()
    assert files_in(top) == files_in(prefix)
    assert "cpu" in run(top / "bin/warpline", "info", "--target", server.target, cwd=tmp_path)


@pytest.mark.long
def test_a_project_fetches_the_client_from_git_and_needs_no_cuda(server, tmp_path):
    # A repository of the tracked files as they are now, committed or not.
    origin = tmp_path / "origin"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (origin / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, origin / name)
    run("git", "init", "--initial-branch=main", cwd=origin)
    run("git", "add", ".", cwd=origin)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", *author, "commit", "--message=Snapshot", cwd=origin)

    project = shutil.copytree(EXAMPLE, tmp_path / "project")
    (project / "CMakeLists.txt").write_text(FETCHING_PROJECT.format(url=origin.as_uri()))
    example = build_example(project)
    assert "CUDA" not in (project / "build/CMakeCache.txt").read_text()
    assert run(example, server.target, cwd=tmp_path) == EXAMPLE_OUTPUT
