"""NVIDIA's Triton server, from the nvidia-pytriton wheel, with the jobs on its Python back end.

Only the wheel's server program is used: PyTriton's own API would add a hop to every call. This file
is also the model that Triton loads.
"""

import atexit
import os
import socket
import sys
from pathlib import Path
from typing import Any

import numpy as np
from certificates import EXPECT_SERVER_NAME, Identity
from jobs import Array, Call, Job

CONFIG = """
backend: "python"
input { name: "probs" data_type: TYPE_FP32 dims: [-1, -1] optional: true }
input { name: "a" data_type: TYPE_FP16 dims: [-1, -1] optional: true }
input { name: "b" data_type: TYPE_FP16 dims: [-1, -1] optional: true }
output { name: "tokens" data_type: TYPE_INT64 dims: [-1] }
output { name: "c" data_type: TYPE_FP16 dims: [-1, -1] }
instance_group { kind: KIND_CPU }
"""


class TritonPythonModel:
    def initialize(self, _args: object) -> None:
        from torch_model import Model

        self._model = Model(os.environ["WEIGHTS_FILE"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        import torch

        utils = sys.modules["triton_python_backend_utils"]
        # Tensors cross by DLPack, which copies nothing. This build misreads NumPy 2's arrays.
        inputs = {t.name(): torch.from_dlpack(t.to_dlpack()).numpy() for t in request.inputs()}
        name, run = ("tokens", self._model.sample) if "probs" in inputs else ("c", self._model.gemm)
        result = torch.to_dlpack(torch.from_numpy(run(**inputs)))
        return utils.InferenceResponse([utils.Tensor.from_dlpack(name, result)])


def prepare(
    wheel: Path, folder: Path, weights: Path, identity: Identity | None
) -> tuple[list[object], dict[str, str], int]:
    """Lays out a model repository in `folder`. Gives the command, environment and port."""
    home = wheel.resolve() / "pytriton/tritonserver"
    models, backends = folder / "models", folder / "backends"
    (models / "jobs/1").mkdir(parents=True)
    (models / "jobs/config.pbtxt").write_text(CONFIG)
    (models / "jobs/1/model.py").write_text(
        f"import sys\nsys.path[:0] = {sys.path}\nfrom triton_server import TritonPythonModel\n"
    )
    (backends / "python").mkdir(parents=True)
    stubs = home / f"python_backend_stubs/3.{sys.version_info.minor}"
    for file in [*(home / "backends/python").iterdir(), *stubs.iterdir()]:
        (backends / "python" / file.name).symlink_to(file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command: list[object] = [home / "bin/tritonserver", f"--model-repository={models}"]
    command += [f"--backend-directory={backends}", "--log-info=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}"]
    command += ["--allow-http=false", "--allow-metrics=false", "--exit-timeout-secs=0"]
    command += [f"--backend-config=python,shm-default-byte-size={256 << 20}"]
    if identity:
        command += ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={identity.ca}"]
        command += [f"--grpc-server-cert={identity.cert}", f"--grpc-server-key={identity.key}"]
    libraries = [f"{wheel.resolve()}/nvidia_pytriton.libs", f"{sys.base_prefix}/lib"]
    environment = {
        "LD_LIBRARY_PATH": os.pathsep.join([*libraries, os.environ.get("LD_LIBRARY_PATH", "")]),
        "WEIGHTS_FILE": str(weights),
    }
    return command, environment, port


class Client:
    def __init__(self, target: str, identity: Identity | None) -> None:
        import tritonclient.grpc

        options: dict[str, Any] = {}
        if identity:
            options = {
                "ssl": True,
                "root_certificates": identity.ca,
                "private_key": identity.key,
                "certificate_chain": identity.cert,
                # These replace tritonclient's own options, which lift the same limit.
                "channel_args": [("grpc.max_receive_message_length", -1), EXPECT_SERVER_NAME],
            }
        self._api = tritonclient.grpc
        self._client = tritonclient.grpc.InferenceServerClient(target, **options)

    def run(self, job: Job, inputs: list[Array]) -> Array:
        names, dtype, output = _signature(job)
        tensors = [
            self._api.InferInput(name, list(array.shape), dtype).set_data_from_numpy(array)
            for name, array in zip(names, inputs, strict=False)
        ]
        wanted = [self._api.InferRequestedOutput(output)]
        result: Array = self._client.infer("jobs", tensors, outputs=wanted).as_numpy(output)
        return result

    def prepare_shared(self, job: Job, inputs: list[Array]) -> Call:
        """The input and the result stay in Triton's system shared memory, so a call copies none."""
        from tritonclient.utils import shared_memory

        def region(role: str, size: int) -> tuple[Any, str]:
            name = f"warpline_bench_{os.getpid()}_{job.kind}_{job.rows}_{role}"
            handle = shared_memory.create_shared_memory_region(name, f"/{name}", size)
            atexit.register(shared_memory.destroy_shared_memory_region, handle)
            self._client.register_system_shared_memory(name, f"/{name}", size)
            return handle, name

        names, dtype, output = _signature(job)
        given, given_name = region("in", job.request_bytes)
        shared_memory.set_shared_memory_region(given, inputs)
        tensor = self._api.InferInput(names[0], list(inputs[0].shape), dtype)
        tensor.set_shared_memory(given_name, job.request_bytes)
        result, result_name = region("out", job.reply_bytes)
        wanted = self._api.InferRequestedOutput(output)
        wanted.set_shared_memory(result_name, job.reply_bytes)
        layout = (np.int64, [job.rows]) if job.kind == "probs" else (np.float16, [job.rows, job.n])

        def call() -> Array:
            self._client.infer("jobs", [tensor], outputs=[wanted])
            view: Array = shared_memory.get_contents_as_numpy(result, *layout)
            return view

        return call


def _signature(job: Job) -> tuple[list[str], str, str]:
    """The inputs' names and type, and the output's name."""
    return (["probs"], "FP32", "tokens") if job.kind == "probs" else (["a", "b"], "FP16", "c")
