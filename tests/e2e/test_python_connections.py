"""How the Python client reaches a server: targets, TLS and options."""

import contextlib
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import warpline
from harness import Certificates, wait_until
from python_clients import FORMS, connect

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
def test_tls_without_a_client_certificate(form, start_server, certificates):
    flags = ["--tls-cert", certificates.server_cert, "--tls-key", certificates.server_key]
    with connect(form, start_server(*flags).target, tls=warpline.Tls(certificates.ca)) as client:
        assert client.sample([0.0, 1.0]).tokens.tolist() == [1]


def test_wrong_client_options_are_named(server, certificates):
    for options, message in [
        ({"connections": 0}, "connections: 0"),
        ({"piece_bytes": 0}, "piece_bytes: 0"),
        ({"target": f"http://{server.target}"}, "is a URL"),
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
