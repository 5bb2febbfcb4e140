"""What the tests with NVIDIA's client share. Importing it skips them outside .venv-triton."""

import pytest

triton = pytest.importorskip("tritonclient.grpc", reason="runs in .venv-triton")


def inputs(**arrays):
    return [
        triton.InferInput(name, x.shape, triton.np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]
