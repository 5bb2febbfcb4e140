"""`put` of heads, folders and names, and what `list`, `delete` and `gemm` do with them."""

import re

import numpy as np
import pytest
from cli_runner import Runner
from head_reference import assert_close, logits_of, normal, write_model
from safetensors.numpy import load_file, save_file
from scenarios import ids_on, target_of

HIDDEN, MATRIX, BIAS = normal(5, 32), normal(300, 32) / 4, normal(300)


@pytest.fixture
def run(bin_dir, server, tmp_path):
    return Runner(bin_dir, server.target, tmp_path)


def logits(run, *b):
    return run.gemm("--a", HIDDEN, *b, "--f32-result")


def test_gemm_with_a_head_gives_its_logits(run):
    head = run.put(MATRIX, "--bias", BIAS, "--scale", 0.75, "--soft-cap", 3)
    assert_close(logits(run, "--weights", head), logits_of(HIDDEN, MATRIX, BIAS, 0.75, 3))
    assert run.put(MATRIX, "--scale", 1) == run.put(MATRIX)


def test_a_bias_is_the_same_in_every_form(run, tmp_path):
    save_file({"w": MATRIX, "b": BIAS}, tmp_path / "m.safetensors")
    folder = write_model(tmp_path / "m", "phi", MATRIX, BIAS)
    forms = [BIAS[None], BIAS[:, None], BIAS.astype(">f8"), "m.safetensors:b", "m:lm_head.bias"]
    assert {run.put(MATRIX, "--bias", bias) for bias in forms} == {run.put(folder)}


@pytest.mark.parametrize(
    ("family", "settings", "steps", "said"),
    [
        ("phi", {"bias": BIAS}, {"bias": BIAS}, "with bias"),
        ("cohere", {}, {"scale": 0.0625}, "with scale 0.0625"),
        ("gemma2", {"final_logit_softcapping": 2}, {"soft_cap": 2}, "with soft cap 2"),
    ],
)
def test_a_folder_is_its_head(run, tmp_path, family, settings, steps, said):
    write_model(tmp_path / "m", family, MATRIX, **settings)
    put = run("put", "m/")
    assert f"lm_head.weight, f16 [300, 32], {said}" in put.stderr
    assert run.put("m/model.safetensors.index.json") == put.stdout.strip()
    for b in (("--weights", put.stdout.strip()), ("--b", "m")):
        assert_close(logits(run, *b), logits_of(HIDDEN, MATRIX, **steps))
    assert_close(logits(run, "--b", "m:lm_head.weight"), logits_of(HIDDEN, MATRIX))


def test_flags_beside_a_folder_are_added_or_refused(run, tmp_path):
    write_model(tmp_path / "m", "phi", MATRIX, BIAS)
    assert run.put("m", "--scale", 2) == run.put(MATRIX, "--bias", BIAS, "--scale", 2)
    message = run.error("put", "m", "--bias", -BIAS)
    (matrix,) = re.findall(r"has its own bias.* name the matrix as (\S+)", message)
    assert run.put(matrix, "--bias", -BIAS) == run.put(MATRIX, "--bias", -BIAS)


def test_a_folder_where_it_does_not_belong(run, tmp_path):
    write_model(tmp_path / "m", "phi", MATRIX, BIAS)
    assert "choose a tensor" in run.error("put", MATRIX, "--bias", "m")
    assert "choose a tensor" in run.error("sample", "--logits", "m")
    assert "warpline put PATH" in run.error("top", "--hidden", HIDDEN, "--weights", "m")
    for shard in (tmp_path / "m").glob("*.safetensors"):
        before = shard.read_bytes()
        assert "--b" in run.error("gemm", "--a", HIDDEN, "--b", "m", "--out", shard)
        assert shard.read_bytes() == before


def test_the_output_never_changes_a_checkpoint(run, tmp_path):
    folder = write_model(tmp_path / "m", "phi", MATRIX, BIAS)
    (tmp_path / "link.safetensors").symlink_to(folder / "lm_head.bias.safetensors")
    (tmp_path / "alias").symlink_to(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    # The command does not read these, but a new model.safetensors would hide the index.
    outs = ("m/lm_head.bias.safetensors", "link.safetensors", "alias/model.safetensors")
    for a, b in [(HIDDEN, "m:lm_head.weight"), ("m:lm_head.weight", HIDDEN)]:
        for out in outs:
            assert "write the result elsewhere" in run.error(
                "gemm", "--a", a, "--b", b, "--out", out
            )
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
    run("gemm", "--a", HIDDEN, "--b", "m", "--out", "m/logits.safetensors")


@pytest.mark.parametrize("shape", [(2, 3), (1, 2, 1, 3), (0, 4), (1,) * 30])
def test_gemm_keeps_leading_dimensions(run, tmp_path, shape):
    a = normal(*shape, 32)
    flat = run.gemm("--a", a.reshape(-1, 32), "--b", MATRIX).reshape(*shape, 300)
    assert np.array_equal(run.gemm("--a", a, "--b", MATRIX), flat)
    run("gemm", "--a", a, "--b", MATRIX, "--out", "c.safetensors")
    assert np.array_equal(load_file(tmp_path / "c.safetensors")["c"], flat)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--bias", BIAS[1:]], 1, "has shape [299]; expected a bias of [300]"),
        (["--bias", BIAS.reshape(2, -1)], 1, "has shape [2, 150]"),
        (["--bias", np.arange(300)], 1, "holds integers"),
        (["--bias", BIAS + np.inf], 1, "not finite"),
        (["--scale", "0"], 2, "above 0"),
        (["--scale", "1e-60"], 2, "above 0"),
        (["--scale", "1/16"], 2, "got '1/16'"),
        (["--soft-cap", "nan"], 2, "--soft-cap"),
        (["--soft-cap", "1e60"], 2, "finite"),
        (["--name", ""], 2, "is empty"),
        (["--name", "Qwen/Qwen3"], 1, "is not a name"),
    ],
)
def test_a_bad_head_is_refused(run, server, words, status, cause):
    before = ids_on(server)
    assert cause in run.error("put", MATRIX, *words, status=status)
    assert ids_on(server) == before


def test_a_name_moves_on_every_replica(bin_dir, start_server, tmp_path):
    servers = [start_server(), start_server()]
    run = Runner(bin_dir, target_of(servers), tmp_path)
    run.put(-MATRIX, "--name", "head")
    head = run.put(MATRIX, "--name", "head", "--bias", BIAS, "--soft-cap", 30)
    assert [ids_on(server) for server in servers] == [[head], [head]]
    line = rf"{head}\tf16 \[300, 32\]\t18.8 KiB\thead\tage \d+s\t%s\tbias, soft cap 30\n"
    assert re.fullmatch(line % "never used", run("list").stdout)
    assert head in run("top", "--hidden", HIDDEN, "--weights", "head").stderr
    assert re.fullmatch(line % r"used \d+s ago", run("list").stdout)
    run("delete", "head")
    assert [ids_on(server) for server in servers] == [[], []]
    assert "head" in run.error("delete", "head")
