"""One call of the public API: its deadline, its retries and its workers."""

import concurrent.futures
import functools
import heapq
import math
import numbers
import random
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from warpline._errors import DeadlineExceededError, Error, InvalidArgumentError, should_retry
from warpline._pool import Pool
from warpline._runtime import Worker

T = TypeVar("T")

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.5
# A target that has never answered is probably wrong. This only covers a replica that was stopping.
_UNANSWERED_RETRY_FOR = 0.25


class Call:
    """`deadline` is by time.monotonic. The watchdog ends any wait for a reply that outlasts it."""

    def __init__(self, pool: Pool, timeout: float | None) -> None:
        if timeout is None:
            timeout = math.inf
        elif not isinstance(timeout, (float, int, numbers.Real)) or math.isnan(timeout):
            raise InvalidArgumentError(f"timeout: {timeout!r} is not a number of seconds")
        pool.begin_call()
        if timeout <= 0:
            raise DeadlineExceededError(f"the timeout of {timeout} s passed before the call began")
        self.pool = pool
        self.runtime = pool.runtime
        self.deadline = time.monotonic() + float(timeout)

    async def sleep(self, seconds: float, reason: object) -> None:
        left = self.deadline - time.monotonic()
        await self.runtime.sleep(max(min(seconds, left), 0))
        self.pool.check_usable()
        if left <= seconds:
            raise DeadlineExceededError(f"the timeout passed while waiting: {reason}")

    async def wait(self, future: "concurrent.futures.Future[Any]", seconds: float) -> None:
        """Returns when `future` is done, or after `seconds`."""
        await self.runtime.wait(future, max(min(seconds, self.deadline - time.monotonic()), 0))
        self.pool.check_usable()
        if time.monotonic() >= self.deadline:
            raise DeadlineExceededError("the timeout passed with no answer")

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        backoff = None
        while True:
            try:
                return await attempt()
            except Error as error:
                backoff = backoff or Backoff(self)
                await backoff.pause_or_raise(error)

    async def gather(self, workers: Sequence[Worker]) -> None:
        def stop() -> None:
            self.deadline = -math.inf

        await self.runtime.gather(workers, stop)

    async def spread(
        self, tasks: Sequence[T], workers: Sequence[Callable[[T], Awaitable[None]]]
    ) -> None:
        """Gives each task, in order, to the next free worker. The first failure stops them."""
        if not tasks:
            return
        if len(tasks) == 1:
            return await workers[0](tasks[0])
        queue = TaskQueue(tasks)
        await self.gather([functools.partial(queue.drain, w) for w in workers[: len(tasks)]])
        queue.raise_failure()


class TaskQueue(Generic[T]):
    """Tasks that workers take in order, until none is left or one has failed. Thread-safe."""

    def __init__(self, tasks: Sequence[T]) -> None:
        self._tasks = tasks
        self._mutex = threading.Lock()
        self._waiting = list(range(len(tasks)))  # A heap of indices.
        self._failures: dict[int, Exception] = {}
        self.finished = 0

    def __len__(self) -> int:
        """The tasks that are not finished."""
        return len(self._tasks) - self.finished

    async def drain(self, work: Callable[[T], Awaitable[None]]) -> None:
        """Runs tasks until there is none to take. A task that raises `WorkerLost` is put back."""
        while True:
            with self._mutex:
                if self._failures or not self._waiting:
                    return
                index = heapq.heappop(self._waiting)
            try:
                await work(self._tasks[index])
            except WorkerLost:
                with self._mutex:
                    heapq.heappush(self._waiting, index)
                return
            except Exception as error:
                self._failures[index] = error
                return
            with self._mutex:
                self.finished += 1

    def raise_failure(self) -> None:
        """Raises the error of the earliest task to fail: the one that an uncut call would give."""
        if self._failures:
            raise self._failures[min(self._failures)]


class WorkerLost(Exception):
    """This worker can do no more, but another could do its task."""


class Backoff:
    """Paces the retries of one piece of work."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._pause = _FIRST_PAUSE
        self._first_failure = math.inf

    async def pause_or_raise(self, error: Error) -> None:
        if not should_retry(error):
            raise error
        pool, now = self._call.pool, time.monotonic()
        self._first_failure = min(self._first_failure, now)
        patience = pool.retry_for
        if pool.heard_at == -math.inf:
            patience = min(patience, _UNANSWERED_RETRY_FOR)
        if now - self._first_failure >= patience:
            error._given_up = True
            raise error
        await self._call.sleep(self._pause * random.uniform(0.5, 1), error)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
