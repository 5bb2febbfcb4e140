"""FlashSampling's Triton kernels, which fuse the head with the sampler.

They are in src/ of github.com/FlashSampling/FlashSampling, which must be on PYTHONPATH.
"""

from collections.abc import Callable

import torch


def fused_sampler(k: int, top_p: float) -> Callable[[torch.Tensor, torch.Tensor], object]:
    """Takes the weights and the hidden rows. Its first call tunes it for their shapes."""
    from fused_mm_sampling import core, tl_fused_mm_topk

    # Triton leaves the number of rows out of what it remembers a tuning by.
    for kernel in (core.fused_mm_sample_triton_kernel, tl_fused_mm_topk.fused_mm_topk_kernel):
        kernel.cache_results = False
        kernel.cache.clear()
    torch.compiler.reset()  # So that its second stage is compiled for these very shapes.
    shared = {"num_samples": 1, "temperature": torch.ones((), device="cuda")}
    if k == 1:
        return lambda *both: core.fused_mm_sample_triton(
            *both, seed=1, greedy_sampling=True, **shared
        )
    sample = tl_fused_mm_topk.fused_mm_topk_and_sample
    return lambda *both: sample(*both, top_k=k, top_p=top_p, **shared)
