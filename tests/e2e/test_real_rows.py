"""A language model's own rows, through the CLI.

WARPLINE_REAL_PROBS names a file from `tests/bench/sampling/real_rows.py --probs`.
"""

import os

import numpy as np
import pytest

PROBS = os.environ.get("WARPLINE_REAL_PROBS")


@pytest.mark.skipif(PROBS is None, reason="needs WARPLINE_REAL_PROBS")
@pytest.mark.parametrize("k", [1, 50, 1000])
def test_gpt2_rows_give_the_cpus_tokens_inside_the_top_k(cli, start_server, k):
    probs = np.load(PROBS)
    top = np.argsort(-probs, axis=1, kind="stable")[:, :k]
    cpu = start_server("--backend", "cpu").target
    for seed in range(5):
        command = ["sample", "--probs", PROBS, "--top-k", k, "--seed", seed]
        tokens = cli(*command, check=True).stdout
        assert tokens == cli(*command, "--target", cpu, check=True).stdout
        assert (top == np.array(tokens.split(), int)[:, None]).any(axis=1).all()
