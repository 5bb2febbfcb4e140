"""The manifests against a real API server, scheduler and controllers."""

import base64
import json
import re
import shutil
import subprocess
import urllib.error

import pytest
from deploy_cluster import DEPLOYMENT, NODES, PODS, Cluster, eventually
from deploy_manifests import COMPONENTS, K8S, OVERLAYS, pod_spec, render, render_example, run
from deploy_pods import Network
from harness import ROOT
from markdown import code_blocks


def stand_in(kind):
    """A Prometheus Operator type, without its schema."""
    plural = kind.lower() + "s"
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True}
    return {
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**version, "schema": {"openAPIV3Schema": anything}}],
        },
    }


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with Cluster() as cluster:
        cluster.start(tmp_path_factory.mktemp("cluster"))
        for kind in ("PodMonitor", "PrometheusRule"):
            types = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
            cluster.api("POST", types, stand_in(kind))
        nvidia = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        cluster.api("POST", "/apis/node.k8s.io/v1/runtimeclasses", nvidia)
        yield cluster


@pytest.fixture
def cluster(control_plane):
    yield control_plane
    control_plane.clear()


def test_the_manual_leads_from_an_empty_cluster_to_a_first_call(cluster, bin_dir, tmp_path):
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    script = "".join(code_blocks("docs/deployment.md", "sh"))
    # These need a container engine or a kubelet.
    script = re.sub(r"(?m)^(docker|kubectl .*logs) .*$", "", script)
    script = script.replace("overlays/b200", "overlays/cpu")
    cluster.add_node("cpu")
    cluster.api("POST", "/api/v1/namespaces", {"metadata": {"name": "my-app"}})
    finished = []

    def mount(name):
        (tmp_path / name).mkdir()
        secret = cluster.api("GET", f"/api/v1/namespaces/warpline/secrets/{name}")
        for file, data in secret["data"].items():
            (tmp_path / name / file).write_bytes(base64.b64decode(data))
        return {name: tmp_path / name}

    def act_as_kubelet():
        for pod in cluster.pods():
            spec = pod["spec"]
            if "nodeName" not in spec or pod["status"]["phase"] != "Pending":
                continue
            assert f"IMAGE={spec['containers'][0]['image']}\n" in script
            running = network.start(spec, mount(spec["volumes"][0]["secret"]["secretName"]))
            if spec["restartPolicy"] == "Always":
                running.await_probes()
                cluster.report(pod, "Running")
            else:
                assert running.wait() == 0, running.log()
                finished.append(spec["containers"][0]["command"])
                cluster.report(pod, "Succeeded")

    with Network(bin_dir, tmp_path) as network:
        shell = subprocess.Popen(["bash", "-euxc", script], cwd=tmp_path, env=cluster.env)
        network.enter_context(shell)
        network.callback(shell.kill)
        eventually(lambda: act_as_kubelet() or shell.poll() is not None)
    assert shell.returncode == 0
    assert finished == [["warpline", "verify"]]
    labels = cluster.api("GET", "/api/v1/namespaces/my-app")["metadata"]["labels"]
    policy = cluster.api("GET", "/apis/networking.k8s.io/v1/networkpolicies")["items"][0]
    wanted = policy["spec"]["ingress"][0]["from"][1]["namespaceSelector"]["matchLabels"]
    assert wanted.items() <= labels.items()


@pytest.mark.parametrize(
    ("site", "right"),
    [
        ("b200", "b200"),
        ("b200 arm64", "gb200"),
        ("hopper", "h100"),
        ("hopper mig", "h100-mig"),
        ("any-gpu", "a100 h100 b200 rtx5090"),
        ("cpu", "cpu"),
    ],
)
def test_pods_wait_for_the_right_kind_of_node(cluster, site, right):
    right = right.split()
    wrong = NODES.keys() - right
    for kind in wrong:
        cluster.add_node(kind)
    cluster.apply(render(*site.split()))

    def refused():
        verdicts = [json.dumps(pod["status"]) for pod in cluster.pods()]
        return sum(f"0/{len(wrong)} nodes are available" in one for one in verdicts) == 2

    eventually(refused)
    # With one GPU each, every right node has to take a pod.
    for kind in right:
        cluster.add_node(kind, gpus=1)
    cluster.api("PATCH", f"{DEPLOYMENT}/scale", {"spec": {"replicas": 4}})
    eventually(lambda: {pod["spec"].get("nodeName") for pod in cluster.pods()} - {None} == {*right})


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_pods_with_every_component_are_admitted(cluster, overlay):
    cluster.apply(render(overlay, *COMPONENTS))
    pod = eventually(cluster.pods)[0]
    assert pod["spec"]["runtimeClassName"] == "nvidia"


def test_a_pod_with_its_own_caller_is_admitted(cluster):
    cluster.apply(render("hopper", "preload", "same-pod", "monitoring"))
    pod = eventually(cluster.pods)[0]
    assert [one["name"] for one in pod["spec"]["containers"]] == ["server", "caller"]


def test_the_namespace_refuses_a_pod_that_is_not_restricted(cluster):
    cluster.apply((K8S / "base/namespace.yaml").read_text())
    spec = pod_spec(render("b200"))
    del spec["securityContext"]["seccompProfile"]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        cluster.api("POST", PODS, {"metadata": {"name": "lax"}, "spec": spec})
    assert "violates PodSecurity" in refusal.value.read().decode()


@pytest.fixture
def full_cluster(cluster):
    """Two ready replicas, on the only two GPUs."""
    cluster.add_node("b200", gpus=2)
    cluster.apply(render("b200"))
    eventually(lambda: cluster.settle() or cluster.rolled_out(2))
    return cluster


def test_a_rollout_needs_no_spare_gpu_and_keeps_a_replica_ready(full_cluster):
    cluster = full_cluster
    old = {pod["metadata"]["name"] for pod in cluster.pods()}
    run("kubectl", "-n", "warpline", "rollout", "restart", "deployment/warpline", env=cluster.env)

    def finished():
        staying = [pod for pod in cluster.pods() if "deletionTimestamp" not in pod["metadata"]]
        assert any(pod["status"]["phase"] == "Running" for pod in staying)
        cluster.settle()
        return cluster.rolled_out(2)

    eventually(finished)
    cluster.settle()
    assert old.isdisjoint(pod["metadata"]["name"] for pod in cluster.pods())


def test_a_node_drain_cannot_take_both_replicas(full_cluster):
    cluster = full_cluster
    budget = "/apis/policy/v1/namespaces/warpline/poddisruptionbudgets/warpline"
    eventually(lambda: cluster.api("GET", budget)["status"]["currentHealthy"] == 2)

    def evict(pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        cluster.api("POST", f"{PODS}/{name}/eviction", eviction)

    first, second = cluster.pods()
    evict(first)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        evict(second)
    assert "disruption budget" in refusal.value.read().decode()


def test_applying_again_keeps_the_autoscalers_choice(cluster):
    cluster.apply(render_example())
    cluster.api("PATCH", f"{DEPLOYMENT}/scale", {"spec": {"replicas": 3}})
    cluster.apply(render_example())
    assert cluster.api("GET", DEPLOYMENT)["spec"]["replicas"] == 3
