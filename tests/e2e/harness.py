"""Server processes and certificates for the tests."""

import os
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def backend():
    return "cuda" if "WARPLINE_REQUIRE_GPU" in os.environ else "cpu"


def wait_until(condition, seconds=30):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


class StartError(Exception):
    """The server exited before it was ready. The message is its log."""


class Server:
    def __init__(self, command, log_path, env=None):
        self._log_path = log_path
        with open(log_path, "w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**os.environ, **(env or {})},
            )
        self.pid = self.process.pid
        for line in self.process.stdout:
            if line.startswith("admin on "):
                self.admin = line.split()[-1]
            if line.startswith("listening on "):
                self.target = line.split()[-1]
                return
        assert self.process.wait() != 0
        raise StartError(self.log())

    def log(self):
        return self._log_path.read_text()

    def get(self, path):
        """The status and text of an admin page."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{self.admin}{path}", timeout=30) as page:
                return page.status, page.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, /, **labels):
        """The sum of the series that have this name and these labels."""
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        values = [
            float(line.rsplit(" ", 1)[1])
            for line in self.get("/metrics")[1].splitlines()
            if line.startswith((name + " ", name + "{")) and all(one in line for one in wanted)
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)

    def memory(self, field="VmRSS"):
        """Resident bytes now, or with VmHWM at their peak."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(field + ":")[1].split()[0]) * 1024

    def wait(self):
        """The exit code."""
        try:
            return self.process.wait(timeout=60)
        finally:
            self.process.kill()

    def stop(self):
        """Sends SIGTERM and returns the exit code."""
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.wait()


class Certificates:
    """A new authority in `folder`, with a server certificate for loopback and a client's."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.ca, ca_key = self._issue(folder, "ca")
        signed = ["-CA", self.ca, "-CAkey", ca_key, "-addext", "basicConstraints=CA:FALSE"]
        names = ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
        self.server_cert, self.server_key = self._issue(folder, "server", *signed, *names)
        self.client_cert, self.client_key = self._issue(folder, "client", *signed)
        self.server_flags = ["--tls-cert", self.server_cert, "--tls-key", self.server_key]
        self.server_flags += ["--tls-client-ca", self.ca]

    def dated(self, name, valid_from, valid_until):
        """A certificate and key for loopback or a client, valid between these seconds from now."""
        folder = self.ca.parent
        cert, key = self._issue(folder, name)
        (folder / "index").write_text("")
        (folder / "ca.conf").write_text(
            "[ca]\ndefault_ca=d\n[d]\ndatabase=index\nnew_certs_dir=.\nserial=serial\npolicy=p\n"
            "default_md=sha256\ncopy_extensions=copy\n[p]\ncommonName=supplied\n"
        )
        dates = [
            time.strftime("%Y%m%d%H%M%SZ", time.gmtime(time.time() + seconds))
            for seconds in (valid_from, valid_until)
        ]
        for command in [
            ["req", "-new", "-key", key, "-subj", f"/CN={name}", "-out", "request"]
            + ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"],
            [
                "ca",
                "-batch",
                "-config",
                "ca.conf",
                "-cert",
                self.ca,
                "-keyfile",
                "ca.key",
                "-notext",
            ]
            + ["-rand_serial", "-in", "request", "-out", cert]
            + ["-startdate", dates[0], "-enddate", dates[1]],
        ]:
            subprocess.run(["openssl", *command], cwd=folder, check=True, capture_output=True)
        return cert, key

    @staticmethod
    def _issue(folder, name, *options):
        cert, key = folder / f"{name}.crt", folder / f"{name}.key"
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-nodes", "-days", "2"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-subj", f"/CN={name}"]
        subprocess.run(
            [*command, "-out", cert, "-keyout", key, *options], check=True, capture_output=True
        )
        return cert, key
