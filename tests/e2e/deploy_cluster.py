"""A real Kubernetes control plane on loopback. Its nodes are records, with no kubelet."""

import contextlib
import json
import os
import secrets
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request

from deploy_manifests import require, run
from harness import Certificates, wait_until

PODS = "/api/v1/namespaces/warpline/pods"
APPS = "/apis/apps/v1/namespaces/warpline"
DEPLOYMENT = f"{APPS}/deployments/warpline"
# Each kind of node: its processor, and its GPUs' compute capability and name as a resource.
NODES = {
    "cpu": ("amd64", None, None),
    "cpu-arm": ("arm64", None, None),
    "t4": ("amd64", "7", "gpu"),
    "a100": ("amd64", "8", "gpu"),
    "a100-mig": ("amd64", "8", "mig-1g.10gb"),
    "h100": ("amd64", "9", "gpu"),
    "h100-mig": ("amd64", "9", "mig-1g.10gb"),
    "gh200": ("arm64", "9", "gpu"),
    "b200": ("amd64", "10", "gpu"),
    "gb200": ("arm64", "10", "gpu"),
    "rtx5090": ("amd64", "12", "gpu"),
}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def eventually(condition):
    """Like wait_until, at a pace that leaves the control plane some processor time."""
    return wait_until(lambda: condition() or time.sleep(0.1), seconds=180)


class Cluster(contextlib.ExitStack):
    def start(self, folder):
        require("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
        self._folder = folder
        self._processes = {}
        self._token = secrets.token_hex()
        tls = Certificates(folder)
        etcd, peer, port = free_ports(3)
        self._url = f"https://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=trusting(tls.ca)),
        )
        self.env = {**os.environ, "KUBECONFIG": str(self._write_config(tls.ca))}
        self.env["KUBECACHEDIR"] = str(folder / "cache")
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")

        self._spawn(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls=http://127.0.0.1:{etcd}",
            f"--advertise-client-urls=http://127.0.0.1:{etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={tls.server_cert}",
            f"--tls-private-key-file={tls.server_key}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-issuer={self._url}",
            f"--service-account-key-file={tls.server_cert}",
            f"--service-account-signing-key-file={tls.server_key}",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition,ServiceAccount",
        )
        eventually(self._ready)
        common = [
            f"--kubeconfig={self.env['KUBECONFIG']}",
            "--secure-port=0",
            "--leader-elect=false",
        ]
        self._spawn("kube-scheduler", *common)
        controllers = "--controllers=deployment,replicaset,disruption,job"
        self._spawn("kube-controller-manager", *common, controllers)

    def api(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        with self._opener.open(request, timeout=60) as reply:
            return json.load(reply)

    def apply(self, manifests):
        strict = ["--validate=strict", "--warnings-as-errors"]
        return run("kubectl", "apply", "-f", "-", *strict, input=manifests, env=self.env)

    def add_node(self, kind, gpus=8):
        """One of NODES, with the labels and the taint that such nodes have."""
        processor, compute_major, resource = NODES[kind]
        room = {"cpu": "64", "memory": "512Gi", "pods": "110"}
        labels = {"kubernetes.io/arch": processor}
        node = {"metadata": {"name": kind, "labels": labels}}
        node["status"] = {"capacity": room, "allocatable": room}
        if resource:
            room[f"nvidia.com/{resource}"] = str(gpus)
            labels["nvidia.com/gpu.compute.major"] = compute_major
            node["spec"] = {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}
        self.api("POST", "/api/v1/nodes", node)

    def pods(self):
        return self.api("GET", PODS)["items"]

    def report(self, pod, phase):
        """Says, as its kubelet would, that a pod has ended or has long been ready."""
        ready = {"type": "Ready", "status": str(phase == "Running")}
        ready["lastTransitionTime"] = "2020-01-01T00:00:00Z"
        status = {"phase": phase, "conditions": [ready]}
        self.api("PATCH", f"{PODS}/{pod['metadata']['name']}/status", {"status": status})

    def settle(self):
        """Pretends that pods with a node have started, and that deleted ones have stopped."""
        for pod in self.pods():
            if "deletionTimestamp" in pod["metadata"]:
                self.api("DELETE", f"{PODS}/{pod['metadata']['name']}?gracePeriodSeconds=0")
            elif "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
                self.report(pod, "Running")

    def rolled_out(self, replicas):
        deployment = self.api("GET", DEPLOYMENT)
        status = deployment["status"]
        counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")]
        seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
        return seen and counts == [replicas] * 3

    def clear(self):
        """Removes the pods and nodes that a test has left."""
        if self.api("GET", f"{APPS}/deployments")["items"]:
            self.api("PATCH", DEPLOYMENT, {"spec": {"replicas": 0}})
            eventually(lambda: self.rolled_out(0))
        for path in (f"{APPS}/deployments", f"{APPS}/replicasets", PODS, "/api/v1/nodes"):
            self.api("DELETE", path + "?gracePeriodSeconds=0")

    def _write_config(self, ca):
        server = {"server": self._url, "certificate-authority": str(ca)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self._folder / "kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def _spawn(self, program, *options):
        with open(self._folder / f"{program}.log", "w") as log:
            process = subprocess.Popen([program, *options], stdout=log, stderr=log)
        self._processes[program] = self.enter_context(process)
        self.callback(process.kill)

    def _ready(self):
        for program, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{program}.log").read_text()
        with contextlib.suppress(urllib.error.URLError):
            return self.api("GET", "/api/v1/namespaces/default")


def trusting(ca):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(ca)
    return context
