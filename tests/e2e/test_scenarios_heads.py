"""Scenarios for heads, scoring, top-n and names that move."""

import threading

import numpy as np
import pytest
import warpline
from harness import wait_until
from head_reference import (
    assert_close,
    best,
    entropy_of,
    log_softmax,
    logits_of,
    normal,
    pick,
    write_model,
)
from libraries import Named
from scenarios import ids_on, in_background, integers, paused, product, served, target_of
from warpline.v1 import warpline_pb2 as pb

ROWS, VOCABULARY = 50, 300
HIDDEN, MATRIX = normal(ROWS, 32), normal(VOCABULARY, 32) / 4
BIAS = normal(VOCABULARY, dtype=np.float32)
STEPS = {"bias": BIAS, "scale": 0.75, "soft_cap": 3.0}
LOGITS = normal(ROWS, VOCABULARY, dtype=np.float32)
TOKENS = np.arange(ROWS) * 5
CUT = {"piece_bytes": 1024, "connections": 4}
# Each kind of option, with a value for each row.
BY_ROW = {
    "temperature": np.linspace(0.5, 1.5, ROWS),
    "top_k": np.arange(ROWS) + 20,
    "top_p": np.linspace(0.8, 1, ROWS),
    "min_p": np.linspace(0, 0.01, ROWS),
    "allowed_tokens": normal(ROWS, VOCABULARY, seed=1) > -1,
    "logit_bias": [{row: 2.0} for row in range(ROWS)],
    "prompt_tokens": [[row, row + 1] for row in range(ROWS)],
    "output_tokens": [[row] * (row % 3) for row in range(ROWS)],
    "repetition_penalty": np.linspace(1, 1.5, ROWS),
    "frequency_penalty": np.linspace(0, 0.5, ROWS),
    "presence_penalty": np.linspace(0.5, 0, ROWS),
}


@pytest.fixture
def client(connect, server):
    with connect(server.target, **CUT) as client:
        yield client


def bits(result):
    """Everything that a result says about the distributions."""
    kept = result.kept
    arrays = result.logprobs, result.entropy, kept.counts, kept.tokens, kept.logprobs
    return [array.tobytes() for array in arrays], [list(top.items()) for top in result.top_logprobs]


def names_on(server):
    with warpline.Client(server.target) as client:
        return {name: weights.id for weights in client.list() for name in weights.names}


def stored_bytes(server):
    with warpline.Client(server.target) as client:
        return client.info().weights_bytes


@pytest.mark.parametrize("source", ["probs", "logits", "hidden"])
@pytest.mark.filterwarnings("ignore:score gave raw")
def test_scores_match_float64(client, source):
    given, logits = {
        "probs": ({"probs": np.exp(LOGITS)}, LOGITS),
        "logits": ({"logits": LOGITS}, LOGITS),
        "hidden": (
            {"hidden": HIDDEN, "weights": client.put(MATRIX, **STEPS)},
            logits_of(HIDDEN, MATRIX, **STEPS),
        ),
    }[source]
    for options, expected in [
        ({"top_k": 100}, log_softmax(logits)),
        ({"top_k": 100, "logprobs_mode": "processed"}, log_softmax(logits, top_k=100)),
    ]:
        result = client.score(TOKENS, **given, **options)
        assert_close(result.logprobs, pick(expected, TOKENS))
        assert_close(result.entropy, entropy_of(expected))


def test_the_kept_set_matches_float64(client):
    result = client.sample(logits=LOGITS, temperature=0.5, top_k=5, kept=8)
    assert result.kept.counts.tolist() == [5] * ROWS
    assert np.array_equal(result.kept.tokens[:, :5], best(LOGITS, 5))
    assert_close(result.kept.logprobs[:, :5], pick(log_softmax(LOGITS, 0.5, 5), best(LOGITS, 5)))


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_scoring_gives_the_bits_of_sampling_however_either_is_cut(connect, server, client, mode):
    head = client.put(MATRIX, **STEPS).id
    options = {"logprobs_mode": mode, "logprobs": 3, "kept": 30, **BY_ROW}
    with connect(server.target) as whole:
        for given in ({"logits": LOGITS}, {"hidden": HIDDEN, "weights": head}):
            drawn = whole.sample(**given, **options, seed=1, step=0)
            assert bits(client.sample(**given, **options, seed=1, step=0)) == bits(drawn)
            before = served(server, "score")
            assert bits(client.score(drawn.tokens, **given, **options)) == bits(drawn)
            assert bits(whole.score(drawn.tokens, **given, **options)) == bits(drawn)
            wait_until(lambda before=before: served(server, "score") > before + 10)


