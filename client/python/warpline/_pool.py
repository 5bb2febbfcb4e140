"""A client's channels, and the state that its calls share."""

import contextlib
import ctypes
import itertools
import math
import numbers
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from warpline._channel import Channel, Route
from warpline._direct.lines import Lines
from warpline._errors import InvalidArgumentError, UnavailableError
from warpline._fork import watch_forks
from warpline._runtime import Runtime
from warpline._shared.memory import CAN_SHARE
from warpline._shared.regions import Regions
from warpline._target import check_target, endpoint_of, is_local, names_several, unix_path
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


_MOST_NOTES = 1024  # Of shapes, and of missing weights.
# How long to look for a replica that lacked weights. It may have gone, or got them from elsewhere.
_SEARCH_SECONDS = 10.0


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
        # So many one-off operands must go well on streams before one is sent on lines.
        self.operands_before_lines = 1
        self.missing: dict[str, float] = {}  # When some replica last lacked the weights, by id.
        self.shapes: dict[str, tuple[int, ...]] = {}  # What each id or name last stood for.
        self.uploading = threading.Lock()  # Held while missing weights are uploaded again.
        self.has_one_address = not names_several(target)
        # The path of the server's socket, if memory can be shared with it.
        self.shared_path = unix_path(target) if CAN_SHARE and not tls else None
        # The first call makes these two.
        self.lines: Lines
        self.regions: Regions | None = None

        self._options = list(_CHANNEL_OPTIONS)
        if is_local(target):
            self._options.append(("grpc.enable_http_proxy", 0))
        if tls and tls.server_name:
            self._options.append(("grpc.default_authority", tls.server_name))
        self._routes = [Route(index) for index in range(connections)]
        self._turns = itertools.count()
        self._on_first_use: Callable[[], None] = lambda: None

        self._mutex = threading.Lock()  # For what follows, the routes, and each channel's RPCs.
        self._channels: set[Channel] = set()
        self._is_used = False
        self._is_inherited = False  # From a parent process that had used it.
        self._closed = False
        watch_forks(self)

    def forked(self) -> None:
        self._is_inherited = self._is_used
        # Freeing its last channel, even at exit, makes an old grpcio wait for a parent's thread.
        for channel in self._channels:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))

    def on_first_use(self, callback: Callable[[], None]) -> None:
        """Threads and timers start then, so that an unused client can be inherited by a fork."""
        self._on_first_use = callback

    def begin_call(self) -> None:
        self.check_usable()
        if not self._is_used:
            with self._mutex:
                if not self._is_used:
                    self._start()

    def _start(self) -> None:
        if self.shared_path:
            self.regions = Regions(self.shared_path)
            self.metadata += (("warpline-regions", self.regions.key),)
        self.lines = Lines(
            endpoint_of(self.target),
            self.credentials,
            self.metadata,
            self.connections,
            self.runtime.make_line,
        )
        weakref.finalize(self, self.lines.shut_down).atexit = False
        self._on_first_use()
        self._is_used = True

    def tick(self) -> None:
        """The upkeep of connections and shared memory, several times a second."""
        with self._mutex:
            if self.credentials and self.credentials.refresh():
                self.lines.retire()
                for channel in self._channels:
                    channel.retired = True
        self.lines.tick()
        if self.regions:
            self.regions.tick()
        self.close_retired()

    def check_usable(self) -> None:
        if self._closed:
            raise RuntimeError("the client is closed")
        if self._is_inherited:
            raise RuntimeError(
                "this client was used before a fork, and its connections belong to the parent; "
                "make a client in each process"
            )
        self.runtime.check_caller()

    def is_usable(self) -> bool:
        return not self._closed and not self._is_inherited

    def would_share(self, size: int) -> bool:
        """Whether a call with a payload of this size should be cut for shared memory."""
        return size > self.piece_bytes and self.regions is not None and self.regions.may_exist

    def note_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if len(self.shapes) >= _MOST_NOTES:
            self.shapes.clear()
        self.shapes[name] = shape

    def note_missing(self, weights_id: str) -> None:
        if len(self.missing) >= _MOST_NOTES:
            self.missing.clear()
        self.missing[weights_id] = time.monotonic()

    def may_lack(self, weights_id: str) -> bool:
        """Whether some replica lacked the weights just now."""
        since = self.missing.get(weights_id)
        return since is not None and time.monotonic() - since <= _SEARCH_SECONDS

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
        if self._is_inherited:
            return  # The parent's threads are not here to finish the closing.
        if self._is_used:
            self.lines.close()
        if self.regions:
            self.regions.close()
        with self._mutex:
            channels, self._channels = self._channels, set()
            rpcs = [rpc for channel in channels for rpc in channel.rpcs]
        for rpc in rpcs:
            rpc.cancel()
        for channel in channels:
            self.runtime.spawn(channel.close)
        await self.runtime.close()
