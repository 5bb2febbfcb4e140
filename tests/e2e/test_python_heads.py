"""`put` with a bias, scale, soft cap, path or name, and what `list` and `delete` then do."""

import concurrent.futures
import gc
import json
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import pytest
import raw
import warpline
from harness import wait_until
from python_clients import FORMS, connect
from relay import Relay
from safetensors.numpy import save_file
from scenarios import ids_on, served, target_of
from scripted import STOPPING
from warpline import _stream
from warpline.v1 import warpline_pb2 as pb

VOCABULARY, WIDTH = 50, 16
HIDDEN, MATRIX = raw.normal(1, 9, WIDTH), raw.normal(2, VOCABULARY, WIDTH)
BIAS = raw.normal(3, 1, VOCABULARY)[0]
GRANULE = 64 << 10  # The store's unit of room.


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


@pytest.fixture
def client(form, server):
    with connect(form, server.target, piece_bytes=500, connections=3) as client:
        yield client


def assert_logits(client, weights, bias=0, scale=1, soft_cap=None):
    exact = scale * (HIDDEN.astype(float) @ MATRIX.astype(float).T + bias)
    exact = exact if soft_cap is None else soft_cap * np.tanh(exact / soft_cap)
    logits = client.gemm(HIDDEN, weights, result_dtype="float32")
    np.testing.assert_allclose(logits, exact, rtol=0, atol=1e-5)


def checkpoint(folder, family, architecture, tensors, **settings):
    folder.mkdir()
    config = {"model_type": family, "architectures": [architecture], **settings}
    config |= {"vocab_size": VOCABULARY, "hidden_size": WIDTH}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def version(number, rows=1):
    return np.full((rows, 1), number, np.float16)


@pytest.mark.parametrize(
    "steps",
    [
        {"bias": BIAS},
        {"scale": 0.3},
        {"scale": 1 + 1e-12},  # It is 1 as an f32.
        {"soft_cap": 2},
        {"bias": BIAS, "scale": np.float32(0.3), "soft_cap": np.array(2.5)},
    ],
    ids=lambda steps: "+".join(steps),
)
def test_a_head_gives_its_logits_and_is_uploaded_again_whole(client, steps):
    head = client.put(MATRIX, **steps)
    assert (head.has_bias, head.soft_cap) == ("bias" in steps, steps.get("soft_cap"))
    assert (head.scale or 1) == np.float32(steps.get("scale", 1))
    assert_logits(client, head.id, **steps)
    client.delete(head)
    assert_logits(client, head, **steps)
    client.delete(head)


def test_every_form_of_a_bias_gives_one_id(client, tmp_path):
    bias = np.rint(4 * BIAS)
    np.save(tmp_path / "bias.npy", bias)
    save_file({"b": bias, "w": MATRIX}, tmp_path / "both.safetensors")
    forms = [bias.tolist(), bias[None], bias[:, None], np.repeat(bias, 2)[::2]]
    forms += [bias.astype(dtype) for dtype in (">f4", float, ml_dtypes.bfloat16)]
    forms += [tmp_path / "bias.npy", f"{tmp_path}/both.safetensors:b"]
    [head] = {client.put(MATRIX, bias=one) for one in forms}
    assert client.put(f"{tmp_path}/both.safetensors:w", bias=bias) == head
    assert_logits(client, head, bias=bias)
    client.delete(head)


def test_a_folder_gives_its_head_and_takes_only_the_steps_that_it_lacks(client, tmp_path):
    tensors = {"lm_head.weight": MATRIX, "lm_head.bias": BIAS}
    phi = checkpoint(tmp_path / "phi", "phi", "PhiForCausalLM", tensors)
    tied = {"model.embed_tokens.weight": MATRIX}
    cohere = checkpoint(tmp_path / "cohere", "cohere", "CohereForCausalLM", tied, logit_scale=0.5)
    gemma = checkpoint(tmp_path / "gemma", "gemma2", "Gemma2ForCausalLM", tied)
    for path, given, expected in [
        (phi, {}, {"bias": BIAS}),
        (str(cohere), {}, {"scale": 0.5}),
        (gemma, {}, {"soft_cap": 30}),
        (phi, {"scale": 2, "soft_cap": 3}, {"bias": BIAS, "scale": 2, "soft_cap": 3}),
        (f"{phi}:lm_head.weight", {}, {}),
        (f"{cohere}:model.embed_tokens.weight", {"scale": 2}, {"scale": 2}),
    ]:
        head = client.put(path, **given)
        assert_logits(client, head, **expected)
        client.delete(head)
    for path, name, value in [(phi, "bias", BIAS), (cohere, "scale", 1), (gemma, "soft_cap", 9)]:
        with pytest.raises(warpline.InvalidArgumentError, match=f"{name}: .* has its own"):
            client.put(path, **{name: value})


