"""Builds deploy/Dockerfile with no registry: a debootstrap root stands in for each base image."""

import json
import os
import re
import shutil
import ssl
from pathlib import Path

import pytest
from deploy_manifests import require, run
from harness import ROOT

pytestmark = pytest.mark.long

BASE = "localhost/base"
MICROMAMBA = "localhost/micromamba"
TRUSTED = "/run/trusted.pem"
CORE_JOBS = """
set -e
coproc { exec warpline-server --backend cpu --listen unix:/tmp/socket; }
trap "kill $COPROC_PID" EXIT
read -u "${COPROC[0]}"
warpline verify --target unix:/tmp/socket
echo verified as "$(id -u)"
"""


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    require("buildah", "ccache", "debootstrap", "micromamba")
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    folder = tmp_path_factory.mktemp("images")
    store = ["--root", folder / "store", "--runroot", folder / "run", "--storage-driver", "vfs"]

    def buildah(*args):
        return run("buildah", *store, *args, env={**os.environ, "BUILDAH_ISOLATION": "chroot"})

    base = buildah("from", "scratch").strip()
    root = Path(buildah("mount", base).strip())
    run("debootstrap", "--variant=minbase", "bookworm", root)
    # So that the build can share this machine's compiler cache.
    cache = ["CCACHE_DIR=/mnt", "CCACHE_BASEDIR=/src", "CCACHE_NOHASHDIR=1"]
    cache += [f"LANG={os.environ['LANG']}"] if "LANG" in os.environ else []  # Part of its keys.
    buildah("config", *(f"--env={setting}" for setting in cache), base)
    buildah("config", f"--env=MAMBA_SSL_VERIFY={TRUSTED}", base)
    buildah("commit", base, BASE)
    shutil.copy(shutil.which("micromamba"), root / "bin")
    buildah("commit", "--rm", base, MICROMAMBA)
    yield buildah
    shutil.rmtree(folder)


def build(buildah, variant, *options):
    """A container of the new image."""
    cache = Path(run("ccache", "--get-config", "cache_dir").strip())
    cache.mkdir(parents=True, exist_ok=True)
    bases = ("CPU_BASE", "CUDA_BUILD_BASE", "CUDA_RUN_BASE")
    options += (*(f"--build-arg={name}={BASE}" for name in bases), f"--volume={cache}:/mnt")
    options += (f"--build-arg=MICROMAMBA_BASE={MICROMAMBA}",)
    # Downloads trust the authorities that this machine does, which a mirror may need.
    trusted = ssl.get_default_verify_paths().cafile
    options += (f"--volume={trusted}:{TRUSTED}:ro",)
    options += (f"--build-arg=VARIANT={variant}", "--pull-never", f"--tag={variant}")
    buildah("build", *options, "--file", ROOT / "deploy/Dockerfile", ROOT)
    return buildah("from", "--pull-never", variant).strip()


def check_image(buildah, container):
    """Returns what is in /usr/local/lib."""
    config = json.loads(buildah("inspect", container))["OCIv1"]["config"]
    assert config["Entrypoint"] == ["warpline-server"]
    assert "verified as 65532" in buildah("run", container, "bash", "-c", CORE_JOBS)
    packages = buildah("run", container, "dpkg-query", "--show", "--showformat=${Package} ").split()
    assert not [name for name in packages if name.endswith("-dev") or name in ("cmake", "g++")]
    assert not [name for name in packages if re.match("lib(absl|grpc|protobuf)", name)]
    pinned = re.search("libgrpc=(.*)", (ROOT / "deploy/packages/grpc.txt").read_text())[1]
    libraries = buildah("run", container, "ldd", "/usr/local/bin/warpline-server")
    assert "/opt/grpc/lib/libgrpc++.so" in libraries
    assert f"libgrpc-{pinned}-" in buildah("run", container, "ls", "/opt/grpc/conda-meta")
    return sorted(buildah("run", container, "ls", "/usr/local/lib").split())


def test_the_cpu_image_runs_the_core_jobs(buildah):
    assert check_image(buildah, build(buildah, "cpu")) == []


def test_the_gpu_image_carries_its_cuda_libraries(buildah):
    toolkit = Path("/usr/local/cuda").resolve()
    if not (toolkit / "bin/nvcc").exists():
        pytest.skip("no CUDA toolkit in /usr/local/cuda")
    # The toolkit is there only during the build, and the container gets no GPU.
    container = build(buildah, "cuda", f"--volume={toolkit}:/usr/local/cuda:ro")
    libraries = [name.split(".so")[0] for name in check_image(buildah, container)]
    assert libraries == ["libcublasLt", "libcudart", "libnvrtc-builtins", "libnvrtc"]
    assert "libnvrtc.so.13 " in buildah("run", container, "/sbin/ldconfig", "--print-cache")
