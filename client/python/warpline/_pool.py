"""A client's connections, and the state that its calls share."""

import itertools
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from warpline._errors import InvalidArgumentError
from warpline._runtime import Runtime

_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    # Without this, channels to one target share a connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # gRPC's own retries cannot buffer even one row.
    ("grpc.enable_retries", 0),
    # A reply has at least one row, which can pass the default 4 MiB.
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files, read when the client is made.

    Attributes:
        ca: Who may have signed the server's certificate. None: gRPC's default roots.
        cert: With `key`, for mutual TLS.
        server_name: The name to expect in the certificate, if not the target's.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


def _read_pem(name: str, path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    pem = Path(path).read_bytes()
    if b"-----BEGIN " not in pem:
        raise InvalidArgumentError(f"tls: {name} {os.fspath(path)!r} is not a PEM file")
    return pem


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise InvalidArgumentError("tls: give both cert and key, or neither")
    return grpc.ssl_channel_credentials(
        _read_pem("ca", tls.ca), _read_pem("key", tls.key), _read_pem("cert", tls.cert)
    )


class Pool:
    """Thread-safe. Each channel has its own connection to every replica of the target."""

    def __init__(
        self,
        runtime: Runtime,
        target: str,
        *,
        tls: Tls | None,
        connections: int,
        piece_bytes: int,
        retry_for: float,
        metadata: Mapping[str, str] | None,
    ) -> None:
        for name, value in (("connections", connections), ("piece_bytes", piece_bytes)):
            if value < 1:
                raise InvalidArgumentError(f"{name}: {value} must be at least 1")
        self.runtime = runtime
        self.target = target
        self.connections = connections
        self.piece_bytes = piece_bytes
        self.retry_for = retry_for
        self.metadata = tuple((metadata or {}).items())
        self.answered = False  # Whether any replica ever has.
        self.missing: dict[str, float] = {}  # When some replica last lacked the weights, by id.
        self.uploading = threading.Lock()  # Held while such weights are uploaded again.

        self._credentials = _credentials(tls) if tls else None
        self._options = list(_CHANNEL_OPTIONS)
        if tls and tls.server_name:
            self._options.append(("grpc.default_authority", tls.server_name))
        self._turns = itertools.count()
        self._mutex = threading.Lock()
        self._channels: list[Any] = []
        self._closed = False

    def next_channel(self) -> Any:
        """Takes the channels in turn. They open on first use, as grpc.aio's need a running loop."""
        with self._mutex:
            self.check_open()
            index = next(self._turns) % self.connections
            if index == len(self._channels):
                self._channels.append(self._open())
            return self._channels[index]

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the client is closed")

    async def close(self) -> None:
        with self._mutex:
            self._closed = True
        for channel in self._channels:
            await self.runtime.result(channel.close())
        self.runtime.close()

    def _open(self) -> Any:
        if self._credentials is None:
            return self.runtime.channels.insecure_channel(self.target, self._options)
        return self.runtime.channels.secure_channel(self.target, self._credentials, self._options)
