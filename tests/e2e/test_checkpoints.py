"""Both readers of checkpoints, on folders written here. Every case checks that the two agree.

test_checkpoints_models.py compares them with transformers.
"""

import json
import os
import random
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import warpline
from checkpoint_readers import CPP_OPTIONS, Readers, assert_same_head
from safetensors.numpy import save_file
from warpline._checkpoint import Head, open_head

RANDOM = np.random.default_rng(0)
HEAD = RANDOM.normal(size=(11, 4)).astype(ml_dtypes.bfloat16)
EMBEDDING = RANDOM.normal(size=(11, 4)).astype(np.float32)
BIAS = RANDOM.normal(size=11).astype(np.float16)

INDEX = "model.safetensors.index.json"
EMBEDDED = {"model.embed_tokens.weight": EMBEDDING}
BOTH = EMBEDDED | {"lm_head.weight": HEAD}
# Tensors that Warpline cannot read, which lie beside the head in every checkpoint here.
OTHERS = {
    "layers.0.mask": np.ones((1, 1, 2, 2), bool),
    "layers.0.up": np.ones(8, ml_dtypes.float8_e5m2),
}
CLASSES = {
    "cohere": "CohereForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "granite": "GraniteForCausalLM",
    "llama": "LlamaForCausalLM",
    "phi": "PhiForCausalLM",
}
SIZES = {"vocab_size": 11, "hidden_size": 4}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 548105171\n"
EXPLICIT_WAY = f"PATH:TENSOR and give {CPP_OPTIONS}"


