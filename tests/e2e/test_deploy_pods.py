"""The rendered containers and the documented certificates, with the real programs."""

import json
import math
import re
import shutil
import subprocess

import numpy as np
import pytest
import warpline
import yaml
from deploy_manifests import (
    K8S,
    OVERLAYS,
    flags,
    objects,
    pod_spec,
    port_number,
    render,
    render_example,
    run,
)
from deploy_pods import SERVICE, Network
from harness import ROOT, wait_until
from model_folder import write_model

MAKE_CERTIFICATES = ROOT / "deploy/make-certificates.sh"


@pytest.fixture
def sources(tmp_path):
    run(MAKE_CERTIFICATES, tmp_path / "certs")
    write_model(tmp_path / "weights")
    return {
        "warpline-server-tls": tmp_path / "certs/server",
        "warpline-client-tls": tmp_path / "certs/client",
        "warpline-weights": tmp_path / "weights",
    }


@pytest.fixture
def network(bin_dir, tmp_path):
    with Network(bin_dir, tmp_path) as network:
        yield network


def call(network, sources, *args, without=()):
    """Runs `warpline` in the verify Job's pod, less some of its environment."""
    spec = yaml.safe_load((K8S / "verify-job.yaml").read_text())["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    container["command"] = ["warpline", *args]
    container["env"] = [one for one in container["env"] if one["name"] not in without]
    pod = network.start(spec, sources)
    return pod.wait(), pod.log()


def test_the_container_serves_under_each_name_and_drains(network, sources):
    spec = pod_spec(render("cpu", "preload", "monitoring"))
    spec["containers"][0]["env"].append({"name": "GRPC_VERBOSITY", "value": "info"})
    server = network.start(spec, sources)
    server.await_probes()
    (service,) = objects("Service", render("cpu"))
    (port,) = service["spec"]["ports"]
    # A headless Service translates no ports.
    assert port["port"] == port_number(spec["containers"][0], port["targetPort"])
    for name in ("warpline", "warpline.warpline", "warpline.warpline.svc", SERVICE):
        code, output = call(network, sources, "list", f"--target=dns:///{name}:{port['port']}")
        assert (code, output.split("\t")[3]) == (0, "head"), output
    code, output = call(network, sources, "list", without=("WARPLINE_TLS_CERT", "WARPLINE_TLS_KEY"))
    assert code == 1, output
    assert "peer did not return a certificate" in server.log()
    (monitor,) = objects("PodMonitor", render("cpu", "monitoring"))
    (scrape,) = monitor["spec"]["podMetricsEndpoints"]
    assert server.get(scrape["port"], scrape["path"]) == 200

    server.terminate()
    assert wait_until(lambda: (status := server.probe("readiness")) != 200 and [status]) == [503]
    assert server.probe("liveness") == 200
    assert server.wait(spec["terminationGracePeriodSeconds"]) == 0


def test_a_caller_in_the_same_pod_uses_shared_memory(network):
    manifests = render("cpu", "same-pod")
    assert not objects("Service", manifests)
    spec = pod_spec(manifests)
    server, caller = spec["containers"]
    # A row of 513 KB can then arrive only through shared memory.
    server["args"] = [one for one in server["args"] if "max-message-bytes" not in one]
    server["args"].append("--max-message-bytes=128KiB")
    network.start(spec | {"containers": [server]}, {}).await_probes()
    caller["command"] = ["warpline", "bench", "--rows", "4", "--count", "3"]
    pod = network.start(spec | {"containers": [caller]}, {})
    assert pod.wait() == 0, pod.log()


def test_the_container_serves_on_an_ipv6_cluster(bin_dir, tmp_path, sources):
    with Network(bin_dir, tmp_path, pod_ip="::1") as network:
        if "::1" not in run(*network.enter, "ip", "address"):
            pytest.skip("this kernel has no IPv6")
        network.start(pod_spec(render("cpu")), sources).await_probes()
        code, output = call(network, sources, "info")
        assert code == 0, output


@pytest.mark.parametrize("overlay", ["any-gpu", "b200", "hopper"])
def test_a_gpu_container_without_a_gpu_fails_for_that_reason_alone(network, sources, overlay):
    spec = pod_spec(render(overlay))
    server = network.start(spec, sources)
    assert server.wait() == 1
    assert re.search("CUDA|no usable GPU", json.loads(server.log().splitlines()[-1])["error"])
    args = spec["containers"][0]["args"]
    args[args.index("--backend=cuda")] = "--backend=cpu"
    network.start(spec, sources).await_probes()


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_drain_fits_the_grace_period(overlay):
    spec = pod_spec(render(overlay))
    given = flags(spec["containers"][0])
    last_launches = 2
    drain = int(given["--drain-delay"]) + int(given["--drain-timeout"]) + last_launches
    assert drain < spec["terminationGracePeriodSeconds"]


def quantity(text):
    """A count, or a size such as "2GiB", "2 GiB" or "2Gi"."""
    number, unit = re.match(r"(\d+) ?([MG]i)?", text).groups()
    return int(number) << {None: 0, "Mi": 20, "Gi": 30}[unit]


def memory_bound(given):
    """What the formula in the manual gives for these flags."""
    manual = (ROOT / "docs/operations.md").read_text()
    row = rf"\| `{given['--backend']}` \| (\d+ .iB) \+ (\d+ .iB) a lane([^|]*)"
    fixed, lane, rest = re.search(row, manual).groups()
    values = {"base": quantity(fixed) + quantity(lane) * int(given["--lanes"])}
    if "store" in rest:
        values["base"] += quantity(given["--max-weights-bytes"])
    if not any(value.startswith("unix:") for value in given.values()):
        given = given | {"--max-shared-bytes": "0"}  # Only a Unix socket has shared memory.
    terms = re.search(r"(?m)^    (base \+ .*)$", manual)[1].split(" + ")
    return sum(
        math.prod(values.get(one) or quantity(given.get(f"--{one}", one)) for one in term)
        for term in (term.split(" × ") for term in terms)
    )


@pytest.mark.parametrize("overlay", [*OVERLAYS, "the manual's example", "same-pod"])
def test_memory_is_the_servers_bound_rounded_up(bin_dir, overlay):
    if overlay == "same-pod":
        manifests = render("hopper", overlay)
    else:
        manifests = render(overlay) if overlay in OVERLAYS else render_example()
    container = pod_spec(manifests)["containers"][0]
    defaults = re.findall(r"(--[\w-]+) \w+=(\w+)", run(bin_dir / "warpline-server", "--help"))
    bound = memory_bound(dict(defaults) | flags(container))
    for kind in ("requests", "limits"):
        assert container["resources"][kind]["memory"] == f"{math.ceil(bound / 2**30)}Gi"


def test_policies_open_each_port_of_the_servers_pods_and_nothing_else():
    (deployment,) = objects("Deployment", render("b200", "monitoring"))
    template = deployment["spec"]["template"]
    (container,) = template["spec"]["containers"]
    opened = {}
    for policy in objects("NetworkPolicy", render("b200", "monitoring")):
        assert policy["spec"]["podSelector"]["matchLabels"] == template["metadata"]["labels"]
        assert "egress" not in policy["spec"]
        (rule,) = policy["spec"]["ingress"]
        assert rule["from"]
        opened[policy["metadata"]["name"]] = rule["ports"]
    assert opened == {
        "warpline": [{"port": port_number(container, "grpc")}],
        "warpline-metrics": [{"port": port_number(container, "admin")}],
    }


def serve_with(start_server, folder):
    identity = ["--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"]
    return start_server(*identity, "--tls-client-ca", folder / "ca.crt")


def admits(server, folder, name):
    files = {"ca": folder / "ca.crt", "cert": folder / "tls.crt", "key": folder / "tls.key"}
    with warpline.Client(server.target, tls=warpline.Tls(**files, server_name=name)) as client:
        try:
            return client.sample(np.float32([[0, 1]])).tokens.tolist() == [1]
        except warpline.UnavailableError:
            return False


def test_certificates_are_good_for_one_service_and_one_role(start_server, tmp_path):
    run(MAKE_CERTIFICATES, tmp_path, "team", "example.test")
    server = serve_with(start_server, tmp_path / "server")
    assert admits(server, tmp_path / "client", "warpline.team.svc.example.test")
    assert not admits(server, tmp_path / "client", "warpline.warpline.svc")
    assert not admits(server, tmp_path / "server", "warpline.team.svc")
    assert not [key for key in tmp_path.rglob("*.key") if key.stat().st_mode & 0o077]


def test_renewed_certificates_work_with_the_old_ones(start_server, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    run(MAKE_CERTIFICATES, old)
    shutil.copytree(old, new)
    run(MAKE_CERTIFICATES, new)
    assert (old / "server/tls.crt").read_text() != (new / "server/tls.crt").read_text()
    assert admits(serve_with(start_server, new / "server"), old / "client", "warpline")
    assert admits(serve_with(start_server, old / "server"), new / "client", "warpline")


def test_a_lost_authority_is_not_silently_replaced(tmp_path):
    run(MAKE_CERTIFICATES, tmp_path)
    (tmp_path / "ca.key").unlink()
    done = subprocess.run([MAKE_CERTIFICATES, tmp_path], capture_output=True, text=True)
    assert (done.returncode, "no ca.key" in done.stderr) == (1, True)
