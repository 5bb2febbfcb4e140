"""The service that users write today: Python grpcio, `bytes` fields, unary calls and PyTorch.

Usage: plain.py WEIGHTS.npy [IDENTITY]

IDENTITY is the folder of its files for mutual TLS.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from certificates import EXPECT_SERVER_NAME, Identity
from jobs import Array, Job
from warpline.v1 import warpline_pb2 as pb

LIMITS = [("grpc.max_receive_message_length", -1)]


def _fill(tensor: pb.Tensor, array: Array) -> None:
    tensor.shape.extend(array.shape)
    tensor.data = array.tobytes()


def _view(tensor: pb.Tensor, dtype: type[Any]) -> Array:
    return np.frombuffer(tensor.data, dtype).reshape(tensor.shape)


class Client:
    def __init__(self, target: str, identity: Identity | None) -> None:
        channel: Any
        if identity:
            pems = (path.read_bytes() for path in (identity.ca, identity.key, identity.cert))
            options = [*LIMITS, EXPECT_SERVER_NAME]
            channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*pems), options)
        else:
            channel = grpc.insecure_channel(target, LIMITS)
        self._sample = channel.unary_unary("/Plain/Sample")
        self._gemm = channel.unary_unary("/Plain/Gemm")

    def run(self, job: Job, inputs: list[Array]) -> Array:
        if job.kind == "probs":
            sample = pb.SampleRequest()
            _fill(sample.probs, inputs[0])
            reply = self._sample(sample.SerializeToString())
            return np.array(pb.SampleResponse.FromString(reply).tokens)
        gemm = pb.GemmRequest()
        for tensor, array in zip((gemm.a, gemm.b), inputs, strict=False):
            _fill(tensor, array)
        return _view(pb.GemmResponse.FromString(self._gemm(gemm.SerializeToString())).c, np.float16)


def serve(weights_file: str, identity: Identity | None) -> None:
    from torch_model import Model  # Its clients need not load PyTorch.

    model = Model(weights_file)

    def sample(message: bytes, _context: object) -> bytes:
        tokens = model.sample(_view(pb.SampleRequest.FromString(message).probs, np.float32))
        return bytes(pb.SampleResponse(tokens=tokens.tolist()).SerializeToString())

    def gemm(message: bytes, _context: object) -> bytes:
        request, response = pb.GemmRequest.FromString(message), pb.GemmResponse()
        b = _view(request.b, np.float16) if request.HasField("b") else None
        _fill(response.c, model.gemm(_view(request.a, np.float16), b))
        return bytes(response.SerializeToString())

    methods: dict[str, Any] = {
        "Sample": grpc.unary_unary_rpc_method_handler(sample),
        "Gemm": grpc.unary_unary_rpc_method_handler(gemm),
    }
    handlers = [grpc.method_handlers_generic_handler("Plain", methods)]
    server = grpc.server(ThreadPoolExecutor(4), handlers, options=LIMITS)
    if identity:
        pair = (identity.key.read_bytes(), identity.cert.read_bytes())
        mutual = grpc.ssl_server_credentials([pair], identity.ca.read_bytes(), True)
        port = server.add_secure_port("127.0.0.1:0", mutual)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    serve(sys.argv[1], Identity(Path(sys.argv[2])) if len(sys.argv) > 2 else None)