def test_a_handle_reads_its_file_again(client, tmp_path, monkeypatch):
    np.save(path := tmp_path / "head.npy", MATRIX)
    monkeypatch.chdir(tmp_path)
    head = client.put("head.npy", scale=2)
    monkeypatch.chdir("/")
    client.delete(head)
    assert_logits(client, head, scale=2)
    client.delete(head)
    for change in (lambda: np.save(path, -MATRIX), lambda: path.write_bytes(b""), path.unlink):
        change()
        with pytest.raises(warpline.FailedPreconditionError, match="changed since put"):
            client.gemm(HIDDEN, head)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"name": name}, "^name: ") for name in ("", 5, b"a", "a b", "a\n", "\udc80", "0" * 32)),
        *(({"scale": x}, "^scale: ") for x in (0, -1, np.nan, 1e39, 1e-50, 10**400, "2", True)),
        ({"soft_cap": np.ones(2)}, "^soft_cap: "),
        ({"soft_cap": np.inf}, "^soft_cap: "),
        ({"bias": BIAS[1:]}, "bias: has 49 values"),
        ({"bias": BIAS.reshape(5, 10)}, "^bias: "),
        ({"bias": BIAS * np.inf}, "bias: .* not finite"),
        ({"bias": True}, "^bias: "),
        ({"bias": "no-such.npy"}, "no-such.npy: cannot open"),
        ({"weights": "no-such-folder"}, "no-such-folder: cannot open"),
        ({"weights": MATRIX * np.float32(1e6)}, "fit"),
        ({"weights": None}, "^weights: "),
    ],
)
def test_a_wrong_argument_is_named_and_changes_nothing(server, arguments, message):
    with warpline.Client(server.target) as client:
        old = client.put(version(1), name="guarded")
        before = [(weights.id, weights.names) for weights in client.list()]
        with pytest.raises(warpline.InvalidArgumentError, match=message):
            client.put(**{"weights": MATRIX, "name": "guarded", **arguments})
        assert [(weights.id, weights.names) for weights in client.list()] == before
        client.delete(old)


def test_a_name_moves_on_every_replica_and_its_handle_is_one_version(form, start_server):
    servers = [start_server() for _ in range(3)]
    with connect(form, target_of(servers), piece_bytes=2) as client:
        array = version(1)
        first = client.put(array, name="policy")
        array_is_alive = weakref.ref(array)
        del array
        gc.collect()
        assert array_is_alive() is None
        assert first.names == ("policy",)
        assert [ids_on(server) for server in servers] == [[first.id]] * 3

        with client.hold("policy") as held:
            second = client.put(version(2), name="policy")
            assert held == first != second
            assert client.gemm(version(1), first) == 1
        for rows in (1, 5):
            assert (client.gemm(version(1, rows), "policy") == 2).all()
            with pytest.raises(warpline.NotFoundError, match=f'{first.id}.*version of "policy"'):
                client.top(version(1, rows), first)
        assert [ids_on(server) for server in servers] == [[second.id]] * 3


def test_a_name_moves_behind_a_load_balancer(form, start_server):
    servers = [start_server(), start_server()]
    with Relay(*servers) as balancer, connect(form, balancer.target, connections=2) as client:
        for number in (1, 2, 3):
            client.put(version(number), name="policy")
            assert [client.gemm(version(1), "policy") for _ in range(2)] == [number] * 2
    assert all(served(server, "gemm") == 3 for server in servers)


@pytest.mark.filterwarnings("ignore:1 of the replicas")
def test_a_replica_that_refuses_a_name_is_reported(form, start_server, tmp_path):
    np.save(tmp_path / "head.npy", version(1))
    servers = [start_server("--preload", f"head={tmp_path}/head.npy"), start_server()]
    with connect(form, target_of(servers)) as client:
        with pytest.raises(warpline.FailedPreconditionError, match="--preload.*moved on 1 of"):
            client.put(version(2), name="head")
        servers[0].kill()
        assert ids_on(servers[1]) != [client.put(version(3), name="head").id] == ids_on(servers[1])


