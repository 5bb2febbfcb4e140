"""Who gets in, and what becomes of their text."""

import json
import shutil
import subprocess

import grpc
import numpy as np
import pytest
from grpc.experimental.session_cache import ssl_session_cache_lru
from harness import Certificates, StartError, wait_until
from raw import Code, Stream, connect, fails, one_hot, pb, tensor


def admitted(server, trusts=None, shows=None):
    """Whether a new connection gets an answer. Both arguments are Certificates."""
    stub = connect(server, trusts=trusts, shows=shows and (shows.client_cert, shows.client_key))
    try:
        return stub.Sample(one_hot(3), timeout=30).tokens == [3]
    except grpc.RpcError as error:
        assert error.code() == Code.UNAVAILABLE
        return False


def test_tls_without_client_certificates(start_server, certificates):
    server = start_server(*certificates.server_flags[:4])
    assert admitted(server, certificates)
    assert not admitted(server)


def test_mutual_tls_admits_one_authority_and_follows_its_files(start_server, tmp_path):
    live, old, new = (Certificates(tmp_path / name) for name in ("live", "old", "new"))
    shutil.copytree(old.ca.parent, live.ca.parent, dirs_exist_ok=True)
    server = start_server(*live.server_flags)
    assert admitted(server, old, old)
    assert not any([admitted(server), admitted(server, old), admitted(server, old, new)])
    shutil.copytree(new.ca.parent, live.ca.parent, dirs_exist_ok=True)
    wait_until(lambda: admitted(server, new, new))
    assert not admitted(server, new, old)


def test_tls_files_that_cannot_work_are_named(start_server, certificates, tmp_path):
    for flag, path in [
        ("--tls-cert", tmp_path / "missing.crt"),
        ("--tls-key", certificates.client_key),
        ("--tls-client-ca", certificates.server_key),
    ]:
        flags = list(certificates.server_flags)
        flags[flags.index(flag) + 1] = path
        with pytest.raises(StartError, match=f"{flag}: cannot use {path}: (?!.*system library)"):
            start_server(*flags)


@pytest.mark.parametrize(
    ("dates", "cause"), [((-90, -60), "expired at 20"), ((3600, 7200), "is not valid until 20")]
)
def test_a_server_certificate_out_of_its_dates_is_named(start_server, tmp_path, dates, cause):
    cert, key = Certificates(tmp_path).dated("dated", *dates)
    with pytest.raises(StartError, match=f"--tls-cert: the certificate in {cert} {cause}"):
        start_server("--tls-cert", cert, "--tls-key", key)


@pytest.mark.parametrize("ending", ["has expired", "unable to get local issuer"])
def test_an_open_connection_ends_with_its_certificate(start_server, tmp_path, ending):
    ours, leaving = Certificates(tmp_path / "ours"), Certificates(tmp_path / "leaving")
    bundle = tmp_path / "bundle.crt"
    bundle.write_text(ours.ca.read_text() + leaving.ca.read_text())
    server = start_server(
        *ours.server_flags[:4], "--tls-client-ca", bundle, "--max-connection-age", 0.5
    )
    valid = connect(server, trusts=ours, shows=(ours.client_cert, ours.client_key))
    lifetime = 5 if ending == "has expired" else 3600
    doomed = connect(server, trusts=ours, shows=leaving.dated("doomed", -60, lifetime))
    valid_stream, doomed_stream = Stream(valid), Stream(doomed)
    assert doomed_stream.ask(sample=one_hot(1)).sample.tokens == [1]
    if ending != "has expired":
        bundle.write_text(ours.ca.read_text())

    def doomed_stream_is_ended():
        assert valid.Sample(one_hot(2)).tokens == [2]
        assert valid_stream.ask(sample=one_hot(3)).sample.tokens == [3]
        return "ending a call" in server.log()

    wait_until(doomed_stream_is_ended)
    with fails(Code.UNAVAILABLE, "no longer accepted", ending):
        doomed_stream.read()
    with fails(Code.UNAVAILABLE):
        doomed.Sample(one_hot(1), timeout=30)
    assert valid_stream.close() == []


def test_mutual_tls_limits_the_age_of_connections_by_default(start_server, certificates):
    assert "max_connection_age_s=240" in start_server(*certificates.server_flags).log()
    assert "max_connection_age_s=0" in start_server().log()


