"""Finds out which replicas a target has, and asks them all the same question."""

import math
import time
from typing import NamedTuple

from google.protobuf.message import Message

from warpline._call import Call
from warpline._channel import Route
from warpline._errors import NotFoundError
from warpline._rpc import unary
from warpline._target import count_listed, names_several
from warpline._wire import frame
from warpline.v1 import warpline_pb2 as pb

# Replicas connect one by one, so a turn with nothing new may have been too early to be complete.
_SPARE_QUESTIONS = 8
# A target that is written for several replicas also gives them time, until all have answered. A
# replica that is down costs the whole of it, so only a call that changes weights waits long.
_WAIT_TO_READ = 0.25
_WAIT_TO_CHANGE = 1.0


class Census(NamedTuple):
    answered: set[str]  # The replicas' ids.
    listed: int  # How many replicas the target lists, or 0 if that is not known.


async def census(call: Call, route: Route, *, to_change: bool = False) -> Census:
    """The replicas that a private route reaches. As many further RPCs on it visit each once."""
    target = call.pool.target
    wait = (_WAIT_TO_CHANGE if to_change else _WAIT_TO_READ) if names_several(target) else 0
    counting = count_listed(target)
    seen: set[str] = set()
    repeats = listed = 0
    connected = None
    while repeats <= _SPARE_QUESTIONS + len(seen):
        info = pb.GetServerInfoResponse.FromString(await unary(call, route, "GetServerInfo", []))
        repeats = repeats + 1 if info.replica in seen else 0
        seen.add(info.replica)
        listed = counting.result() if counting.done() else 0
        connected = connected or time.monotonic() + wait
        if len(seen) < (listed or math.inf) and time.monotonic() < connected:
            repeats = 0
            await call.sleep(0.01, "replicas are connecting")
    return Census(seen, listed)


async def ask_each(
    call: Call, method: str, request: Message, *, to_change: bool = False
) -> list[bytes]:
    """The replies of those that do not answer NOT_FOUND, which is raised if all do."""
    replies: list[bytes] = []

    async def attempt() -> None:
        with call.pool.private_route() as route:
            count = len((await census(call, route, to_change=to_change)).answered)
            for turn in range(count):
                try:
                    replies.append(await unary(call, route, method, frame(request)))
                except NotFoundError:
                    if turn == count - 1 and not replies:
                        raise

    await call.retry(attempt)
    return replies