@pytest.fixture
def readers(bin_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Readers(bin_dir)


def config(family="llama", **settings):
    sizes = {"gpt2": {"vocab_size": 11, "n_embd": 4}, "gemma3": {"text_config": SIZES}}
    usual = {"model_type": family, "architectures": [CLASSES[family]]}
    return usual | sizes.get(family, SIZES) | settings


def write(settings=None, tensors=BOTH, *, sharded=False, folder="m"):
    """Sharded, each tensor goes to a file named after it."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings or config(), indent=2))
    if not sharded:
        save_file(tensors | OTHERS, folder / "model.safetensors")
        return folder
    shards = {name: f"{name}.safetensors" for name in tensors} | dict.fromkeys(OTHERS, "others")
    for name, tensor in tensors.items():
        save_file({name: tensor}, folder / shards[name])
    save_file(OTHERS, folder / "others")
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": shards}))
    return folder


def f32(value):
    return float(np.float32(value))


FOUND = {
    "untied": (config(), BOTH, Head(HEAD)),
    "tied": (config(tie_word_embeddings=True), EMBEDDED, Head(EMBEDDING)),
    "tied with a stored head": (config(tie_word_embeddings=True), BOTH, Head(HEAD)),
    "no prefix": (config("gpt2"), {"wte.weight": EMBEDDING}, Head(EMBEDDING)),
    "prefix": (config("gpt2"), {"transformer.wte.weight": EMBEDDING}, Head(EMBEDDING)),
    "another name": (config("gpt_neox"), {"embed_out.weight": HEAD}, Head(HEAD)),
    "bias": (config("phi"), BOTH | {"lm_head.bias": BIAS}, Head(HEAD, BIAS)),
    "tied with a bias": (
        config("phi", tie_word_embeddings=True),
        EMBEDDED | {"lm_head.bias": BIAS},
        Head(EMBEDDING, BIAS),
    ),
    "default cap": (config("gemma2"), EMBEDDED, Head(EMBEDDING, soft_cap=30)),
    "cap": (config("gemma2", final_logit_softcapping=0.1), BOTH, Head(HEAD, soft_cap=f32(0.1))),
    "null cap": (config("gemma2", final_logit_softcapping=None), BOTH, Head(HEAD)),
    "default scale": (config("cohere"), EMBEDDED, Head(EMBEDDING, scale=0.0625)),
    "scale": (config("cohere", logit_scale=0.3), BOTH, Head(HEAD, scale=f32(0.3))),
    "divisor": (config("granite", logits_scaling=6), BOTH, Head(HEAD, scale=f32(1 / 6))),
    "scale of 1": (config("granite"), BOTH, Head(HEAD)),
    "another family's keys": (config(logit_scale=2, final_logit_softcapping=3), BOTH, Head(HEAD)),
    "multimodal": (
        config("gemma3", vocab_size=99),
        {"language_model.model.embed_tokens.weight": EMBEDDING},
        Head(EMBEDDING),
    ),
    "default size": (
        {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 1},
        {"lm_head.weight": np.ones((32000, 1))},
        Head(np.ones((32000, 1))),
    ),
    "quantised elsewhere": (
        config(quantization_config={"quant_method": "fp8"}),
        BOTH | {"model.embed_tokens.scales": BIAS, "lm_head_norm.weight": BIAS},
        Head(HEAD),
    ),
    "own code beside a built-in class": (
        config(auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}),
        BOTH,
        Head(HEAD),
    ),
    "nulls": (config(auto_map=None, tie_word_embeddings=None, rope_scaling=None), BOTH, Head(HEAD)),
    "non-finite numbers": (
        config(note='\\" NaN \\', limits=[np.nan, np.inf, -np.inf], last="é"),
        BOTH,
        Head(HEAD),
    ),
}


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("case", FOUND)
def test_the_head_is_found(readers, case, sharded):
    settings, tensors, expected = FOUND[case]
    assert_same_head(readers.read(write(settings, tensors, sharded=sharded)), expected)


TIED = config(tie_word_embeddings=True)
NOT_A_SCALE = "m/config.json: logit_scale must be a positive number that fits f32"
REFUSED = {
    "unchecked type": (config(model_type="t5"), BOTH, "'t5' has not been checked", EXPLICIT_WAY),
    "escape in a type": (config(model_type="\x1b[m'\n"), BOTH, r"'\x1b[m\'\n'"),
    "no type": (config(model_type=None), BOTH, "has no model_type", EXPLICIT_WAY),
    "reward model": (
        TIED | {"architectures": ["LlamaForSequenceClassification"]},
        EMBEDDED,
        "'LlamaForSequenceClassification', which is not the causal language model",
    ),
    "base model": (TIED | {"architectures": ["LlamaModel"]}, EMBEDDED, "'LlamaModel'"),
    "no class": (config(architectures=None), BOTH, "expected LlamaForCausalLM", EXPLICIT_WAY),
    "class not in a list": (config(architectures="LlamaForCausalLM"), BOTH, "does not name"),
    "own code of an unchecked type": (
        config(model_type="phi3_v", auto_map={"AutoModelForCausalLM": "a.Phi3VForCausalLM"}),
        BOTH,
        "'phi3_v' has not been checked",
    ),
    "own code of another class": (
        config(architectures=["MyLlama"], auto_map={"AutoModelForCausalLM": "a.MyLlama"}),
        BOTH,
        "'MyLlama', which is not the causal language model",
    ),
    "weights elsewhere": (config(transformers_weights="x.safetensors"), BOTH, "another file"),
    "untied by default": (config(), EMBEDDED, "no 'lm_head.weight'", "does not tie"),
    "untied by null": (config("gemma2", tie_word_embeddings=None), EMBEDDED, "does not tie"),
    "tied to nothing": (TIED, {}, "no 'lm_head.weight' or 'model.embed_tokens.weight'"),
    "two embeddings": (TIED, EMBEDDED | {"embed_tokens.weight": HEAD}, "has both"),
    "tying as text": (config(tie_word_embeddings="false"), BOTH, "must be true or false"),
    "int8": (config(), {"lm_head.weight": np.ones((11, 4), np.int8)}, "I8", "quantised"),
    "packed": (config(), {"lm_head.weight": np.ones((11, 1), np.uint32)}, "U32", "quantised"),
    "fp8": (config(), {"lm_head.weight": HEAD.astype(ml_dtypes.float8_e4m3fn)}, "F8_E4M3"),
    "scales": (config(), BOTH | {"lm_head.weight_scale": BIAS}, "weight_scale'", "quantised"),
    "packed but tied": (TIED, EMBEDDED | {"lm_head.qweight": HEAD}, "qweight'", "quantised"),
    "embedding's scales": (TIED, EMBEDDED | {"model.embed_tokens.scales": BIAS}, "quantised"),
    "rows": (config(vocab_size=12), BOTH, "shape [11, 4], but config.json implies [12, 4]"),
    "transposed": (config(), {"lm_head.weight": HEAD.T.copy()}, "shape [4, 11]"),
    "null section": (
        config("gemma3", text_config=None),
        {"lm_head.weight": HEAD},
        "implies [262208, 2304]",
    ),
    "section as a list": (config("gemma3", text_config=[]), BOTH, "text_config must be an object"),
    "stray bias": (config(), BOTH | {"lm_head.bias": BIAS}, "no such bias", EXPLICIT_WAY),
    "stray bias, tied": (TIED, EMBEDDED | {"lm_head.bias": BIAS}, "no such bias"),
    "missing bias": (config("phi"), BOTH, "has no tensor 'lm_head.bias'"),
    "short bias": (config("phi"), BOTH | {"lm_head.bias": BIAS[:5]}, "[5], but", "implies [11]"),
    "NaN cap": (config("gemma2", final_logit_softcapping=np.nan), BOTH, "softcapping must be"),
    **{
        f"scale {value!r}": (config("cohere", logit_scale=value), BOTH, NOT_A_SCALE)
        for value in [None, 0, -1, "0.5", True, np.inf, 1e39, 1e-39, {"__float__": "NaN"}]
    },
    **{
        f"size {value!r}": (config(vocab_size=value), BOTH, "vocab_size must be a positive integer")
        for value in [None, 0, -11, 11.0, "11", True, 2**63, 2**64 + 11]
    },
}


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("case", REFUSED)
def test_a_doubtful_head_is_refused(readers, case, sharded):
    settings, tensors, *phrases = REFUSED[case]
    message = readers.error(write(settings, tensors, sharded=sharded))
    assert message.startswith(("m: ", "m/config.json: "))
    for phrase in phrases:
        assert phrase in message


def index_with(shard):
    return json.dumps({"weight_map": {"lm_head.weight": shard}}).encode()


def replace(content):
    return lambda path: path.write_bytes(content)


def edit(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def swap_for(make):
    def swap(path):
        path.unlink()
        make(path)

    return swap


def save_npy(path):
    with open(path, "wb") as file:
        np.save(file, EMBEDDING)


SHARD = "lm_head.weight.safetensors"
BROKEN_LINK = swap_for(lambda path: path.symlink_to("nowhere"))
DAMAGE = {
    "no config": ("config.json", Path.unlink, "m/config.json: cannot open: No such file"),
    "empty config": ("config.json", replace(b""), "not valid JSON in UTF-8, at line 1"),
    "cut config": ("config.json", edit(lambda text: text[:-2]), "at line 7"),
    "comment": ("config.json", edit(lambda text: text.replace(b"[", b"[ // one")), "at line 3"),
    "UTF-16": ("config.json", edit(lambda text: text.decode().encode("utf-16")), "in UTF-8"),
    "Latin-1": ("config.json", replace(b'{\n"by": "Andr\xe9"}'), "in UTF-8, at line 2"),
    "list": ("config.json", replace(b"[]"), "m/config.json: is not a JSON object"),
    "vast number": ("config.json", replace(b'{"a": 1e999}'), "does not fit f64"),
    "huge config": ("config.json", lambda path: os.truncate(path, 1 << 36), "limit for JSON"),
    "many values": ("config.json", replace(b"[" * 1_000_001), "too many JSON values"),
    "config is a pipe": ("config.json", swap_for(os.mkfifo), "is a pipe"),
    "no index": (INDEX, Path.unlink, "m: is a directory with no model.safetensors or"),
    "index links to nothing": (INDEX, BROKEN_LINK, f"m/{INDEX}: cannot open"),
    "huge index": (INDEX, lambda path: os.truncate(path, 1 << 36), f"m/{INDEX}: has 687"),
    "index pointer": (INDEX, replace(LFS_POINTER), f"m/{INDEX}: is a Git LFS pointer"),
    "no weight_map": (INDEX, replace(b'{"weight_map": []}'), "has no weight_map"),
    "stale index": (INDEX, replace(index_with("others")), "m/others: has no tensor 'lm_head"),
    **{
        f"shard {name!r}": (INDEX, replace(index_with(name)), "a file inside the folder")
        for name in [f"../m/{SHARD}", f"/{SHARD}", "a/../..", f"{SHARD}\0", "", None, 7]
    },
    "no shard": (SHARD, Path.unlink, f"m: the shard {SHARD}, which holds 'lm_head.weight', is"),
    "shard links to nothing": (SHARD, BROKEN_LINK, "is missing"),
    "shard pointer": (SHARD, replace(LFS_POINTER), f"m/{SHARD}: is a Git LFS pointer"),
    "shard is a pickle": (SHARD, replace(b"PK\3\4" + bytes(60)), "PyTorch's .pt"),
    "shard is a .npy": (SHARD, save_npy, "is not a .safetensors file"),
    "shard is a pipe": (SHARD, swap_for(os.mkfifo), "is a pipe"),
    "shard is a folder": (SHARD, swap_for(Path.mkdir), "is a directory"),
    "empty shard": (SHARD, replace(b""), "is empty"),
    "cut shard": (SHARD, edit(lambda data: data[:-1]), "is truncated"),
    "cut header": (SHARD, edit(lambda data: data[:20]), "is truncated"),
    "damaged header": (SHARD, edit(lambda data: data.replace(b"[11", b"[-1")), "damaged"),
    "wrong offsets": (SHARD, edit(lambda data: data.replace(b"88]", b"86]")), "needs 88 bytes"),
    "whole pointer": ("model.safetensors", replace(LFS_POINTER), "is a Git LFS pointer"),
    "adapter beside": ("adapter_config.json", replace(b"{}"), "m: has an adapter"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_folder_is_refused(readers, case):
    file, damage, phrase = DAMAGE[case]
    damage(write(sharded=True) / file)
    assert phrase in readers.error("m")


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        (["config.json", "pytorch_model.bin"], "only as pytorch_model.bin"),
        (["config.json", "pytorch_model.bin.index.json"], "only as pytorch_model.bin"),
        (["adapter_config.json", "adapter_model.safetensors"], "only an adapter"),
        (["snapshots"], "name one of the folders in its snapshots"),
    ],
)
def test_a_folder_without_a_readable_model(readers, files, phrase):
    for file in files:
        Path(file).touch()
    assert phrase in readers.error(".")


def test_a_config_saved_on_windows(readers):
    path = write(config("cohere", logit_scale=0.5)) / "config.json"
    path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert_same_head(readers.read("m"), Head(HEAD, scale=0.5))


def test_deep_nesting_crashes_neither_reader(readers):
    nested = b"[" * 200_000 + b"]" * 200_000
    (write() / "config.json").write_bytes(b'{"model_type": %s}' % nested)
    for read in (readers.cpp, readers.python):
        with pytest.raises(warpline.InvalidArgumentError, match="m/config.json: "):
            read("m")


def test_the_forms_of_a_path(readers, monkeypatch):
    folder = write(config("cohere"), sharded=True, folder="run 12:30/é")
    for spec in [folder, f"{folder}/", f"{folder}:", folder / INDEX, folder.resolve()]:
        assert_same_head(readers.read(spec), Head(HEAD, scale=0.0625))
    assert "name the model's folder" in readers.error(folder / "config.json")
    assert "elsewhere:w: cannot open: No such file" in readers.error("elsewhere:w")
    assert "must be downloaded first" in readers.error("owner/model-1.7B")
    assert "downloaded" not in readers.error("folder/head.npy")
    monkeypatch.chdir(folder)
    assert readers.read(INDEX).scale == 0.0625


def test_links_as_in_the_hubs_cache(readers):
    blobs, snapshot = write(sharded=True, folder="blobs"), Path("snapshots/main")
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../{file.rename(blobs / str(number))}")
    for spec in (snapshot, snapshot / INDEX):
        assert_same_head(readers.read(spec), Head(HEAD))


def test_only_the_heads_shard_is_needed(readers):
    (write(sharded=True) / "others").unlink()
    Path("m/model.embed_tokens.weight.safetensors").write_bytes(LFS_POINTER)
    assert_same_head(readers.read("m"), Head(HEAD))
    assert readers.error("m:head").endswith("BF16 [11, 4]\n  (2 of 3 shards cannot be read)")


def test_a_folder_prefers_its_single_file_to_its_index(readers):
    save_file({"lm_head.weight": EMBEDDING}, write(sharded=True) / "model.safetensors")
    assert_same_head(readers.read("m"), Head(EMBEDDING))
    assert_same_head(readers.read(f"m/{INDEX}"), Head(HEAD))


@pytest.mark.parametrize("what", ["head", "tensor"])
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
def test_a_named_tensor_comes_bare_whatever_the_config(readers, sharded, what):
    write(config("cohere", architectures=["Other"]), BOTH | {"b:0": BIAS}, sharded=sharded)
    path = f"m/{INDEX}" if sharded else "m/model.safetensors"
    for spec in ("m", path):
        assert_same_head(readers.read(f"{spec}:lm_head.weight", what), Head(HEAD))
        assert_same_head(readers.read(f"{spec}:b:0", what), Head(BIAS))
    for read in (readers.cpp, readers.python):
        with pytest.raises(warpline.InvalidArgumentError, match="has type F8_E5M2"):
            read("m:layers.0.up", what)


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
def test_a_wrong_name_lists_the_largest_tensors(readers, sharded):
    write(tensors=BOTH | {f"norm.{i:02}": BIAS for i in range(30)}, sharded=sharded)
    lines = readers.error("m:norm").splitlines()
    assert lines[:4] == [
        "m: has no tensor 'norm'. Its largest are:",
        "  model.embed_tokens.weight  F32 [11, 4]",
        "  lm_head.weight  BF16 [11, 4]",
        "  norm.00  F16 [11]",
    ]
    assert lines[20:] == ["  norm.17  F16 [11]", "  and 14 more"]
    unnamed = readers.error("m", "tensor").splitlines()
    assert unnamed == ["m: is a checkpoint; choose a tensor with PATH:TENSOR", *lines[1:]]


def test_a_plain_file_is_a_bare_matrix(readers):
    write(config("cohere"))
    for name, matrix in {"bf16": HEAD, "fortran": np.asfortranarray(EMBEDDING)}.items():
        np.save(name, matrix)
        assert_same_head(readers.read(f"{name}.npy"), Head(matrix))
    save_file({"w": HEAD}, "one.safetensors")
    assert_same_head(readers.read("one.safetensors"), Head(HEAD))
    np.save("cube", np.ones((2, 2, 2)))
    assert "cube.npy: has shape [2, 2, 2]" in readers.error("cube.npy")
    assert "leave out ':w'" in readers.error("bf16.npy:w")
    assert "holds 4 tensors; choose one" in readers.error("m/model.safetensors")
    assert "Its largest are:\n  model.embed" in readers.error("m/model.safetensors:w")


def test_python_holds_no_copy_of_the_head_in_memory(readers):
    write(config(vocab_size=4096, hidden_size=1024), {"lm_head.weight": np.ones((4096, 1024))})
    tracemalloc.start()
    try:
        matrix = open_head("m").matrix
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < matrix.nbytes / 16
    assert matrix[-1, -1] == 1 and not matrix.flags.writeable


@pytest.mark.parametrize("file", ["config.json", INDEX, SHARD])
def test_the_readers_agree_on_mutated_files(readers, file):
    path = write(config("cohere", logit_scale=0.125, limit=-np.inf), sharded=True) / file
    original, generator, accepted = path.read_bytes(), random.Random(0), 0
    for _ in range(100):
        data = bytearray(original)
        at = generator.randrange(len(data))
        data[at : at + generator.randrange(2)] = generator.choices(b'019-.e"\\,:[]{} \xff')
        path.write_bytes(data)
        try:
            readers.python("m")
        except warpline.InvalidArgumentError:
            with pytest.raises(warpline.InvalidArgumentError):
                readers.cpp("m")
        else:
            readers.read("m")
            accepted += 1
    assert 0 < accepted < 100