def test_a_mode_alone_asks_for_log_probabilities(client):
    result = client.sample(logits=LOGITS, logprobs_mode="raw")
    assert_close(result.logprobs, pick(log_softmax(LOGITS), result.tokens))
    assert_close(result.entropy, entropy_of(log_softmax(LOGITS)))


def test_top_matches_float64_however_it_is_cut(connect, server, client):
    head = client.put(MATRIX, **STEPS).id
    allowed = BY_ROW["allowed_tokens"]
    logits = np.where(allowed, logits_of(HIDDEN, MATRIX, **STEPS), -np.inf)
    result = client.top(HIDDEN, head, n=7, allowed_tokens=allowed)
    assert np.array_equal(result.ids, best(logits, 7))
    assert_close(result.scores, pick(logits, result.ids))
    assert result.weights == head
    with connect(server.target) as whole:
        uncut = whole.top(HIDDEN, head, n=7, allowed_tokens=allowed)
    assert uncut.scores.tobytes() == result.scores.tobytes()


def test_short_lists_are_padded(client):
    result = client.top(HIDDEN[:2], MATRIX, n=3, allowed_ids=[[7], []])
    assert result.ids.tolist() == [[7, -1, -1], [-1, -1, -1]]
    assert np.isneginf(result.scores).tolist() == (result.ids < 0).tolist()


def test_long_lists_are_cut_by_their_size(connect, server):
    hidden, matrix = integers(1100, 4), integers(1024, 4)
    with connect(server.target, piece_bytes=1 << 30, connections=1) as client:
        before = served(server, "top")
        result = client.top(hidden, matrix, n=1024)
    assert np.array_equal(result.ids, best(product(hidden, matrix), 1024))
    wait_until(lambda: served(server, "top") >= before + 3)


def test_padding_bad_rows_and_no_rows(client):
    hidden, tokens = HIDDEN.copy(), TOKENS.copy()
    hidden[[3, 41]], tokens[[0, 30]] = np.nan, (-1, -100)
    options = {"skip_bad_rows": True, "first_row": 1000}
    scored = client.score(tokens, hidden=hidden, weights=MATRIX, **options)
    assert scored.logprobs[[0, 30]].tolist() == [0, 0]
    assert np.flatnonzero(np.isnan(scored.logprobs)).tolist() == [3, 41]
    top = client.top(hidden, MATRIX, n=2, **options)
    assert np.flatnonzero(top.ids[:, 0] < 0).tolist() == [3, 41]
    assert list(scored.bad_rows) == list(top.bad_rows) == [1003, 1041]
    assert client.score(TOKENS[:0], logits=LOGITS[:0]).logprobs.shape == (0,)
    assert client.top(HIDDEN[:0], MATRIX, n=2).ids.shape == (0, 2)


