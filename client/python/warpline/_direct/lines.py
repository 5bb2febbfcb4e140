"""A client's lines: opens them in the background, shares them out, and drops the silent ones."""

import concurrent.futures
import contextlib
import itertools
import math
import select
import struct
import threading
import time
from collections.abc import Callable

from warpline._direct.http2 import Headers, Http2Stream
from warpline._direct.line import Line
from warpline._direct.link import Link
from warpline._target import Address, Endpoint
from warpline._tls import Credentials

# All in seconds.
_WAIT_FOR_A_LINE = 1.0
_BETWEEN_LOOKS = 1.0
# A silent replica may be behind a slow link, where each new line would waste what it had sent.
_REST_AFTER_SILENCE = 10.0


class Group:
    """A line to each replica, which requests take in turn."""

    def __init__(self, first_turn: int) -> None:
        self.lines: list[tuple[Address, Line]] = []  # Replaced, never changed in place.
        self.turns = itertools.count(first_turn)
        self.was_used = False  # Since the last look for replicas.
        self.wanted = 1  # How many addresses that look found.
        self.next_look = -math.inf
        self.wait_until = -math.inf
        self.opening: set[Address | None] = set()  # None stands for the look itself.
        # Done once that look has given a line, or has come to nothing.
        self.opened: concurrent.futures.Future[None] = concurrent.futures.Future()

    @property
    def has_several_addresses(self) -> bool:
        opening = self.opening.copy() - {None}
        return len(opening | {address for address, _ in self.lines}) > 1

    def pick(self) -> Line | None:
        self.was_used = True
        lines = self.lines
        for _ in lines:
            line = lines[next(self.turns) % len(lines)][1]
            if line.usable:
                return line
        return None


class Lines:
    """Thread-safe. With asyncio, its methods run on the loop."""

    def __init__(
        self,
        endpoint: Endpoint | None,
        credentials: Credentials | None,
        metadata: Headers,
        connections: int,
        make_line: Callable[[Http2Stream], Line],
    ) -> None:
        """With no `endpoint` there are never any lines."""
        # Small calls share a group, so that they travel together and never behind a large one.
        self.small = Group(0)
        self.large = [Group(index) for index in range(connections)]
        self._turns = itertools.count()
        can_connect = hasattr(select, "poll") and (not credentials or credentials.context)
        self._endpoint = endpoint if can_connect else None
        self._credentials = credentials
        self._metadata = metadata
        self._make_line = make_line
        self._mutex = threading.Lock()  # For changing the groups.
        self._resting: dict[Address, float] = {}  # Until when.

    def idle_group(self) -> Group:
        """For a large call of one request. A lone caller then keeps to one connection."""
        for group in self.large:
            if all(line.is_idle for _, line in group.lines):
                return group
        return self.large[next(self._turns) % len(self.large)]

    def open(self, group: Group) -> float:
        """Begins to open the group's lines if it is time to. Returns how long to wait for one."""
        now = time.monotonic()
        with self._mutex:
            if self._endpoint and now >= group.next_look and None not in group.opening:
                if not group.opening:
                    group.wait_until = now + _WAIT_FOR_A_LINE
                    group.opened = concurrent.futures.Future()
                group.next_look, group.was_used = now + _BETWEEN_LOOKS, False
                self._start(group, None, self._look, self._endpoint)
            return group.wait_until - now if group.opening else 0

    def _start(
        self, group: Group, key: Address | None, work: Callable[..., None], *arguments: object
    ) -> None:
        def run() -> None:
            try:
                with contextlib.suppress(OSError, ValueError, struct.error):
                    work(group, *arguments)
            finally:
                with self._mutex:
                    group.opening.discard(key)
                    has_line = any(line.usable for _, line in group.lines)
                    if not group.opened.done() and (has_line or not group.opening):
                        group.opened.set_result(None)

        group.opening.add(key)
        threading.Thread(target=run, name="warpline", daemon=True).start()

    def _look(self, group: Group, endpoint: Endpoint) -> None:
        addresses, now = endpoint.resolve(), time.monotonic()
        with self._mutex:
            group.wanted = len(addresses)
            for address, line in group.lines:
                if address not in addresses:
                    line.usable = False
            covered = group.opening | {address for address, line in group.lines if line.usable}
            for address in addresses - covered:
                if now >= self._resting.get(address, now):
                    self._start(group, address, self._open, endpoint, address)

    def _open(self, group: Group, endpoint: Endpoint, address: Address) -> None:
        credentials = self._credentials
        tls = credentials.context if credentials else None
        name = credentials.server_name if credentials else None
        headers = [
            (":method", "POST"),
            (":scheme", "https" if tls else "http"),
            (":path", "/warpline.v1.WarplineService/Run"),
            (":authority", name or endpoint.authority),
            ("te", "trailers"),
            ("content-type", "application/grpc"),
            *self._metadata,
        ]
        line = self._make_line(Http2Stream(Link(address, tls, name or endpoint.host), headers))
        with self._mutex:
            if self._endpoint and (not credentials or tls is credentials.context):
                group.lines = [*group.lines, (address, line)]

    def _all(self) -> list[tuple[Address, Line]]:
        return [entry for group in (self.small, *self.large) for entry in group.lines]

    def tick(self) -> None:
        now, lines = time.monotonic(), self._all()
        if silent := {address for address, line in lines if line.tick(now)}:
            resting = {address: until for address, until in self._resting.items() if until > now}
            self._resting = resting | dict.fromkeys(silent, now + _REST_AFTER_SILENCE)
            for address, line in lines:
                if address in silent:
                    line.end()
        for group in (self.small, *self.large):
            with self._mutex:
                group.lines = [entry for entry in group.lines if not entry[1].ended]
            if group.was_used and sum(line.usable for _, line in group.lines) < group.wanted:
                self.open(group)

    def retire(self, *, for_good: bool = False) -> None:
        """The lines that are open take no new requests, and end after their last."""
        with self._mutex:
            if for_good:
                self._endpoint = None
            for _, line in self._all():
                line.usable = False

    def close(self) -> None:
        self.retire(for_good=True)
        for _, line in self._all():
            line.close()
        for group in (self.small, *self.large):
            group.lines = []

    def shut_down(self) -> None:
        """For a client that is collected, on whatever thread, without having been closed."""
        self._endpoint = None
        for _, line in self._all():
            line.shut_down()