def test_a_lost_upload_is_repeated_and_an_ignored_name_is_noticed(form, scripted):
    scripted.fail_with(STOPPING)
    with (
        connect(form, scripted.target) as client,
        pytest.raises(warpline.FailedPreconditionError, match="ignored the name"),
    ):
        client.put(MATRIX, name="policy")
    assert len(scripted.requests) == 2


def test_list_joins_the_replicas_and_delete_takes_an_id_a_name_or_a_handle(form, start_server):
    servers = [start_server(), start_server()]
    with connect(form, target_of(servers)) as client, warpline.Client(servers[0].target) as one:
        head = one.put(MATRIX, name="b", scale=2)
        assert client.put(MATRIX, name="a", scale=2) == head
        time.sleep(0.25)
        [listed] = client.list()
        assert (listed, listed.names, listed.scale) == (head, ("a", "b"), 2)
        assert listed.idle_seconds is None and not listed.preloaded
        assert listed.age_seconds > 0.2
        one.gemm(HIDDEN, "a")
        [used] = client.list()
        assert 0 <= used.idle_seconds < used.age_seconds - 0.2

        client.delete("a")
        assert [ids_on(server) for server in servers] == [[head.id], []]
        for what in (head, head.id):
            client.put(MATRIX, name="a", scale=2)
            client.delete(what)
            assert client.list() == []
        with pytest.raises(warpline.NotFoundError):
            client.delete("a")


def test_a_trainer_puts_a_name_every_step_beside_callers(form, start_server):
    # Room for eight versions, so a leak soon fails a put.
    servers = [start_server("--max-weights-bytes", 8 * GRANULE) for _ in range(2)]
    over, rows = threading.Event(), 300
    with (
        connect(form, target_of(servers), piece_bytes=700, connections=2) as client,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):

        def put(step):
            """The step can be read from any row of any result."""
            return client.put(version(step, rows), bias=np.eye(rows)[step], name="policy").id

        def call(count):
            seen, ones = [], version(1, count)
            while not over.is_set():
                top = client.top(ones, "policy", 1)
                seen.append((top.weights, top.ids))
                scored = client.score([0] * count, hidden=ones, weights="policy", kept=1)
                seen.append((scored.weights, scored.kept.tokens))
                drawn = client.sample(hidden=ones, weights="policy", top_k=1, kept=1)
                seen.append((drawn.weights, drawn.tokens))
                assert len(np.unique(client.gemm(ones, "policy").min(axis=1))) == 1
                assert (len(top.timings) > 1) == (count > 1)
            return seen

        steps = {put(0): 0}
        callers = [threads.submit(call, count) for count in (1, 60, 90)]
        try:
            for step in range(1, 13):
                steps[put(step)] = step
        finally:
            over.set()
        for caller in callers:
            assert all((ids == steps[weights]).all() for weights, ids in caller.result())
            assert len({weights for weights, _ in caller.result()}) > 1
    for server in servers:
        assert served(server, "top") and [steps[one] for one in ids_on(server)] == [12]
        wait_until(lambda server=server: server.metric("warpline_weights_bytes") == GRANULE)


def test_a_request_on_a_stream_says_whether_it_is_a_whole_call(client, monkeypatch):
    sent, tagged = [], _stream.Stream._tagged

    def record(*arguments):
        sent.append(pb.RunRequest.FromString(data := tagged(*arguments)))
        return data

    monkeypatch.setattr(_stream.Stream, "_tagged", staticmethod(record))
    monkeypatch.setattr("warpline._temporary._QUICK_PIECE_SECONDS", 0)  # Keeps operands off lines.
    for hidden, priority in [
        (HIDDEN[0], pb.PRIORITY_INTERACTIVE),
        (HIDDEN, pb.PRIORITY_BACKGROUND),
    ]:
        sent.clear()
        client.top(hidden, MATRIX, first_row=5)
        client.gemm(hidden, MATRIX)
        work = [one for one in sent if one.WhichOneof("kind") in ("top", "gemm")]
        assert len(work) > 1 and {one.priority for one in work} == {priority}
