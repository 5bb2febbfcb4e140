"""Scenarios about the way to a server: deadlines, lost connections, proxies and certificates."""

import numpy as np
import pytest
import raw
import warpline
from harness import wait_until
from libraries import Named
from relay import Relay
from scenarios import in_background, integers, one_hot, paused, product, served, within

# Larger than any socket's buffers, so that a write sticks when the server stops reading.
LARGE = one_hot(32, 2**17)
TIMEOUT = 0.3
# A deadline holds to within a second. The rest is for a loaded machine.
LATEST = TIMEOUT + 2


def check_deadlines(client, *, small_too):
    calls = [
        lambda: client.sample(LARGE, timeout=TIMEOUT),
        lambda: client.gemm(LARGE, Named("head", 4), timeout=TIMEOUT),
        lambda: client.gemm(LARGE[:1], LARGE, timeout=TIMEOUT),
        lambda: client.put(LARGE, timeout=TIMEOUT),
    ]
    if small_too:
        calls += [lambda: client.sample(one_hot(1, 8), timeout=TIMEOUT)]
        calls += [lambda: client.list(timeout=TIMEOUT), lambda: client.info(timeout=TIMEOUT)]
    else:
        del calls[1]

    def check(call):
        with within(LATEST), pytest.raises(warpline.DeadlineExceededError):
            call()

    for checking in [in_background(check, call) for call in calls]:
        checking.result()


@pytest.mark.parametrize("address", ["127.0.0.1:0", "unix:{}/s"], ids=["tcp", "unix"])
def test_deadlines_and_closing_hold_with_a_paused_server(connect, start_server, tmp_path, address):
    server = start_server("--listen", address.format(tmp_path))
    with connect(server.target, connections=2, piece_bytes=2**24) as client:
        for _ in range(4):  # This opens HTTP/2's windows wide.
            client.sample(LARGE)
        with paused(server):
            check_deadlines(client, small_too=True)
            with within(LATEST):
                client.close()


def test_deadlines_hold_on_a_slow_link(connect, server):
    with Relay(server, bits_per_second=10e6) as link, connect(link.target) as client:
        client.info()
        check_deadlines(client, small_too=False)
        with within(LATEST):
            client.close()


def test_a_lost_temporary_is_sent_again(connect, start_faulty):
    server, a, b = start_faulty(), integers(2000, 256), integers(64, 256)
    raw.inject(server, "slow")
    with Relay(server) as link, connect(link.target, piece_bytes=4096, connections=2) as client:
        call = in_background(client.gemm, a, b)
        wait_until(lambda: served(server, "gemm"))
        raw.inject(server, "stall")
        assert not call.done()
        link.cut()
        raw.inject(server, "resume")
        assert np.array_equal(call.result(), product(a, b))
        wait_until(lambda: client.info().weights_bytes == 0)


@pytest.fixture
def proxy(server, monkeypatch):
    with Relay(server, proxy=True) as proxy:
        for name in ("grpc_proxy", "https_proxy", "no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://{proxy.target}")
        yield proxy


def test_local_targets_never_use_a_proxy(connect, server, start_server, proxy, tmp_path):
    port = server.target.rpartition(":")[2]
    unix = start_server("--listen", f"unix:{tmp_path}/s").target
    for form in ("127.0.0.1:{}", "localhost:{}", "dns:///localhost:{}", "ipv4:127.0.0.1:{}", unix):
        with connect(form.format(port)) as client:
            assert client.sample(one_hot(1, 8)).tokens.tolist() == [0]
    assert proxy.connections == 0


def test_other_targets_use_the_proxy(connect, proxy):
    """Only the proxy would look the name up, and ours does not."""
    with connect("warpline.test:50051") as client:
        assert client.sample(one_hot(1, 8)).tokens.tolist() == [0]
    assert set(proxy.asked_for) == {"warpline.test:50051"}


@pytest.mark.parametrize(
    ("dates", "words"),
    [((-90, -60), "expired at 20"), ((3600, 10**9), "not valid until 20")],
    ids=["expired", "early"],
)
def test_a_certificate_that_is_out_of_date_is_named(
    connect, start_server, certificates, dates, words
):
    server = start_server(*certificates.server_flags)
    cert, key = certificates.dated("out-of-date", *dates)
    tls = warpline.Tls(certificates.ca, cert, key)
    with pytest.raises(warpline.Error, match=words) as raised, connect(server.target, tls=tls) as c:
        c.info()
    assert str(cert) in str(raised.value)
