"""Ends the waits that gRPC would not: past their deadline, or on a replica that has frozen.

gRPC misses a deadline while a write fills a socket, and its keepalive cannot tell a frozen server
from a slow link. So when a reply is late, the watchdog sends probes, which are GetServerInfo calls.
Those on the late RPC's own channel travel behind its data. Those on a new channel do not.

    On the RPC's channel              On a new channel        So
    all are answered                  (not tried)             The server is busy. Wait.
    some are not                      that replica answers    The link is slow. Wait.
    some are not                      only others answer      It has frozen. Move to the others.
    none is                           none is, for 20 s       The target is unavailable.

A new channel never sends to a frozen replica, because its handshake does not finish.
"""

import contextlib
import math
import time

from warpline._call import Call
from warpline._channel import Channel
from warpline._errors import DeadlineExceededError, Error, UnavailableError
from warpline._pool import Pool
from warpline._replicas import census
from warpline._rpc import Rpc
from warpline.v1 import warpline_pb2 as pb

# All in seconds.
_TICK = 0.25
_GRACE = 0.05  # Lets gRPC's own error for a deadline, which says more, come first.
_LATE = 0.5  # A wait this long is looked into.
_BETWEEN_INQUIRIES = 1.0
_TIME_TO_CONNECT = 2.0  # A replica that takes longer, when others connect at once, has frozen.
_SILENCE = 20.0
_LONGEST_INQUIRY = 60.0
_POLL = 0.02

# A connection that has been silent for longer than its data would take at this rate is dead, even
# though new ones work. That happens when a firewall forgets it, or behind a load balancer.
_SLOWEST_BYTES_PER_SECOND = 8 << 10


class _Probes:
    """Enough probes on one channel to reach each of its replicas."""

    def __init__(self, call: Call, channel: Channel, replicas: int) -> None:
        self._call = call
        self.channel = channel
        self.answered: set[str] = set()  # The replicas that have.
        self._pending: list[Rpc] = []
        # A retired channel may have closed by now, and then it needs no probes.
        with contextlib.suppress(UnavailableError):
            # Other RPCs take turns too, hence the surplus.
            for _ in range(2 * replicas + 4):
                self._pending.append(Rpc(call, channel, "GetServerInfo", b""))

    def close(self) -> None:
        for rpc in self._pending:
            rpc.close()

    async def all_ended_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            for rpc in [rpc for rpc in self._pending if rpc.done()]:
                self._pending.remove(rpc)
                with rpc, contextlib.suppress(Error):
                    self.answered.add(
                        pb.GetServerInfoResponse.FromString(await rpc.reply()).replica
                    )
            if not self._pending or time.monotonic() >= deadline:
                return not self._pending
            await self._call.sleep(_POLL, "probes are under way")


