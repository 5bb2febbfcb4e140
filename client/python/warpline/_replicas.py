"""Asks every connected replica the same question."""

import time

from google.protobuf.message import Message

from warpline._call import Call
from warpline._errors import NotFoundError
from warpline._pool import Channel
from warpline._wire import frame
from warpline.v1 import warpline_pb2 as pb

# Replicas connect one by one, so a turn with nothing new may have been too early to be complete.
_SPARE_QUESTIONS = 8
# A target that is written for several replicas also gives them time.
_TIME_TO_CONNECT = 0.25


async def ask_each(call: Call, method: str, request: Message) -> list[bytes]:
    """The replies of those that do not answer NOT_FOUND, which is raised if all do."""
    replies: list[bytes] = []

    async def attempt() -> None:
        # With a channel to itself, round_robin takes successive requests to each replica in turn.
        channel = Channel(call.pool)
        try:
            count = await _count(call, channel)
            for turn in range(count):
                try:
                    replies.append(await call.unary(channel, method, frame(request)))
                except NotFoundError:
                    if turn == count - 1 and not replies:
                        raise
        finally:
            await channel.close()

    await call.retry(attempt)
    return replies


async def _count(call: Call, channel: Channel) -> int:
    several = call.pool.target.startswith("dns:") or "," in call.pool.target
    connected = time.monotonic() + (_TIME_TO_CONNECT if several else 0)
    seen: set[str] = set()
    repeats = 0
    while repeats <= _SPARE_QUESTIONS + len(seen):
        info = pb.GetServerInfoResponse.FromString(await call.unary(channel, "GetServerInfo", []))
        repeats = repeats + 1 if info.replica in seen else 0
        seen.add(info.replica)
        if time.monotonic() < connected:
            repeats = 0
            await call.sleep(0.01, "replicas are connecting")
    return len(seen)
