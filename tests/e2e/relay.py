"""A loopback link to a server that a test can throttle, delay or freeze."""

import asyncio
import contextlib
import threading
import time

_CHUNK = 16 << 10
# Chunks that each direction of a connection may have on their way, like a TCP window.
_WINDOW = 8


class Relay:
    """Forwards from `target` to one server. Each direction's rate is shared by all connections.

    Given several servers, it is a load balancer: each new connection goes to the next.
    As `proxy`, it first reads an HTTP CONNECT request, and goes to its server whatever that names.
    """

    def __init__(self, *servers, bits_per_second=None, delay=0.0, proxy=False):
        self._addresses = [server.target.rsplit(":", 1) for server in servers]
        self._rate, self._delay, self._proxy = bits_per_second, delay, proxy
        self._free_at = {"up": 0.0, "down": 0.0}
        self._frozen_below = 0
        self._tasks = set()
        self.connections = 0  # Accepted so far.
        self.bytes = {"up": 0, "down": 0}  # Forwarded so far. Up is towards the server.
        self.asked_for = []  # What each CONNECT request named.

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self._listener = self._run(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.target = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    def __exit__(self, *_):
        self._run(self._cut(stop_listening=True))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def freeze(self, *, new_connections=True):
        """Stops forwarding, but keeps the connections open."""
        self._frozen_below = float("inf") if new_connections else self.connections

    def cut(self):
        """Closes the connections that are open."""
        self._run(self._cut())

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _cut(self, stop_listening=False):
        if stop_listening:
            self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        number = self.connections
        self.connections += 1
        self._tasks.add(asyncio.current_task())
        with (
            contextlib.suppress(OSError, EOFError, ExceptionGroup, asyncio.CancelledError),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(self._tasks.discard, asyncio.current_task())
            stack.callback(to_client.transport.abort)
            if self._proxy:
                self.asked_for.append(
                    (await from_client.readuntil(b"\r\n\r\n")).split()[1].decode()
                )
                to_client.write(b"HTTP/1.1 200 OK\r\n\r\n")
            address = self._addresses[number % len(self._addresses)]
            from_server, to_server = await asyncio.open_connection(*address)
            stack.callback(to_server.transport.abort)
            async with asyncio.TaskGroup() as tasks:
                for way, reader, writer in (
                    ("up", from_client, to_server),
                    ("down", from_server, to_client),
                ):
                    chunks = asyncio.Queue(_WINDOW)
                    tasks.create_task(self._take(way, reader, chunks))
                    tasks.create_task(self._deliver(way, number, chunks, writer))

    async def _take(self, way, reader, chunks):
        while data := await reader.read(_CHUNK):
            if self._rate:
                start = max(self._free_at[way], time.monotonic())
                self._free_at[way] = start + 8 * len(data) / self._rate
                await asyncio.sleep(start - time.monotonic())
            await chunks.put((time.monotonic() + self._delay, data))
        await chunks.put((0, b""))

    async def _deliver(self, way, number, chunks, writer):
        while True:
            due, data = await chunks.get()
            await asyncio.sleep(due - time.monotonic())
            if number < self._frozen_below:
                await asyncio.Event().wait()
            if not data:
                raise EOFError  # Ends the whole connection.
            self.bytes[way] += len(data)
            writer.write(data)
            await writer.drain()