def test_only_loopback_is_served_without_mutual_tls(start_server, certificates, bin_dir):
    usage = subprocess.check_output([bin_dir / "warpline-server", "--help"], text=True)
    assert "127.0.0.1:50051" in usage
    for address in "0.0.0.0:0", "[::]:0":
        for flags in [], certificates.server_flags[:4]:
            with pytest.raises(StartError, match="needs mutual TLS .* or --insecure"):
                start_server("--listen", address, *flags)


def test_insecure_lifts_that_rule(bin_dir):
    # In a network namespace of its own, where nobody can reach the open port.
    alone = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*alone, "true"]).returncode != 0:
        pytest.skip("needs a network namespace")
    flags = ["--backend", "cpu", "--listen", "0.0.0.0:50051", "--insecure"]
    with subprocess.Popen(
        [*alone, bin_dir / "warpline-server", *flags], stdout=subprocess.PIPE
    ) as process:
        line = process.stdout.readline()
        process.terminate()
    assert line == b"listening on 0.0.0.0:50051\n"


def test_a_unix_socket_serves_and_can_be_taken_over_after_a_crash(start_server, tmp_path):
    for _ in range(2):
        server = start_server("--listen", f"unix:{tmp_path}/socket")
        assert admitted(server)
        server.kill()


@pytest.mark.parametrize("style", ["text", "json"])
def test_callers_text_stays_text_and_tensors_stay_out(start_server, style):
    server = start_server("--log-format", style, "--log-level", "debug")
    stub = connect(server)
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    forged = '"} {"level":"error" %n {} '
    metadata = [("traceparent", trace), ("x-request-id", forged + "y" * 2000)]
    with fails(Code.NOT_FOUND):
        stub.Sample(
            pb.SampleRequest(hidden=tensor([[1]]), weights="zebra\n\x1b[31m\u202e" * 999),
            metadata=metadata,
        )
    stub.Sample(one_hot(1))
    with fails(Code.INVALID_ARGUMENT, "does not fit"):
        list(stub.Gemm(pb.GemmRequest(a=tensor([[123456]]), b=tensor(np.float16([[1]])))))
    assert "zebra" not in server.get("/metrics")[1]
    server.stop()
    lines = [line for line in server.log().splitlines() if "memory of each device" not in line]
    assert all(line.isascii() and line.isprintable() and len(line) < 1500 for line in lines)
    assert len(lines) == 6 and trace in lines[1] and "zebra" in lines[1]
    assert "123456" not in lines[3].split("error")[-1]
    if style == "json":
        events = [json.loads(line) for line in lines]
        assert events[1]["request_id"].startswith(forged) and events[1]["level"] == "info"
        assert (events[2]["operation"], events[2]["code"]) == ("sample", "OK")
        assert events[2]["request_id"] != events[3]["request_id"]


def test_metrics_count_requests_and_stages(start_server):
    server = start_server()
    stub = connect(server)
    stub.Sample(pb.SampleRequest(probs=tensor([[1]] * 5)))
    with fails(Code.INVALID_ARGUMENT):
        stub.Sample(pb.SampleRequest())
    for code in "OK", "INVALID_ARGUMENT":
        assert server.metric("warpline_requests_total", operation="sample", code=code) == 1
    for stage in "queue", "copy", "kernel", "total":
        assert server.metric("warpline_stage_seconds_count", operation="sample", stage=stage) == 1
    assert server.metric("warpline_launch_rows_sum") == 5
    assert server.metric("warpline_device_memory_bytes") > server.metric(
        "warpline_weights_limit_bytes"
    )
    assert server.get("/../etc/passwd")[0] == 404


def test_resuming_a_session_does_not_outlast_the_certificate(start_server, tmp_path):
    ours = Certificates(tmp_path)
    server = start_server(*ours.server_flags)
    identity, cache = ours.dated("brief", -60, 4), ssl_session_cache_lru(4)

    def answered():
        stub = connect(server, ("grpc.ssl_session_cache", cache), trusts=ours, shows=identity)
        try:
            return stub.Sample(one_hot(1)).tokens == [1]
        except grpc.RpcError as error:
            assert error.code() == Code.UNAVAILABLE
            return False

    assert answered() and answered()
    wait_until(lambda: not answered(), seconds=10)
