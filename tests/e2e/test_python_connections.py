"""How the Python client reaches a server: targets, TLS and options."""

import contextlib
import os
import shutil
import socket
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import warpline
from harness import Certificates, wait_until
from python_clients import FORMS, connect
from warpline._target import count_listed, is_local

either_form = pytest.mark.parametrize("form", FORMS)


@either_form
def test_unix_socket(form, start_server, tmp_path):
    start_server("--listen", f"unix:{tmp_path}/s")
    with connect(form, f"unix:{tmp_path}/s") as client:
        assert client.sample([0.0, 1.0]).tokens.tolist() == [1]


@either_form
def test_mutual_tls(form, start_server, certificates, tmp_path):
    target = start_server(*certificates.server_flags).target
    ours = warpline.Tls(certificates.ca, certificates.client_cert, certificates.client_key)
    b = np.random.default_rng(0).integers(-2, 3, (50, 64)).astype(np.float16)
    for tls in (ours, replace(ours, server_name="localhost")):
        with connect(form, target, tls=tls, piece_bytes=1000) as client:
            assert (client.gemm(b, b) == b @ b.T).all()

    other = Certificates(tmp_path / "other")
    for tls in (
        None,
        warpline.Tls(certificates.ca),
        replace(ours, ca=other.ca),
        replace(ours, cert=other.client_cert, key=other.client_key),
        replace(ours, server_name="elsewhere.test"),
    ):
        with (
            connect(form, target, tls=tls, retry_for=0) as client,
            pytest.raises(ConnectionError, match="with TLS" if tls else "without TLS"),
        ):
            client.info()


@either_form
def test_changed_tls_files_are_picked_up(form, start_server, certificates, tmp_path):
    target = start_server(*certificates.server_flags).target
    files = Certificates(tmp_path / "rotated")
    tls = warpline.Tls(files.ca, files.client_cert, files.client_key)
    with connect(form, target, tls=tls, connections=1, retry_for=0) as client:

        def is_served():
            with contextlib.suppress(ConnectionError):
                return client.info()

        assert not is_served()
        for name in ("ca", "client_cert", "client_key"):
            shutil.copy(getattr(certificates, name), getattr(files, name))
        wait_until(is_served)

        # Halfway through a rotation, the last good files stay in use.
        shutil.copy(certificates.server_key, files.client_key)
        time.sleep(1.1)
        assert is_served()


