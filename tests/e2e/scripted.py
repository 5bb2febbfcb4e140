"""A stand-in server whose failures a test writes, and which records what it is sent."""

import concurrent.futures
import contextlib
import queue
import threading
from typing import NamedTuple

import grpc
from warpline.v1 import warpline_pb2 as pb
from warpline.v1 import warpline_pb2_grpc


class Failure(NamedTuple):
    code: grpc.StatusCode
    message: str
    retryable: bool = False
    ends_stream: bool = False


BUSY = Failure(grpc.StatusCode.RESOURCE_EXHAUSTED, "--max-admitted-bytes is reached", True)
STOPPING = Failure(grpc.StatusCode.UNAVAILABLE, "stopping", True, ends_stream=True)


class Scripted(warpline_pb2_grpc.WarplineServiceServicer):
    """Answers each row with its number, unless `fail(request)` gives a Failure."""

    def __init__(self):
        self.fail = lambda request: None
        self.requests = []  # SampleRequests, and the PutTensorRequests that carry data.
        self.priorities = []  # Of those that came on a Run stream.
        self.bundles = []  # How many requests each had.
        self.peers = set()
        self.metadata = None
        self.ended = threading.Event()  # A call has, or a request was cancelled.

    def fail_with(self, *failures):
        left = list(failures)
        self.fail = lambda request: left.pop(0) if left else None

    def _note(self, request, context):
        self.requests.append(request)
        self.peers.add(context.peer())
        self.metadata = dict(context.invocation_metadata())
        context.add_callback(self.ended.set)
        return self.fail(request)

    @staticmethod
    def _abort(context, failure):
        if failure.retryable:
            context.set_trailing_metadata([("warpline-retryable", "true")])
        context.abort(failure.code, failure.message)

    @staticmethod
    def _tokens(request):
        first = request.first_row
        return pb.SampleResponse(tokens=range(first, first + request.probs.shape[0]))

    def GetServerInfo(self, request, context):
        return pb.GetServerInfoResponse(replica="scripted")

    def Sample(self, request, context):
        if failure := self._note(request, context):
            self._abort(context, failure)
        return self._tokens(request)

    def _each_of(self, messages):
        """Reads ahead on another thread, so that a cancellation is seen while `fail` waits."""
        arrived = queue.SimpleQueue()

        def read():
            with contextlib.suppress(grpc.RpcError):
                for message in messages:
                    self.bundles += [len(message.bundle)] if message.bundle else []
                    for request in message.bundle or [message]:
                        if request.HasField("cancel"):
                            self.ended.set()
                        arrived.put(request)
            arrived.put(None)

        threading.Thread(target=read, daemon=True).start()
        return iter(arrived.get, None)

    def Run(self, requests, context):
        """Takes samples, and uploads of one piece."""
        context.send_initial_metadata([("warpline-replica", "scripted")])
        for request in self._each_of(requests):
            if not request.HasField("sample") and not request.put.data:
                continue
            self.priorities.append(request.priority)
            reply = pb.RunResponse(tag=request.tag, done=True)
            failure = self._note(getattr(request, request.WhichOneof("kind")), context)
            if failure and failure.ends_stream:
                self._abort(context, failure)
            elif failure:
                reply.error.code, reply.error.message = failure.code.value[0], failure.message
                reply.error.retryable = failure.retryable
            elif request.HasField("sample"):
                reply.sample.CopyFrom(self._tokens(request.sample))
            else:
                stored = pb.TensorInfo(id="stored", dtype=pb.D_TYPE_F16, shape=[12, 4])
                reply.put.tensor.CopyFrom(stored)
            yield reply


@contextlib.contextmanager
def serve_scripted():
    servicer = Scripted()
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(64))
    warpline_pb2_grpc.add_WarplineServiceServicer_to_server(servicer, server)
    servicer.target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield servicer
    finally:
        server.stop(0).wait()
