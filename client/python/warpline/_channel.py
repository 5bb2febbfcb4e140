"""Channels and routes.

A channel is gRPC's: one connection to each replica, which its RPCs take in turn. A route is a place
for a channel. When a channel is retired, its route opens another for new RPCs, and the old one
closes after its last RPC.
"""

import math
from typing import Any

from warpline._runtime import Runtime

_ROW_METHODS = ("Sample", "Score", "Top")
# An empty socket takes this much at once, even if its peer has stopped reading.
SOCKET_ROOM = 48 << 10


class Channel:
    """A gRPC channel with the RPCs that are open on it."""

    def __init__(self, runtime: Runtime, grpc_channel: Any) -> None:
        self._runtime = runtime
        self._grpc = grpc_channel
        self._methods: dict[str, Any] = {}
        self._may_hold_data = False  # Whether a socket may still hold an unanswered request.
        self.rpcs: set[Any] = set()  # Each is an Rpc.
        self.retired = False
        self.heard_at = -math.inf  # When a reply last came.
        self.suspect = False  # An RPC ended unanswered, and the watchdog has yet to look.

    def start(self, name: str, request: Any, options: dict[str, Any]) -> Any:
        """Starts an RPC with raw bytes as its messages, and returns gRPC's object for it.

        A unary request has at most SOCKET_ROOM of them.
        """
        if name not in self._methods:
            make = self._grpc.stream_stream if name == "Run" else self._grpc.unary_unary
            self._methods[name] = make(f"/warpline.v1.WarplineService/{name}")
        method = self._methods[name]
        if name == "Run":
            return method(request, **options)
        if name not in _ROW_METHODS:
            return self._runtime.start_unary(method, request, options)
        can_stick = len(self.rpcs) > 1 or self._may_hold_data
        return self._runtime.start_quickly(method, request, options, self._grpc, can_stick)

    def note_unanswered(self) -> None:
        self.suspect = self._may_hold_data = True

    async def close(self) -> None:
        await self._runtime.result(self._grpc.close())


class Route:
    def __init__(self, index: int = 0) -> None:
        self.index = index  # Which of the client's `connections` it is.
        self.channel: Channel | None = None