@either_form
def test_a_ca_file_that_goes_bad_never_means_plaintext(form, start_server, certificates, tmp_path):
    server = start_server(*certificates.server_flags)
    ca = Path(shutil.copy(certificates.ca, tmp_path))
    tls = warpline.Tls(ca, certificates.client_cert, certificates.client_key)
    with connect(form, server.target, tls=tls, retry_for=1) as client:
        client.sample([0.0, 1.0])
        ca.write_text("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
        time.sleep(1.5)
        assert client.sample([0.0, 1.0]).tokens.tolist() == [1]
        server.kill()
        plain = start_server("--listen", server.target)
        with pytest.raises(ConnectionError):
            client.sample([0.0, 1.0])
        assert plain.metric("warpline_requests_total") == 0


@either_form
def test_tls_without_a_client_certificate(form, start_server, certificates):
    flags = ["--tls-cert", certificates.server_cert, "--tls-key", certificates.server_key]
    with connect(form, start_server(*flags).target, tls=warpline.Tls(certificates.ca)) as client:
        assert client.sample([0.0, 1.0]).tokens.tolist() == [1]


@either_form
def test_old_connections_close_after_a_rotation(form, start_server, certificates, tmp_path):
    server = start_server(*certificates.server_flags)
    cert = Path(shutil.copy(certificates.client_cert, tmp_path))
    tls = warpline.Tls(certificates.ca, cert, certificates.client_key)

    def sockets():
        """Those of the server, which has no other client."""
        links = set()
        for descriptor in Path(f"/proc/{server.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                links.add(os.readlink(descriptor))
        return {link for link in links if link.startswith("socket:")}

    listening = sockets()
    with connect(form, server.target, tls=tls, connections=3, piece_bytes=1) as client:

        def connections():
            assert client.sample(np.eye(3)).tokens.tolist() == [0, 1, 2]
            return sockets() - listening

        first = connections()
        cert.write_text(cert.read_text() + "\n")
        wait_until(lambda: len(now := connections()) == 3 and not now & first)


def test_a_certificate_that_expires_in_use_is_named(start_server, certificates):
    server = start_server(*certificates.server_flags)
    tls = warpline.Tls(certificates.ca, *certificates.dated("brief", -60, 3))
    with warpline.Client(server.target, tls=tls) as client:
        time.sleep(4)
        with pytest.raises(warpline.UnavailableError, match="brief.crt' expired at"):
            client.info()


def test_which_targets_are_local():
    """The scenarios show that these bypass a proxy."""
    local = ["127.8.0.1:1", "LOCALHOST.:1", "a.localhost", "[::1]:1", "::1", "0.0.0.0:1", "unix:s"]
    local += ["[::ffff:127.0.0.1]:1", "ipv6:[::1]:1,[::1]:2", "dns:localhost:1", "unix-abstract:s"]
    others = ["localhost.test:1", "notlocalhost:1", "192.0.2.1:1", "dns://127.0.0.1:53/a.test:1"]
    assert list(filter(is_local, local + others)) == local


def test_wrong_client_options_are_named(server, certificates):
    for options, message in [
        ({"connections": 0}, "connections: 0"),
        ({"piece_bytes": 0}, "piece_bytes: 0"),
        ({"piece_bytes": 1.5}, "piece_bytes: 1.5"),
        ({"retry_for": float("nan")}, "retry_for: nan"),
        ({"metadata": {"X-Request-Id": "1"}}, "metadata 'X-Request-Id'"),
        ({"metadata": {"x-request-id": 1}}, "metadata 'x-request-id'"),
        ({"target": ""}, "target: got ''"),
        ({"target": f"http://{server.target}"}, "is a URL"),
        ({"target": "/run/warpline/socket"}, "unix:PATH"),
        ({"tls": True}, "tls: got True"),
        ({"tls": warpline.Tls(cert=certificates.client_cert)}, "both cert and key"),
        ({"tls": warpline.Tls(ca="/dev/null")}, "ca '/dev/null' is not a PEM file"),
        ({"tls": warpline.Tls(None, certificates.ca, certificates.client_key)}, "not a pair"),
    ]:
        with pytest.raises(warpline.InvalidArgumentError, match=message):
            warpline.Client(**{"target": server.target, **options})


def test_a_port_that_grpc_would_wrap_is_refused():
    """Making a client does not connect, and no call is made here."""
    for target in [
        "127.0.0.1:65536",
        "127.0.0.1:-1",
        "127.0.0.1:99999x",
        "[::1]:99999999999999999999",
        "ipv4:127.0.0.1:99999,127.0.0.1:1",
        "dns:///localhost:99999/",
        "dns://127.0.0.1:99999/localhost:1",
    ]:
        for kind in (warpline.Client, warpline.AsyncClient):
            with pytest.raises(warpline.InvalidArgumentError, match="expected 1 to 65535"):
                kind(target)
    for target in ["127.0.0.1:65535", "[::1]:1", "[::1]", "unix:a:99999", "unix-abstract:99999"]:
        warpline.Client(target).close()


def test_a_replica_with_two_addresses_counts_once(monkeypatch):
    addresses = [(socket.AF_INET, f"127.0.0.{n}") for n in (1, 2, 2)] + [(socket.AF_INET6, "::1")]
    found = [(family, socket.SOCK_STREAM, 6, "", (host, 0)) for family, host in addresses]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    counts = {"dns:///warpline.test:1": 2, "ipv4:127.0.0.1:1,127.0.0.1:2,127.0.0.1:1": 2}
    counts |= {"dns://127.0.0.1:53/warpline.test:1": 0, "warpline.test:1": 0, "unix:a,b": 0}
    assert {target: count_listed(target).result(30) for target in counts} == counts


def test_put_warns_of_a_replica_that_it_missed(start_server):
    servers = [start_server(), start_server()]
    servers[1].kill()
    with (
        warpline.Client("ipv4:" + ",".join(server.target for server in servers)) as client,
        pytest.warns(RuntimeWarning, match='1 of the replicas .* an older "head"'),
    ):
        client.put(np.ones((2, 2), np.float16), name="head")
