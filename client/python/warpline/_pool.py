"""A client's connections, and the state that its calls share."""

import itertools
import re
import threading
from collections.abc import Mapping
from typing import Any

from warpline._errors import InvalidArgumentError
from warpline._runtime import Runtime
from warpline._tls import Credentials, Tls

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


def _check_ports(target: str) -> None:
    """gRPC would take a port's leading digits modulo 65,536, and connect to whatever is there."""
    if target.startswith(("unix:", "unix-abstract:")):
        return
    for address in re.split("[,/]", target):
        port = re.search(r":\s*([-+]?[0-9]+)[^:\]]*$", address)
        if port and not 1 <= int(port[1]) <= 65535:
            raise InvalidArgumentError(f"the target's port: got {port[1]}, expected 1 to 65535")


class Channel:
    """A connection to every replica of the target. Thread-safe."""

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._credentials: object = None
        # The last is in use. Those before it have old credentials, and may still carry calls.
        self._opened: list[Any] = []

    def get(self) -> Any:
        """gRPC's channel. It opens on first use, as grpc.aio's needs a running loop."""
        pool = self._pool
        with pool.mutex:
            pool.check_open()
            credentials = pool.credentials and pool.credentials.current()
            if not self._opened or credentials is not self._credentials:
                self._credentials = credentials
                module = pool.runtime.channels
                self._opened.append(
                    module.secure_channel(pool.target, credentials, pool.options)
                    if credentials
                    else module.insecure_channel(pool.target, pool.options)
                )
            return self._opened[-1]

    async def close(self) -> None:
        for channel in self._opened:
            await self._pool.runtime.result(channel.close())


class Pool:
    """Thread-safe."""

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
        if target.startswith(("http://", "https://")):
            raise InvalidArgumentError(f"target: {target!r} is a URL; expected HOST:PORT")
        _check_ports(target)
        if not isinstance(tls, Tls | None):
            raise InvalidArgumentError(f"tls: got {tls!r}; expected warpline.Tls(...) or None")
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

        self.mutex = threading.Lock()  # Held while a channel opens or `credentials` is used.
        self.credentials = Credentials(tls) if tls else None
        self.options = list(_CHANNEL_OPTIONS)
        if tls and tls.server_name:
            self.options.append(("grpc.default_authority", tls.server_name))
        self._channels = [Channel(self) for _ in range(connections)]
        self._turns = itertools.count()
        self._closed = False

    def next_channel(self) -> Channel:
        with self.mutex:
            self.check_open()
            return self._channels[next(self._turns) % self.connections]

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the client is closed")

    async def close(self) -> None:
        with self.mutex:
            self._closed = True
        for channel in self._channels:
            await channel.close()
        self.runtime.close()
