"""Finds out which replicas a target has, and asks them all the same question."""

import time

from google.protobuf.message import Message

from warpline._call import Call
from warpline._channel import Route
from warpline._errors import NotFoundError
from warpline._rpc import unary
from warpline._target import names_several
from warpline._wire import frame
from warpline.v1 import warpline_pb2 as pb

# Replicas connect one by one, so a turn with nothing new may have been too early to be complete.
_SPARE_QUESTIONS = 8
# A target that is written for several replicas also gives them time.
_TIME_TO_CONNECT = 0.25


async def census(call: Call, route: Route) -> set[str]:
    """The replicas that a private route reaches. As many further RPCs on it visit each once."""
    seen: set[str] = set()
    repeats = 0
    connected = None
    while repeats <= _SPARE_QUESTIONS + len(seen):
        info = pb.GetServerInfoResponse.FromString(await unary(call, route, "GetServerInfo", []))
        repeats = repeats + 1 if info.replica in seen else 0
        seen.add(info.replica)
        connected = connected or time.monotonic() + _TIME_TO_CONNECT
        if names_several(call.pool.target) and time.monotonic() < connected:
            repeats = 0
            await call.sleep(0.01, "replicas are connecting")
    return seen


async def ask_each(call: Call, method: str, request: Message) -> list[bytes]:
    """The replies of those that do not answer NOT_FOUND, which is raised if all do."""
    replies: list[bytes] = []

    async def attempt() -> None:
        with call.pool.private_route() as route:
            count = len(await census(call, route))
            for turn in range(count):
                try:
                    replies.append(await unary(call, route, method, frame(request)))
                except NotFoundError:
                    if turn == count - 1 and not replies:
                        raise

    await call.retry(attempt)
    return replies