class Watchdog:
    """`_tick` runs on one thread or loop, and at most one inquiry runs beside it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._inquiry: Call | None = None  # The call that the probes belong to.
        self._next_inquiry = -math.inf
        self._unanswered_since = math.inf  # Finite while no probe of the inquiry has an answer.
        self._replicas = 1  # As last counted.

    def start(self) -> None:
        self._pool.runtime.repeat(_TICK, self._tick)

    def _tick(self) -> None:
        now, suspects = time.monotonic(), []
        for channel, rpcs in self._pool.snapshot().items():
            late = []
            for rpc in rpcs:
                if (since := rpc.waiting_since) is None:
                    if rpc.while_idle:
                        rpc.while_idle()
                elif now > rpc.call.deadline + _GRACE:
                    rpc.abandon(DeadlineExceededError("the timeout passed with no answer"))
                elif now - since > _LATE and rpc.call is not self._inquiry:
                    late.append((rpc, since))
            if late and self._is_dead(channel, rpcs, min(since for _, since in late)):
                self._abandon(channel, [rpc for rpc, _ in late], f"no answer for {_SILENCE:.0f} s")
            elif late or channel.suspect:
                suspects.append(channel)
        self._pool.tick()
        if suspects and now >= self._next_inquiry:
            self._next_inquiry = math.inf
            self._pool.runtime.spawn(lambda: self._inquire(suspects))

    def _is_dead(self, channel: Channel, rpcs: list[Rpc], waiting_since: float) -> bool:
        now = time.monotonic()
        if now - max(self._unanswered_since, self._pool.heard_at) > _SILENCE:
            return True
        under_way = sum(rpc.bytes_under_way for rpc in rpcs if rpc.waiting_since is not None)
        silence = now - max(waiting_since, channel.heard_at)
        return silence > _SILENCE + under_way / _SLOWEST_BYTES_PER_SECOND

    def _abandon(self, channel: Channel, rpcs: list[Rpc], cause: str) -> None:
        """The RPCs' calls retry them, on a new channel."""
        channel.retired = True
        for rpc in rpcs:
            rpc.abandon(UnavailableError(f"{self._pool.target} is unavailable: {cause}"))

    async def _inquire(self, suspects: list[Channel]) -> None:
        try:
            # An inquiry that fails, or meets a closed client, concludes nothing.
            with contextlib.suppress(Error, RuntimeError), contextlib.ExitStack() as stack:
                call = self._inquiry = Call(self._pool, _LONGEST_INQUIRY)
                if await self._finds_frozen_replica(call, suspects, stack):
                    # Every channel that is open has a connection to it.
                    for channel, rpcs in self._pool.snapshot().items():
                        waiting = [r for r in rpcs if r.waiting_since and r.call is not call]
                        self._abandon(channel, waiting, "a replica has stopped answering")
        finally:
            self._unanswered_since = math.inf
            self._next_inquiry = time.monotonic() + _BETWEEN_INQUIRIES

    async def _finds_frozen_replica(
        self, call: Call, suspects: list[Channel], stack: contextlib.ExitStack
    ) -> bool:
        def probe(channel: Channel) -> _Probes:
            return stack.enter_context(contextlib.closing(_Probes(call, channel, self._replicas)))

        began = self._unanswered_since = time.monotonic()
        for channel in suspects:
            channel.suspect = False
        early = [probe(channel) for channel in suspects]
        silent = [
            p for p in early if not await p.all_ended_within(began + _LATE - time.monotonic())
        ]
        if not silent:
            return False

        while (live := await self._find_live_replicas(call)) is None:
            pass
        self._replicas = len(live)

        # A connection keeps its order. So if every live replica answers a later probe while an
        # early one is still waiting, that one went to a replica that is not live.
        later = [probe(probes.channel) for probes in silent]
        await call.sleep(_LATE / 2, "probes are under way")
        for first, second in zip(silent, later, strict=True):
            await second.all_ended_within(0)
            if live <= second.answered and not await first.all_ended_within(_LATE / 2):
                return True
        return False

    async def _find_live_replicas(self, call: Call) -> set[str] | None:
        """Those that answer on a new channel. None if one froze after it had connected."""
        with self._pool.private_route() as route:
            opened = time.monotonic()
            with Rpc(call, route, "GetServerInfo", b"", wait_for_ready=True) as rpc:
                await rpc.reply()
            self._unanswered_since = math.inf
            # The slower the link, the further apart two live replicas may connect, and the longer
            # they take to count.
            delay = time.monotonic() - opened
            await call.sleep(_TIME_TO_CONNECT + 3 * delay, "replicas connect")
            self._unanswered_since = time.monotonic()  # They may all have frozen by now.
            time_to_count = _TIME_TO_CONNECT + 10 * self._replicas * delay
            whole, call.deadline = call.deadline, time.monotonic() + time_to_count
            try:
                live = (await census(call, route)).answered
            except DeadlineExceededError:
                return None
            finally:
                call.deadline = whole
            self._unanswered_since = math.inf
            return live
