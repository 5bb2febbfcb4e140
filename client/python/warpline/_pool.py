"""A client's channels, and the state that its calls share."""

import contextlib
import itertools
import math
import numbers
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from warpline._channel import Channel, Route
from warpline._errors import InvalidArgumentError, UnavailableError
from warpline._runtime import Runtime
from warpline._target import check_target, is_local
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
    ("grpc.min_reconnect_backoff_ms", 20_000),
    # A ping waits behind the data in its socket, so it cannot tell a slow link from a dead server.
    # The watchdog does that. Pings are only a last resort, and keep a quiet connection known to
    # firewalls.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
    ("grpc.http2.max_pings_without_data", 0),
]

# Half of the unary requests that a server reads at once by default.
_MAX_LARGE_UNARY = 8


def _positive(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InvalidArgumentError(f"{name}: {value!r} must be an integer of at least 1")
    return int(value)


def _seconds(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise InvalidArgumentError(f"{name}: {value!r} must be at least 0 seconds")
    return float(value)


def _checked_metadata(metadata: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    for key, value in metadata.items():
        if not (isinstance(key, str) and re.fullmatch("[-_.a-z0-9]+", key)):
            valid = False
        elif key.endswith("-bin"):
            valid = isinstance(value, bytes)
        else:
            valid = isinstance(value, str) and value.isascii() and value.isprintable()
        if not valid:
            raise InvalidArgumentError(
                f"metadata {key!r}: a key is lower case, digits and -_. "
                "and a value is printable ASCII"
            )
    return tuple(metadata.items())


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
        check_target(target)
        if not isinstance(tls, Tls | None):
            raise InvalidArgumentError(f"tls: got {tls!r}; expected warpline.Tls(...) or None")
        self.runtime = runtime
        self.target = target
        self.connections = _positive("connections", connections)
        self.piece_bytes = _positive("piece_bytes", piece_bytes)
        self.retry_for = _seconds("retry_for", retry_for)
        self.metadata = _checked_metadata(metadata or {})
        self.credentials = Credentials(tls) if tls else None

        self.heard_at = -math.inf  # When any replica last replied.
        self.missing: dict[str, float] = {}  # When some replica last lacked the weights, by id.
        self.shapes: dict[str, tuple[int, ...]] = {}  # What each id or name last stood for.
        self.uploading = threading.Lock()  # Held while missing weights are uploaded again.
        self.large_unary = threading.Semaphore(_MAX_LARGE_UNARY)

        self._options = list(_CHANNEL_OPTIONS)
        if is_local(target):
            self._options.append(("grpc.enable_http_proxy", 0))
        if tls and tls.server_name:
            self._options.append(("grpc.default_authority", tls.server_name))
        self._routes = [Route() for _ in range(connections)]
        self._turns = itertools.count()
        self._on_first_use: Callable[[], None] = lambda: None

        self._mutex = threading.Lock()  # For what follows, the routes, and each channel's RPCs.
        self._channels: set[Channel] = set()
        self._pid: int | None = None  # Of the process that opened the channels.
        self._closed = False

    def on_first_use(self, callback: Callable[[], None]) -> None:
        """Threads and timers start then, so that an unused client can be inherited by a fork."""
        self._on_first_use = callback

    def check_usable(self) -> None:
        if self._closed:
            raise RuntimeError("the client is closed")
        if self._is_inherited():
            raise RuntimeError(
                "this client was used before a fork, and its connections belong to the parent; "
                "make a client in each process"
            )
        self.runtime.check_caller()

    def is_usable(self) -> bool:
        return not self._closed and not self._is_inherited()

    def _is_inherited(self) -> bool:
        return self._pid not in (None, os.getpid())

    def next_route(self) -> Route:
        return self._routes[next(self._turns) % self.connections]

    def routes_for(self, pieces: int) -> list[Route]:
        return [self.next_route() for _ in range(min(pieces, self.connections))]

    def every_route(self) -> list[Route]:
        return list(self._routes)

    @contextlib.contextmanager
    def private_route(self) -> Iterator[Route]:
        """A route with new connections that nobody else uses, so its RPCs visit each replica."""
        route = Route()
        try:
            yield route
        finally:
            if route.channel:
                route.channel.retired = True
            self.close_retired()

    def attach(self, rpc: object, where: Route | Channel) -> Channel:
        """The channel for `rpc`, which stays open until `detach`."""
        with self._mutex:
            self.check_usable()
            channel = where if isinstance(where, Channel) else self._channel_of(where)
            if channel not in self._channels:
                raise UnavailableError("the channel has closed")
            channel.rpcs.add(rpc)
            return channel

    def detach(self, rpc: object, channel: Channel) -> None:
        with self._mutex:
            channel.rpcs.discard(rpc)

    def _channel_of(self, route: Route) -> Channel:
        if self._pid is None:
            self._pid = os.getpid()
            self._on_first_use()
        if self.credentials and self.credentials.refresh():
            for channel in self._channels:
                channel.retired = True
        if route.channel is None or route.channel.retired:
            module = self.runtime.channels
            route.channel = Channel(
                self.runtime,
                module.secure_channel(self.target, self.credentials.current, self._options)
                if self.credentials
                else module.insecure_channel(self.target, self._options),
            )
            self._channels.add(route.channel)
        return route.channel

    def snapshot(self) -> dict[Channel, list[Any]]:
        with self._mutex:
            return {channel: list(channel.rpcs) for channel in self._channels}

    def close_retired(self) -> None:
        with self._mutex:
            unused = {channel for channel in self._channels if channel.retired and not channel.rpcs}
            self._channels -= unused
        for channel in unused:
            self.runtime.spawn(channel.close)

    async def close(self) -> None:
        self._closed = True
        if self._is_inherited():
            return  # The parent's threads are not here to finish the closing.
        with self._mutex:
            channels, self._channels = self._channels, set()
            rpcs = [rpc for channel in channels for rpc in channel.rpcs]
        for rpc in rpcs:
            rpc.cancel()
        for channel in channels:
            self.runtime.spawn(channel.close)
        await self.runtime.close()