BAD_INPUT = {
    "too few tokens": (lambda c: c.score(TOKENS[:-1], logits=LOGITS), "tokens.*49.*50"),
    "one token for all": (lambda c: c.score([1], logits=LOGITS), "tokens.*1.*50"),
    "a token past V": (lambda c: c.score([0] * 49 + [300], logits=LOGITS), "tokens.*300"),
    "no input": (lambda c: c.score(TOKENS), "probs, logits (and|or) hidden"),
    "a short option": (lambda c: c.score(TOKENS, logits=LOGITS, top_k=[1, 2]), "top_k"),
    "kept": (lambda c: c.sample(logits=LOGITS, kept=1025), "kept.*1025"),
    "n of 0": (lambda c: c.top(HIDDEN, MATRIX, n=0), "n: .*0"),
    "a huge n": (lambda c: c.top(HIDDEN, MATRIX, n=2**31 - 1), "n: .*2147483647"),
    "a short bias": (lambda c: c.put(MATRIX, bias=BIAS[1:]), "bias.*299.*300"),
    "a bias of NaN": (lambda c: c.put(MATRIX, bias=BIAS * np.nan), "bias.*not finite"),
    "a scale of 0": (lambda c: c.put(MATRIX, scale=0), "scale"),
    "a negative cap": (lambda c: c.put(MATRIX, soft_cap=-1, name="capped"), "soft_cap"),
    "a name": (lambda c: c.put(MATRIX, name="a/b"), "not a name"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_is_named_and_changes_nothing(client, server, case):
    call, cause = BAD_INPUT[case]
    before = ids_on(server)
    with pytest.raises(warpline.InvalidArgumentError, match=cause):
        call(client)
    assert ids_on(server) == before


@pytest.mark.parametrize(
    ("family", "settings", "steps"),
    [
        ("llama", {}, {}),
        ("phi", {"bias": BIAS}, {"bias": BIAS}),
        ("cohere", {"logit_scale": 0.5}, {"scale": 0.5}),
        ("gemma2", {"final_logit_softcapping": 2}, {"soft_cap": 2}),
    ],
)
def test_a_folder_gives_its_head(client, tmp_path, family, settings, steps):
    folder = write_model(tmp_path / "model", family, MATRIX.astype(np.float32), **settings)
    head = client.put(folder)
    logits = client.gemm(HIDDEN, head, result_dtype="float32")
    assert_close(logits, logits_of(HIDDEN, MATRIX, **steps))
    assert head.id == client.put(MATRIX, **steps).id
    assert client.put(f"{folder}:lm_head.weight").id == client.put(MATRIX).id
    others = {name: value for name, value in STEPS.items() if name not in steps}
    assert client.put(folder, **others).id == client.put(MATRIX, **others, **steps).id
    for name in steps:
        with pytest.raises(warpline.InvalidArgumentError, match="has its own"):
            client.put(folder, **{name: STEPS[name]})


def test_list_and_delete_by_name(connect, start_server):
    with connect(start_server().target) as client:
        head = client.put(MATRIX, name="b", **STEPS)
        client.put(MATRIX, name="a", **STEPS)
        (listed,) = client.list()
        assert (listed.id, list(listed.names), listed.idle_seconds) == (head.id, ["a", "b"], None)
        assert (listed.has_bias, listed.scale, listed.soft_cap) == (True, 0.75, 3)
        client.top(HIDDEN, "a")
        client.delete("a")
        (listed,) = client.list()
        assert list(listed.names) == ["b"]
        assert 0 <= listed.idle_seconds < listed.age_seconds
        client.delete("b")
        assert client.list() == []
        with pytest.raises(warpline.NotFoundError):
            client.delete("b")


def test_a_preloaded_name_cannot_move(connect, start_server, tmp_path):
    np.save(tmp_path / "head.npy", MATRIX)
    server = start_server("--preload", f"head={tmp_path}/head.npy")
    before = names_on(server)
    with connect(server.target, **CUT) as client:
        with pytest.raises(warpline.FailedPreconditionError, match="--preload"):
            client.put(-MATRIX, name="head")
        assert [weights.preloaded for weights in client.list()] == [True]
    assert names_on(server) == before


def test_a_handle_does_not_bring_back_a_version_that_was_freed(connect, start_server):
    server = start_server()
    with connect(server.target, **CUT) as client:
        old = client.put(MATRIX, name="head")
        assert client.top(HIDDEN, old).weights == old.id
        new = client.put(-MATRIX, name="head")
        for hidden in (HIDDEN[:1], HIDDEN):
            with pytest.raises(warpline.NotFoundError, match=old.id):
                client.top(hidden, old)
        assert ids_on(server) == [new.id]


def test_a_name_moves_under_load_without_a_failure_or_a_leak(connect, start_server):
    servers = [start_server(), start_server()]
    hidden, versions = integers(48, 64), [integers(80, 64, seed=step) for step in range(12)]
    stop = threading.Event()

    def keep_calling(client, rows):
        results = []
        while not stop.is_set() and len(results) < 2000:
            results.append(client.top(hidden[:rows], Named("policy", 80), n=4))
        return results

    target = target_of(servers)
    with connect(target, **CUT) as trainer, connect(target, **CUT) as client:
        matrices = {trainer.put(versions[0], name="policy").id: versions[0]}
        one_version = stored_bytes(servers[0])
        callers = [in_background(keep_calling, client, rows) for rows in (1, 48, 48)]
        try:
            for matrix in versions[1:]:
                latest = trainer.put(matrix, name="policy").id
                matrices[latest] = matrix
                assert [names_on(server) for server in servers] == [{"policy": latest}] * 2
                assert client.top(hidden, "policy").weights == latest
        finally:
            stop.set()
        results = [result for caller in callers for result in caller.result()]
        for server in servers:
            wait_until(lambda server=server: stored_bytes(server) == one_version)
    assert len({result.weights for result in results}) > 2
    for result in results:
        logits = product(hidden[: len(result.ids)], matrices[result.weights])
        assert np.array_equal(result.ids, best(logits, 4))
        assert np.array_equal(result.scores, pick(logits, result.ids))


@pytest.mark.filterwarnings("ignore:1 of the replicas")
def test_a_restarted_replica_gets_the_next_version(connect, start_server):
    servers = [start_server(), start_server()]
    with connect(target_of(servers), **CUT) as client:
        first = client.put(MATRIX, name="head")
        servers[1].kill()
        assert client.top(HIDDEN, first).weights == first.id
        second = client.put(-MATRIX, name="head")
        servers[1] = start_server("--listen", servers[1].target)
        for _ in range(4):
            assert client.score(TOKENS, hidden=HIDDEN, weights="head").weights == second.id
        third = client.put(MATRIX, name="head", **STEPS)
        assert [names_on(server) for server in servers] == [{"head": third.id}] * 2
        client.delete("head")
        assert [ids_on(server) for server in servers] == [[], []]


def test_a_name_is_put_again_on_a_lone_server_that_restarted(connect, start_server):
    server = start_server()
    with connect(server.target, **CUT) as client:
        head = client.put(MATRIX, name="head")
        client.top(HIDDEN, head)
        server.kill()
        server = start_server("--listen", server.target)
        with pytest.raises(warpline.NotFoundError):
            client.top(HIDDEN[:1], head)
        client.put(MATRIX, name="head")
    assert names_on(server) == {"head": head.id}


@pytest.mark.filterwarnings("ignore:1 of the replicas")
def test_a_paused_replica_misses_a_name_and_gets_the_next(connect, start_server):
    servers = [start_server(), start_server()]
    with connect(target_of(servers)) as client:
        client.put(MATRIX, name="head")
        with paused(servers[1]):
            second = client.put(-MATRIX, name="head", timeout=8)
        assert names_on(servers[0]) == {"head": second.id}
        assert second.missed_replicas == 1
        # The handle never reaches the old version, which the other replica is serving again.
        assert {client.top(HIDDEN, second).weights for _ in range(8)} == {second.id}
        third = client.put(MATRIX, name="head", **STEPS)
        assert third.missed_replicas == 0
    assert [names_on(server) for server in servers] == [{"head": third.id}] * 2


@pytest.mark.filterwarnings("ignore:1 of the replicas")
def test_a_replica_that_is_down_is_counted_and_fails_no_put(connect, start_server):
    live, down = start_server(), start_server()
    down.kill()
    with connect(target_of([live, down])) as client:
        assert client.put(MATRIX, name="head").missed_replicas == 1
    for target in (live.target, "dns:///" + live.target.replace("127.0.0.1", "localhost")):
        with connect(target) as client:
            assert client.put(MATRIX, name="head").missed_replicas == 0


@pytest.mark.parametrize("bools", [VOCABULARY - 1, VOCABULARY + 1])
def test_a_mask_must_fit_a_named_head_to_the_token(connect, server, bools):
    with connect(server.target) as client:
        client.put(MATRIX, name="masked")
    with (
        connect(server.target) as client,
        pytest.raises(warpline.InvalidArgumentError, match=f"allowed_tokens: .*{bools}.*300"),
    ):
        client.top(HIDDEN[:1], "masked", allowed_tokens=np.ones((1, bools), bool))


def test_a_call_with_no_time_left_changes_nothing(connect, start_server):
    server = start_server()
    with connect(server.target) as client:
        client.info()
        for timeout in (0, -1):
            with pytest.raises(warpline.DeadlineExceededError):
                client.put(MATRIX, name="head", timeout=timeout)
            with pytest.raises(warpline.DeadlineExceededError):
                client.score(TOKENS, logits=LOGITS, timeout=timeout)
    assert ids_on(server) == []


def test_a_replica_that_refuses_a_name_is_reported(connect, start_server, tmp_path):
    np.save(tmp_path / "head.npy", MATRIX)
    servers = [start_server(), start_server("--preload", f"head={tmp_path}/head.npy")]
    with (
        connect(target_of(servers)) as client,
        pytest.raises(warpline.FailedPreconditionError, match="--preload.* on 1 of the replicas"),
    ):
        client.put(-MATRIX, name="head")


def test_a_head_without_a_name_is_uploaded_again_whole(connect, start_server):
    server = start_server()
    with connect(server.target, **CUT) as client:
        head = client.put(MATRIX, **STEPS)
        before = client.top(HIDDEN, head)
        server.kill()
        start_server("--listen", server.target)
        after = client.top(HIDDEN, head)
    assert (after.weights, after.scores.tobytes()) == (head.id, before.scores.tobytes())


def test_only_the_pieces_of_a_cut_call_are_background(connect, scripted):
    with connect(scripted.target, **CUT) as client:
        client.sample(np.ones((1, 256), np.float32), first_row=7)
        client.sample(np.ones((6, 256), np.float32))
    assert scripted.priorities == [pb.PRIORITY_INTERACTIVE] + [pb.PRIORITY_BACKGROUND] * 6


def test_an_older_server_cannot_drop_an_option_in_silence(connect, scripted):
    with connect(scripted.target) as client:
        for options in ({"logprobs_mode": "processed"}, {"kept": 1}):
            with pytest.raises(warpline.FailedPreconditionError, match="older"):
                client.sample(np.ones((1, 4), np.float32), **options)
        with pytest.raises(warpline.FailedPreconditionError, match="older"):
            client.put(integers(12, 4), scale=2)
