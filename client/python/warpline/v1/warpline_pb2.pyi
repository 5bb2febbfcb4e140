from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
D_TYPE_BF16: DType
D_TYPE_F16: DType
D_TYPE_F32: DType
D_TYPE_I32: DType
D_TYPE_UNSPECIFIED: DType
LOGPROBS_MODE_PROCESSED: LogprobsMode
LOGPROBS_MODE_RAW: LogprobsMode
LOGPROBS_MODE_UNSPECIFIED: LogprobsMode
PRIORITY_BACKGROUND: Priority
PRIORITY_INTERACTIVE: Priority
PRIORITY_UNSPECIFIED: Priority

class AllowedIds(_message.Message):
    __slots__ = ["all", "tokens"]
    ALL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    all: bool
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., all: bool = ...) -> None: ...

class BadRow(_message.Message):
    __slots__ = ["reason", "row"]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    reason: str
    row: int
    def __init__(self, row: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DeleteTensorRequest(_message.Message):
    __slots__ = ["id"]
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DeleteTensorResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DeviceInfo(_message.Message):
    __slots__ = ["compute_capability", "lanes", "memory_bytes", "name"]
    COMPUTE_CAPABILITY_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    compute_capability: str
    lanes: int
    memory_bytes: int
    name: str
    def __init__(self, name: _Optional[str] = ..., compute_capability: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., lanes: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ["code", "message", "retryable"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RETRYABLE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    retryable: bool
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., retryable: bool = ...) -> None: ...

class GemmRequest(_message.Message):
    __slots__ = ["a", "b", "first_row", "into", "refuse_overflow", "result_dtype", "weights"]
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    REFUSE_OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    RESULT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    a: Tensor
    b: Tensor
    first_row: int
    into: SharedBytes
    refuse_overflow: bool
    result_dtype: DType
    weights: str
    def __init__(self, a: _Optional[_Union[Tensor, _Mapping]] = ..., b: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[str] = ..., result_dtype: _Optional[_Union[DType, str]] = ..., first_row: _Optional[int] = ..., refuse_overflow: bool = ..., into: _Optional[_Union[SharedBytes, _Mapping]] = ...) -> None: ...

class GemmResponse(_message.Message):
    __slots__ = ["c", "first_row", "timing", "weights"]
    C_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    c: Tensor
    first_row: int
    timing: Timing
    weights: str
    def __init__(self, first_row: _Optional[int] = ..., c: _Optional[_Union[Tensor, _Mapping]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., weights: _Optional[str] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ["backend", "devices", "limits", "replica", "version", "weights_bytes"]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_BYTES_FIELD_NUMBER: _ClassVar[int]
    backend: str
    devices: _containers.RepeatedCompositeFieldContainer[DeviceInfo]
    limits: ServerLimits
    replica: str
    version: str
    weights_bytes: int
    def __init__(self, version: _Optional[str] = ..., backend: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[DeviceInfo, _Mapping]]] = ..., limits: _Optional[_Union[ServerLimits, _Mapping]] = ..., weights_bytes: _Optional[int] = ..., replica: _Optional[str] = ...) -> None: ...

class KeptSet(_message.Message):
    __slots__ = ["count", "logprobs", "tokens"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    count: int
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, count: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class ListTensorsRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListTensorsResponse(_message.Message):
    __slots__ = ["tensors"]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ...) -> None: ...

class LogitBias(_message.Message):
    __slots__ = ["tokens", "values"]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class PutTensorRequest(_message.Message):
    __slots__ = ["data", "header"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    header: TensorHeader
    def __init__(self, header: _Optional[_Union[TensorHeader, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class PutTensorResponse(_message.Message):
    __slots__ = ["tensor"]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: TensorInfo
    def __init__(self, tensor: _Optional[_Union[TensorInfo, _Mapping]] = ...) -> None: ...

class RegionRequest(_message.Message):
    __slots__ = ["add", "key", "remove"]
    ADD_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    add: int
    key: str
    remove: int
    def __init__(self, key: _Optional[str] = ..., add: _Optional[int] = ..., remove: _Optional[int] = ...) -> None: ...

class RegionResponse(_message.Message):
    __slots__ = ["error", "replica"]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    error: Error
    replica: str
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ..., replica: _Optional[str] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ["bundle", "cancel", "create_temporary", "drop_temporary", "gemm", "hold_weights", "priority", "put", "release_weights", "sample", "score", "tag", "timeout_us", "top", "write_temporary"]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    CREATE_TEMPORARY_FIELD_NUMBER: _ClassVar[int]
    DROP_TEMPORARY_FIELD_NUMBER: _ClassVar[int]
    GEMM_FIELD_NUMBER: _ClassVar[int]
    HOLD_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    RELEASE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_US_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    WRITE_TEMPORARY_FIELD_NUMBER: _ClassVar[int]
    bundle: _containers.RepeatedCompositeFieldContainer[RunRequest]
    cancel: Cancel
    create_temporary: TensorHeader
    drop_temporary: str
    gemm: GemmRequest
    hold_weights: str
    priority: Priority
    put: PutTensorRequest
    release_weights: str
    sample: SampleRequest
    score: ScoreRequest
    tag: int
    timeout_us: int
    top: TopRequest
    write_temporary: WriteTemporary
    def __init__(self, tag: _Optional[int] = ..., timeout_us: _Optional[int] = ..., priority: _Optional[_Union[Priority, str]] = ..., sample: _Optional[_Union[SampleRequest, _Mapping]] = ..., gemm: _Optional[_Union[GemmRequest, _Mapping]] = ..., put: _Optional[_Union[PutTensorRequest, _Mapping]] = ..., create_temporary: _Optional[_Union[TensorHeader, _Mapping]] = ..., write_temporary: _Optional[_Union[WriteTemporary, _Mapping]] = ..., drop_temporary: _Optional[str] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., hold_weights: _Optional[str] = ..., release_weights: _Optional[str] = ..., score: _Optional[_Union[ScoreRequest, _Mapping]] = ..., top: _Optional[_Union[TopRequest, _Mapping]] = ..., bundle: _Optional[_Iterable[_Union[RunRequest, _Mapping]]] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ["bundle", "done", "error", "gemm", "put", "sample", "score", "tag", "top"]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    GEMM_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    bundle: _containers.RepeatedCompositeFieldContainer[RunResponse]
    done: bool
    error: Error
    gemm: GemmResponse
    put: PutTensorResponse
    sample: SampleResponse
    score: ScoreResponse
    tag: int
    top: TopResponse
    def __init__(self, tag: _Optional[int] = ..., done: bool = ..., sample: _Optional[_Union[SampleResponse, _Mapping]] = ..., gemm: _Optional[_Union[GemmResponse, _Mapping]] = ..., put: _Optional[_Union[PutTensorResponse, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., score: _Optional[_Union[ScoreResponse, _Mapping]] = ..., top: _Optional[_Union[TopResponse, _Mapping]] = ..., bundle: _Optional[_Iterable[_Union[RunResponse, _Mapping]]] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ["allowed_ids", "allowed_tokens", "first_row", "frequency_penalty", "hidden", "kept", "logit_bias", "logits", "logprobs", "logprobs_mode", "min_p", "output_tokens", "presence_penalty", "probs", "prompt_tokens", "repetition_penalty", "row_seeds", "seed", "skip_bad_rows", "step", "temperature", "top_k", "top_p", "weights"]
    ALLOWED_IDS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_MODE_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    ROW_SEEDS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SKIP_BAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    allowed_ids: _containers.RepeatedCompositeFieldContainer[AllowedIds]
    allowed_tokens: Tensor
    first_row: int
    frequency_penalty: _containers.RepeatedScalarFieldContainer[float]
    hidden: Tensor
    kept: int
    logit_bias: _containers.RepeatedCompositeFieldContainer[LogitBias]
    logits: Tensor
    logprobs: int
    logprobs_mode: LogprobsMode
    min_p: _containers.RepeatedScalarFieldContainer[float]
    output_tokens: _containers.RepeatedCompositeFieldContainer[TokenList]
    presence_penalty: _containers.RepeatedScalarFieldContainer[float]
    probs: Tensor
    prompt_tokens: _containers.RepeatedCompositeFieldContainer[TokenList]
    repetition_penalty: _containers.RepeatedScalarFieldContainer[float]
    row_seeds: _containers.RepeatedScalarFieldContainer[int]
    seed: int
    skip_bad_rows: bool
    step: _containers.RepeatedScalarFieldContainer[int]
    temperature: _containers.RepeatedScalarFieldContainer[float]
    top_k: _containers.RepeatedScalarFieldContainer[int]
    top_p: _containers.RepeatedScalarFieldContainer[float]
    weights: str
    def __init__(self, probs: _Optional[_Union[Tensor, _Mapping]] = ..., logits: _Optional[_Union[Tensor, _Mapping]] = ..., hidden: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[str] = ..., top_k: _Optional[_Iterable[int]] = ..., top_p: _Optional[_Iterable[float]] = ..., min_p: _Optional[_Iterable[float]] = ..., temperature: _Optional[_Iterable[float]] = ..., seed: _Optional[int] = ..., row_seeds: _Optional[_Iterable[int]] = ..., step: _Optional[_Iterable[int]] = ..., first_row: _Optional[int] = ..., skip_bad_rows: bool = ..., allowed_tokens: _Optional[_Union[Tensor, _Mapping]] = ..., allowed_ids: _Optional[_Iterable[_Union[AllowedIds, _Mapping]]] = ..., logit_bias: _Optional[_Iterable[_Union[LogitBias, _Mapping]]] = ..., prompt_tokens: _Optional[_Iterable[_Union[TokenList, _Mapping]]] = ..., output_tokens: _Optional[_Iterable[_Union[TokenList, _Mapping]]] = ..., repetition_penalty: _Optional[_Iterable[float]] = ..., frequency_penalty: _Optional[_Iterable[float]] = ..., presence_penalty: _Optional[_Iterable[float]] = ..., logprobs: _Optional[int] = ..., logprobs_mode: _Optional[_Union[LogprobsMode, str]] = ..., kept: _Optional[int] = ...) -> None: ...

class SampleResponse(_message.Message):
    __slots__ = ["bad_rows", "entropy", "kept", "logprobs", "seed", "timing", "tokens", "top_logprobs", "weights"]
    BAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    bad_rows: _containers.RepeatedCompositeFieldContainer[BadRow]
    entropy: _containers.RepeatedScalarFieldContainer[float]
    kept: _containers.RepeatedCompositeFieldContainer[KeptSet]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    seed: int
    timing: Timing
    tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedCompositeFieldContainer[TopLogprobs]
    weights: str
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., seed: _Optional[int] = ..., bad_rows: _Optional[_Iterable[_Union[BadRow, _Mapping]]] = ..., logprobs: _Optional[_Iterable[float]] = ..., top_logprobs: _Optional[_Iterable[_Union[TopLogprobs, _Mapping]]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., weights: _Optional[str] = ..., entropy: _Optional[_Iterable[float]] = ..., kept: _Optional[_Iterable[_Union[KeptSet, _Mapping]]] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ["allowed_ids", "allowed_tokens", "first_row", "frequency_penalty", "hidden", "kept", "logit_bias", "logits", "logprobs", "logprobs_mode", "min_p", "output_tokens", "presence_penalty", "probs", "prompt_tokens", "repetition_penalty", "skip_bad_rows", "temperature", "tokens", "top_k", "top_p", "weights"]
    ALLOWED_IDS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_MODE_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    SKIP_BAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    allowed_ids: _containers.RepeatedCompositeFieldContainer[AllowedIds]
    allowed_tokens: Tensor
    first_row: int
    frequency_penalty: _containers.RepeatedScalarFieldContainer[float]
    hidden: Tensor
    kept: int
    logit_bias: _containers.RepeatedCompositeFieldContainer[LogitBias]
    logits: Tensor
    logprobs: int
    logprobs_mode: LogprobsMode
    min_p: _containers.RepeatedScalarFieldContainer[float]
    output_tokens: _containers.RepeatedCompositeFieldContainer[TokenList]
    presence_penalty: _containers.RepeatedScalarFieldContainer[float]
    probs: Tensor
    prompt_tokens: _containers.RepeatedCompositeFieldContainer[TokenList]
    repetition_penalty: _containers.RepeatedScalarFieldContainer[float]
    skip_bad_rows: bool
    temperature: _containers.RepeatedScalarFieldContainer[float]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    top_k: _containers.RepeatedScalarFieldContainer[int]
    top_p: _containers.RepeatedScalarFieldContainer[float]
    weights: str
    def __init__(self, probs: _Optional[_Union[Tensor, _Mapping]] = ..., logits: _Optional[_Union[Tensor, _Mapping]] = ..., hidden: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., top_k: _Optional[_Iterable[int]] = ..., top_p: _Optional[_Iterable[float]] = ..., min_p: _Optional[_Iterable[float]] = ..., temperature: _Optional[_Iterable[float]] = ..., first_row: _Optional[int] = ..., skip_bad_rows: bool = ..., allowed_tokens: _Optional[_Union[Tensor, _Mapping]] = ..., allowed_ids: _Optional[_Iterable[_Union[AllowedIds, _Mapping]]] = ..., logit_bias: _Optional[_Iterable[_Union[LogitBias, _Mapping]]] = ..., prompt_tokens: _Optional[_Iterable[_Union[TokenList, _Mapping]]] = ..., output_tokens: _Optional[_Iterable[_Union[TokenList, _Mapping]]] = ..., repetition_penalty: _Optional[_Iterable[float]] = ..., frequency_penalty: _Optional[_Iterable[float]] = ..., presence_penalty: _Optional[_Iterable[float]] = ..., logprobs: _Optional[int] = ..., logprobs_mode: _Optional[_Union[LogprobsMode, str]] = ..., kept: _Optional[int] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ["bad_rows", "entropy", "kept", "logprobs", "timing", "top_logprobs", "weights"]
    BAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    bad_rows: _containers.RepeatedCompositeFieldContainer[BadRow]
    entropy: _containers.RepeatedScalarFieldContainer[float]
    kept: _containers.RepeatedCompositeFieldContainer[KeptSet]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    timing: Timing
    top_logprobs: _containers.RepeatedCompositeFieldContainer[TopLogprobs]
    weights: str
    def __init__(self, logprobs: _Optional[_Iterable[float]] = ..., entropy: _Optional[_Iterable[float]] = ..., bad_rows: _Optional[_Iterable[_Union[BadRow, _Mapping]]] = ..., top_logprobs: _Optional[_Iterable[_Union[TopLogprobs, _Mapping]]] = ..., kept: _Optional[_Iterable[_Union[KeptSet, _Mapping]]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., weights: _Optional[str] = ...) -> None: ...

class ServerLimits(_message.Message):
    __slots__ = ["max_columns", "max_message_bytes", "max_request_bytes", "max_rows", "max_shared_bytes", "max_weights_bytes", "stream_window_bytes"]
    MAX_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_WEIGHTS_BYTES_FIELD_NUMBER: _ClassVar[int]
    STREAM_WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
    max_columns: int
    max_message_bytes: int
    max_request_bytes: int
    max_rows: int
    max_shared_bytes: int
    max_weights_bytes: int
    stream_window_bytes: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_rows: _Optional[int] = ..., max_columns: _Optional[int] = ..., max_request_bytes: _Optional[int] = ..., max_weights_bytes: _Optional[int] = ..., stream_window_bytes: _Optional[int] = ..., max_shared_bytes: _Optional[int] = ...) -> None: ...

class SharedBytes(_message.Message):
    __slots__ = ["length", "offset", "region"]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    length: int
    offset: int
    region: int
    def __init__(self, region: _Optional[int] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["data", "dtype", "shape", "shared"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    shared: SharedBytes
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., shared: _Optional[_Union[SharedBytes, _Mapping]] = ...) -> None: ...

class TensorHeader(_message.Message):
    __slots__ = ["bias", "dtype", "name", "scale", "shape", "soft_cap", "store_as"]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SOFT_CAP_FIELD_NUMBER: _ClassVar[int]
    STORE_AS_FIELD_NUMBER: _ClassVar[int]
    bias: Tensor
    dtype: DType
    name: str
    scale: float
    shape: _containers.RepeatedScalarFieldContainer[int]
    soft_cap: float
    store_as: DType
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., store_as: _Optional[_Union[DType, str]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., scale: _Optional[float] = ..., soft_cap: _Optional[float] = ..., name: _Optional[str] = ...) -> None: ...

class TensorInfo(_message.Message):
    __slots__ = ["age_seconds", "dtype", "has_bias", "id", "idle_seconds", "names", "preloaded", "scale", "shape", "soft_cap"]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    HAS_BIAS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    PRELOADED_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SOFT_CAP_FIELD_NUMBER: _ClassVar[int]
    age_seconds: float
    dtype: DType
    has_bias: bool
    id: str
    idle_seconds: float
    names: _containers.RepeatedScalarFieldContainer[str]
    preloaded: bool
    scale: float
    shape: _containers.RepeatedScalarFieldContainer[int]
    soft_cap: float
    def __init__(self, id: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., has_bias: bool = ..., scale: _Optional[float] = ..., soft_cap: _Optional[float] = ..., preloaded: bool = ..., age_seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ["copy_us", "kernel_us", "launch_rows", "queue_us", "total_us"]
    COPY_US_FIELD_NUMBER: _ClassVar[int]
    KERNEL_US_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_US_FIELD_NUMBER: _ClassVar[int]
    TOTAL_US_FIELD_NUMBER: _ClassVar[int]
    copy_us: float
    kernel_us: float
    launch_rows: int
    queue_us: float
    total_us: float
    def __init__(self, queue_us: _Optional[float] = ..., copy_us: _Optional[float] = ..., kernel_us: _Optional[float] = ..., total_us: _Optional[float] = ..., launch_rows: _Optional[int] = ...) -> None: ...

class TokenList(_message.Message):
    __slots__ = ["tokens"]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class TopList(_message.Message):
    __slots__ = ["ids", "scores"]
    IDS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[float]] = ...) -> None: ...

class TopLogprobs(_message.Message):
    __slots__ = ["logprobs", "tokens"]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class TopRequest(_message.Message):
    __slots__ = ["allowed_ids", "allowed_tokens", "first_row", "hidden", "n", "skip_bad_rows", "weights"]
    ALLOWED_IDS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SKIP_BAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    allowed_ids: _containers.RepeatedCompositeFieldContainer[AllowedIds]
    allowed_tokens: Tensor
    first_row: int
    hidden: Tensor
    n: int
    skip_bad_rows: bool
    weights: str
    def __init__(self, hidden: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[str] = ..., n: _Optional[int] = ..., allowed_tokens: _Optional[_Union[Tensor, _Mapping]] = ..., allowed_ids: _Optional[_Iterable[_Union[AllowedIds, _Mapping]]] = ..., first_row: _Optional[int] = ..., skip_bad_rows: bool = ...) -> None: ...

class TopResponse(_message.Message):
    __slots__ = ["bad_rows", "rows", "timing", "weights"]
    BAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    bad_rows: _containers.RepeatedCompositeFieldContainer[BadRow]
    rows: _containers.RepeatedCompositeFieldContainer[TopList]
    timing: Timing
    weights: str
    def __init__(self, rows: _Optional[_Iterable[_Union[TopList, _Mapping]]] = ..., bad_rows: _Optional[_Iterable[_Union[BadRow, _Mapping]]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., weights: _Optional[str] = ...) -> None: ...

class WriteTemporary(_message.Message):
    __slots__ = ["data", "id", "offset", "shared"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    id: str
    offset: int
    shared: SharedBytes
    def __init__(self, id: _Optional[str] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ..., shared: _Optional[_Union[SharedBytes, _Mapping]] = ...) -> None: ...

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class LogprobsMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Priority(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
