"""Renders the Kubernetes manifests, and reads them as a kubelet would."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml
from harness import ROOT
from markdown import code_blocks

K8S = ROOT / "deploy/k8s"
OVERLAYS = ("any-gpu", "b200", "hopper", "cpu")
COMPONENTS = ("preload", "runtime-class", "monitoring", "autoscaling")


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not on PATH: {', '.join(missing)}; see docs/deployment.md")


def run(*command, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@functools.cache
def render_site(kustomization):
    """Renders a kustomization that lies in a folder beside deploy/."""
    require("kubectl")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(K8S, Path(folder, "deploy/k8s"))
        site = Path(folder, "site")
        site.mkdir()
        (site / "kustomization.yaml").write_text(kustomization)
        return run("kubectl", "kustomize", site)


def render(overlay, *components):
    kustomization = {
        "resources": [f"../deploy/k8s/overlays/{overlay}"],
        "components": [f"../deploy/k8s/components/{name}" for name in components],
    }
    return render_site(yaml.safe_dump(kustomization))


def render_example():
    (kustomization,) = code_blocks("docs/deployment.md", "yaml")
    return render_site(kustomization)


def objects(kind, manifests):
    return [one for one in yaml.safe_load_all(manifests) if one["kind"] == kind]


def pod_spec(manifests):
    (deployment,) = objects("Deployment", manifests)
    return deployment["spec"]["template"]["spec"]


def environment(container, pod_ip):
    fields = {"status.podIP": pod_ip}
    return {
        one["name"]: one.get("value") or fields[one["valueFrom"]["fieldRef"]["fieldPath"]]
        for one in container["env"]
    }


def arguments(container, pod_ip):
    variables = environment(container, pod_ip)
    return [
        re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], argument)
        for argument in container.get("args", [])
    ]


def flags(container):
    return dict(argument.split("=", 1) for argument in arguments(container, "127.0.0.1"))


def port_number(container, name):
    return {port["name"]: port["containerPort"] for port in container["ports"]}[name]
