"""Random inputs, parameters and outputs for every model: none harms the server."""

import collections

import grpc
import numpy as np
from random_requests import HEAD, Chooser
from raw import Code, assert_recovered, channel, connect, put
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

MODELS = ["gemm", "sample_probs", "sample_logits", "score_probs", "score_logits"]
MODELS += [f"{operation}.head" for operation in ("gemm", "sample", "score", "top")]
TYPES = ["?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
STRAYS = ["weights", "logit_bias", "logprobs_mode", "result_dtype", "timeout", "probs", "b", ""]
WORDS = ["processed", "RAW", "FP32", "bf16", "I32", "true", "7", "0.5", "1e99", "", "nan"]


def add_input(request, name, datatype, dims, choose):
    if name in ("allowed_tokens", "allowed_bitmask"):
        values = choose.words(name)
    elif len(dims) == 2 and datatype.endswith(("FP32", "FP16")) and "bias" not in name:
        values = choose.floats(name)
    else:
        shape = [choose.rows if name == "tokens" else 1 if dims[0] == 1 else choose.count()]
        shape += [2] * (len(dims) - 1)
        pick = choose.real if "FP" in datatype else choose.integer
        values = np.reshape([pick() for _ in range(np.prod(shape))], shape)
        values = values.astype("f4" if "FP" in datatype else "i4")
    if choose.rarely():
        with np.errstate(all="ignore"):
            values = values.astype(choose.one_of(TYPES))
    shape = [*values.shape, choose.integer()] if choose.rarely() else values.shape
    request.inputs.add(name=name, datatype=np_to_triton_dtype(values.dtype), shape=shape)
    request.raw_input_contents.append(values.tobytes())


def random_request(model, config, choose):
    request = service_pb2.ModelInferRequest(model_name=model)
    specs = {one.name: one for one in config.input}
    names = {name for name, one in specs.items() if not one.optional}
    for name in sorted(names | {choose.one_of(list(specs)) for _ in range(2)}):
        datatype = "FP32" if specs[name].data_type >= 10 else "INT32"
        stray = choose.one_of(STRAYS) if choose.rarely() else name
        add_input(request, stray, datatype, specs[name].dims, choose)
    if choose.one_of([True, False]):
        field, value = choose.one_of(
            [
                ("bool_param", True),
                ("int64_param", choose.integer()),
                ("double_param", choose.real()),
                ("string_param", choose.one_of(WORDS)),
            ]
        )
        setattr(request.parameters[choose.one_of([*specs, *STRAYS])], field, value)
    if choose.one_of([True, False, False]):
        request.outputs.add(name=choose.one_of(config.output).name)
    return request


def test_random_requests_are_served_or_refused(start_server):
    server = start_server()
    put(connect(server), HEAD, name="head")
    outcomes = collections.Counter()
    with channel(server) as connection:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(connection)
        for model in MODELS:
            config = stub.ModelConfig(service_pb2.ModelConfigRequest(name=model)).config
            for seed in range(600):
                try:
                    response = stub.ModelInfer(random_request(model, config, Chooser(seed)))
                except grpc.RpcError as error:
                    assert error.code() in (Code.INVALID_ARGUMENT, Code.DEADLINE_EXCEEDED), seed
                    continue
                outcomes[model] += 1
                for output, data in zip(
                    response.outputs, response.raw_output_contents, strict=True
                ):
                    assert len(data) * 8 == np.prod(output.shape) * int(output.datatype[-2:])
    assert all(20 < outcomes[model] < 500 for model in MODELS), outcomes
    assert_recovered(server, weights_bytes=1 << 16)
