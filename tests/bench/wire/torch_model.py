"""The jobs in PyTorch, for both baselines that compute."""

import warnings

import numpy as np
import torch
from jobs import TOP_K, Array

# Inputs are read-only views of the request, which saves the baselines a copy.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class Model:
    def __init__(self, weights_file: str) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._weights = self._upload(np.load(weights_file))

    def _upload(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def sample(self, probs: Array) -> Array:
        values, ids = self._upload(probs).topk(TOP_K, sorted=False)
        # The draw that torch.multinomial makes, without the checks for which it waits on the GPU.
        chosen = (values / torch.empty_like(values).exponential_()).argmax(1, keepdim=True)
        tokens: Array = ids.gather(1, chosen).squeeze(1).cpu().numpy()
        return tokens

    def gemm(self, a: Array, b: Array | None = None) -> Array:
        right = self._weights if b is None else self._upload(b)
        c: Array = (self._upload(a) @ right.T).cpu().numpy()
        return c
