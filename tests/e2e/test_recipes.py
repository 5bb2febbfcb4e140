"""The recipes that need no torch do what their page says. test_recipes_models.py has the rest."""

import numpy as np
from harness import wait_until
from recipes import recipe

FIRST = slice(1)


def test_reinforcement_learning_learns_and_keeps_one_version(start_server):
    server = start_server()
    with recipe(server, "Reinforcement learning") as ran:
        assert ran["scored"].logprobs.tobytes() == ran["sampled"].tobytes()
        assert len(np.unique(ran["sampled"])) > 20
        assert ran["mean_rewards"][0] < 2.3 and ran["mean_rewards"][-1] > 3
        np.testing.assert_allclose(ran["probs"].sum(axis=-1), 1, atol=1e-5)
        assert ran["client"].list() == [ran["head"]]
    wait_until(lambda: server.metric("warpline_weights_bytes") == 64 << 10)


def test_speculative_decoding_gives_the_plain_output_with_any_draft(start_server):
    with recipe(start_server(), "Speculative decoding", blocks=FIRST) as ran:
        client, head, states = ran["client"], ran["head"], ran["states"]
        outputs = set()
        for seed in range(3):
            tokens, options = [0], {"temperature": 0.7, "top_k": 20, "seed": seed}
            for step in range(30):
                drawn = client.sample(hidden=states[tokens[-1]], weights=head, step=step, **options)
                tokens.append(int(drawn.tokens[0]))
            outputs.add(tuple(tokens))
            for guess, most_passes in [
                (ran["guess"], 25),
                (lambda _: [7, 7], 30),
                (lambda known, right=tokens: right[len(known) :], 1),
            ]:
                fast, passes = ran["decode"](states.__getitem__, head, [0], 30, guess, seed)
                assert fast == tokens[1:] and passes <= most_passes
        assert len(outputs) == 3


def test_search_is_exact(start_server):
    with recipe(start_server(), "Search", blocks=FIRST) as ran:
        queries, vectors = (np.float16(ran[name]).astype(float) for name in ("queries", "vectors"))
        exact = queries @ vectors.T
        for name, scores in [("found", exact), ("filtered", np.where(ran["recent"], exact, -9))]:
            assert np.array_equal(ran[name].ids, np.argsort(-scores)[:, :5])
            np.testing.assert_allclose(ran[name].scores, -np.sort(-scores)[:, :5], atol=1e-6)
