"""Loads the native modules, each when a tensor of its kind of device first needs it."""

import atexit
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

_FUNCTIONS = ("rows", "draw", "gemm", "screen_size", "build_screen")
_lock = threading.Lock()
_modules: dict[str, Any] = {}
_on_cpu: dict[str, Callable[..., Any]] = {}
_on_cuda: dict[str, Callable[..., Any]] = {}


def _load(kind: str, functions: dict[str, Callable[..., Any]]) -> None:
    with _lock:
        if kind in _modules:
            return
        path = Path(__file__).with_name(f"native-{kind}.so")
        if not path.exists():
            raise RuntimeError(
                f"warpline_kernels was built without its module for {kind} tensors; install it "
                "again, on a machine with the CUDA 13 toolkit if they are CUDA tensors"
            )
        try:
            module = tvm_ffi.load_module(str(path))
        except RuntimeError as error:
            if kind != "cuda" or "libcu" not in str(error):
                raise
            raise RuntimeError(
                "warpline_kernels needs the libraries of CUDA 13; use a PyTorch that is built for "
                f"CUDA 13, or install its toolkit ({error})"
            ) from None
        module.start(torch.get_num_threads(), os.environ.get("WARPLINE_CUBLAS") != "0")
        # A forked child has no background thread to stop.
        loader = os.getpid()
        atexit.register(lambda: os.getpid() == loader and module.stop())
        functions.update({name: module[name] for name in _FUNCTIONS})
        _modules[kind] = module


@functools.cache
def _has_one_gpu() -> bool:
    """Then a call need not ask PyTorch for the current device, which takes half a microsecond."""
    return bool(torch.cuda.device_count() == 1)


def call(name: str, tensor: torch.Tensor, *args: Any) -> Any:
    """Calls a native function on the device of `tensor`, which is its first argument."""
    if tensor.is_cuda:
        if not _on_cuda:
            _load("cuda", _on_cuda)
        if _has_one_gpu() or tensor.get_device() == torch.cuda.current_device():
            return _on_cuda[name](tensor, *args)
        with torch.cuda.device(tensor.device):
            return _on_cuda[name](tensor, *args)
    if not tensor.is_cpu:
        raise ValueError(f"got a tensor on {tensor.device}; expected a CPU or CUDA tensor")
    if not _on_cpu:
        _load("cpu", _on_cpu)
    return _on_cpu[name](tensor, *args)


def wait_for_plans() -> None:
    """Waits until the fastest way to run each GEMM shape seen so far has been found.

    That search runs in the background, and changes no result. Call this after warming up and before
    capturing a CUDA graph, which keeps whatever ran during the capture.
    """
    for module in list(_modules.values()):
        module.await_background()
