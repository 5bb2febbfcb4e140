"""A model's head, and the screen that lets most calls read half of it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from warpline_kernels import _native

MAX_DIMENSION = 1 << 20
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)

# By the address of their screens, since compiled code passes on only a head's tensors.
_screened: "weakref.WeakValueDictionary[int, Head]" = weakref.WeakValueDictionary()


class Head:
    """[V, K] weights that make the logit `soft_cap * tanh(scale * (sum + bias) / soft_cap)`.

    Each step is left out when it is None. Like resident weights on a server, a head is one version
    of the weights: it has its own copy of them, which only `update` changes.

    Args:
        screen: Whether to keep an 8-bit copy of the weights, which changes speed and never a
            result. None keeps and uses one where it should be quicker. True does wherever it can.
        copy: False uses `weight` and `bias` themselves. You must then call `refresh` after any
            change to them that PyTorch may not count, or the screen gives wrong tokens.
    """

    def __init__(
        self,
        weight: Tensor,
        *,
        bias: Tensor | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        screen: bool | None = None,
        copy: bool = True,
    ) -> None:
        check_weights("weight", weight)
        if bias is not None:
            _check_bias(bias, weight)
        if copy and not torch.compiler.is_compiling():
            weight, bias = _own_copy(weight), None if bias is None else _own_copy(bias)
        self.weight = weight
        self.bias = bias
        self._layout = self._current_layout()
        self._scale = 1.0 if scale is None else _positive("scale", scale)
        self._cap = 0.0 if soft_cap is None else _positive("soft_cap", soft_cap)
        self._always_screen = bool(screen)
        self._screen: Tensor | None = None
        self._built_from = (0, 0)
        # Weights that each call must first copy would gain nothing.
        if screen is False or torch.compiler.is_compiling() or not is_dense(weight):
            return
        if size := _native.call("screen_size", weight, None, self._always_screen):
            self._screen = torch.empty(size, dtype=torch.uint8, device=weight.device)
            _screened[self._screen.data_ptr()] = self
            self.refresh()

    @property
    def screened(self) -> bool:
        """Whether the head has a screen."""
        return self._screen is not None

    def update(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Copies in new values, in place and on the current stream, so captured graphs see them."""
        if weight.shape != self.weight.shape:
            raise ValueError(
                f"weight: shape is {list(weight.shape)}; this head's is {list(self.weight.shape)}"
            )
        if (bias is None) != (self.bias is None):
            raise ValueError("bias: give it if the head has one, and only then")
        if bias is not None:
            _check_bias(bias, self.weight)
        with torch.no_grad():
            self.weight.copy_(weight)
            if self.bias is not None and bias is not None:
                self.bias.copy_(bias)
        self.refresh()

    def refresh(self) -> None:
        """For a head with `copy=False`: makes the screen again, in place, on the current stream."""
        if self._screen is None:
            return
        self._check_unmoved()
        _native.call("build_screen", dense(self.weight), self._screen)
        self._built_from = self._state()

    def _current_layout(self) -> tuple[Any, ...]:
        bias = None if self.bias is None else (self.bias.shape, self.bias.device)
        return self.weight.shape, self.weight.dtype, self.weight.device, bias

    def _check_unmoved(self) -> None:
        """`model.to` changes its parameters in place."""
        if self._current_layout() != self._layout:
            raise ValueError("head: its tensors have changed shape, type or device; make a new one")

    def _state(self) -> tuple[int, int]:
        weight = self.weight
        return weight.data_ptr(), 0 if weight.is_inference() else weight._version

    def parts(self) -> tuple[Any, ...]:
        """The head as tensors and numbers, for `native_head`."""
        self._check_unmoved()
        return self.weight, self._screen, self.bias, self._scale, self._cap, self._always_screen


def _own_copy(tensor: Tensor) -> Tensor:
    """It keeps `requires_grad`, so that a call whose gradient would vanish is still refused."""
    with torch.inference_mode(False):
        copied = tensor.detach().clone(memory_format=torch.contiguous_format)
        return copied.requires_grad_(tensor.requires_grad)


def parts_of(name: str, head: Head | Tensor) -> tuple[Any, ...]:
    """A bare matrix is a head with no screen."""
    if isinstance(head, Head):
        return head.parts()
    check_weights(name, head)
    return head, None, None, 1.0, 0.0, False


def native_head(
    weight: Tensor, screen: Tensor | None, bias: Tensor | None, *numbers: Any
) -> tuple[Any, ...]:
    """A head's parts as the native module takes them."""
    if screen is not None:
        head = _screened.get(screen.data_ptr())
        if head is None:  # A copy of a head, whose screen nothing keeps up to date.
            screen = None
        elif head._built_from != head._state():
            head.refresh()
    if bias is not None and (bias.dtype != torch.float32 or len(bias) % 4 or not is_dense(bias)):
        # The kernels read it four floats at a time.
        padded = bias.new_empty(len(bias) + 3, dtype=torch.float32)
        padded[: len(bias)] = bias.detach()
        bias = padded
    return dense(weight), screen, bias, *numbers


def is_dense(tensor: Tensor) -> bool:
    """Only a GPU needs alignment. Weights mapped from a .safetensors file often have none."""
    return bool(tensor.is_contiguous() and (tensor.data_ptr() % 16 == 0 or tensor.is_cpu))


def dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def check_weights(name: str, weight: Any) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"{name}: got {type(weight).__name__}; expected a tensor or a Head")
    if weight.dtype not in HALVES:
        raise TypeError(
            f"{name}: dtype is {weight.dtype}; expected float16 or bfloat16, so convert it once "
            "with .half() or .bfloat16()"
        )
    shape = weight.shape
    if len(shape) != 2 or shape[0] > MAX_DIMENSION or shape[1] > MAX_DIMENSION:
        raise ValueError(
            f"{name}: shape is {list(shape)}; expected [N, K], each at most {MAX_DIMENSION}"
        )


def _check_bias(bias: Any, weight: Tensor) -> None:
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise TypeError("bias: expected a tensor of floats")
    if bias.shape != weight.shape[:1] or bias.device != weight.device:
        raise ValueError(
            f"bias: got {list(bias.shape)} on {bias.device}; expected [{weight.shape[0]}] on "
            f"{weight.device}, one value for each row of the weights"
        )


def _positive(name: str, value: float) -> float:
    if not 2.0**-149 <= (number := float(value)) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name}: {value} is out of range; expected a finite value above 0")
    return number
