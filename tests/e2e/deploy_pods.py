"""Runs a pod's container as its manifest says, from the built programs, on a private network."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from deploy_manifests import arguments, environment, port_number, require
from harness import ROOT, wait_until

SERVICE = "warpline.warpline.svc.cluster.local"
RESOLV_CONF = """nameserver 127.0.0.1
search warpline.svc.cluster.local svc.cluster.local cluster.local
options ndots:5
"""
SYSTEM = ["/usr", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"]


def entrypoint():
    return json.loads((ROOT / "deploy/Dockerfile").read_text().split("ENTRYPOINT")[1])


def other_libraries(program):
    """The folders of those that are not the system's, such as a gRPC from conda-forge."""
    found = re.findall(r"=> (/\S+)/", subprocess.check_output(["ldd", program], text=True))
    return sorted({os.path.normpath(one) for one in found if not one.startswith(tuple(SYSTEM))})


class Network(contextlib.ExitStack):
    """A network namespace with only loopback in it, and a DNS server that knows the Service."""

    # Not 127.0.0.1, so that a server that listens only there fails, as it would in a cluster.
    def __init__(self, bin_dir, folder, pod_ip="127.0.0.2"):
        super().__init__()
        require("bwrap", "curl", "dnsmasq", "ip", "nsenter", "unshare")
        trial = ["unshare", "-rn", "bwrap", "--bind", "/", "/", "--unshare-all", "--proc", "/proc"]
        refusal = subprocess.run([*trial, "true"], capture_output=True, text=True)
        if refusal.returncode != 0:
            pytest.skip(f"this machine allows no user namespaces: {refusal.stderr}")
        self.bin_dir, self.folder, self.pod_ip = bin_dir, folder, pod_ip
        hold = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo up && exec cat"]
        holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder)
        assert holder.stdout.readline() == b"up\n"
        self.enter = ["nsenter", f"--target={holder.pid}", "-U", "-n", "--preserve-credentials"]

        self.resolv_conf = folder / "resolv.conf"
        self.resolv_conf.write_text(RESOLV_CONF)
        dns = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-hosts", "--no-resolv"]
        dns += ["--local=/#/", f"--host-record={SERVICE},{pod_ip}"]
        server = self.enter_context(subprocess.Popen([*self.enter, *dns], stderr=subprocess.PIPE))
        self.callback(server.kill)
        assert b"started" in server.stderr.readline()

    def start(self, spec, sources):
        """`sources` has the folder of each Secret and claim that the pod names."""
        pod = Pod(self, spec, sources)
        self.callback(pod.close)
        return pod


class Pod:
    def __init__(self, network, spec, sources):
        self._network = network
        (self._container,) = spec["containers"]
        command = self._container.get("command", entrypoint())
        command = [*command, *arguments(self._container, network.pod_ip)]
        self._log = Path(tempfile.mkdtemp(dir=network.folder)) / "log"
        reader, writer = os.pipe()
        sandbox = ["bwrap", "--info-fd", writer, *self._options(spec, sources), *command]
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(
                [*network.enter, *map(str, sandbox)], stdout=log, stderr=log, pass_fds=[writer]
            )
        os.close(writer)
        with open(reader) as info:
            self._pid = json.load(info)["child-pid"]

    def _options(self, spec, sources):
        network, user = self._network, spec["securityContext"]
        yield from ["--unshare-user", "--uid", user["runAsUser"], "--gid", user["runAsGroup"]]
        yield from ["--unshare-pid", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
        yield from ["--proc", "/proc", "--dev", "/dev"]
        yield from ["--ro-bind", network.resolv_conf, "/etc/resolv.conf"]
        for path in SYSTEM + other_libraries(network.bin_dir / "warpline-server"):
            yield from ["--ro-bind-try", path, path]
        for program in ("warpline", "warpline-server"):
            yield from ["--ro-bind", network.bin_dir / program, f"/programs/{program}"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self._container["volumeMounts"]:
            match volumes[mount["name"]]:
                case {"secret": {"secretName": name}}:
                    yield from ["--ro-bind", sources[name], mount["mountPath"]]
                case {"persistentVolumeClaim": {"claimName": name}}:
                    yield from ["--ro-bind", sources[name], mount["mountPath"]]
                case {"emptyDir": {}, "name": name}:
                    (folder := network.folder / f"empty-{name}").mkdir(exist_ok=True)
                    yield from ["--bind", folder, mount["mountPath"]]
        assert self._container["securityContext"]["readOnlyRootFilesystem"]
        yield from ["--remount-ro", "/", "--clearenv", "--setenv", "PATH", "/programs"]
        for name, value in environment(self._container, network.pod_ip).items():
            yield from ["--setenv", name, value]

    def get(self, port, path):
        """The HTTP status from the pod's address, or 0 if nothing answers."""
        ip = self._network.pod_ip
        host = f"[{ip}]" if ":" in ip else ip
        url = f"http://{host}:{port_number(self._container, port)}{path}"
        curl = ["curl", "-gs", "--noproxy", "*", "-o", os.devnull, "-w", "%{http_code}", url]
        return int(subprocess.run([*self._network.enter, *curl], capture_output=True).stdout)

    def probe(self, kind):
        request = self._container[f"{kind}Probe"]["httpGet"]
        return self.get(request["port"], request["path"])

    def await_probes(self):
        wait_until(lambda: self.process.poll() is not None or self.probe("startup") == 200)
        assert (self.probe("readiness"), self.probe("liveness")) == (200, 200), self.log()

    def terminate(self):
        os.kill(self._pid, signal.SIGTERM)

    def wait(self, seconds=240):
        return self.process.wait(seconds)

    def log(self):
        return self._log.read_text()

    def close(self):
        self.process.kill()
        self.process.wait()
