"""The recipes that use real models do what their page says. Run in .venv-models."""

import pytest
import warpline
from recipes import recipe

pytestmark = pytest.mark.long

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module", autouse=True)
def transformers():
    return pytest.importorskip("transformers")


def test_chat_answers_and_its_seed_replays_on_a_preloaded_head(start_server):
    with recipe(start_server(), "Chat from a model folder") as ran:
        assert "Paris" in ran["answer"]
        preloaded = start_server("--preload", f"chat={ran['folder']}")
        with warpline.Client(preloaded.target) as client:
            ran["client"].close()
            ran |= {"client": client, "head": "chat"}
            assert ran["chat"](QUESTION, ran["draw"]) == ran["answer"]


def test_json_fits_its_schema_only_because_of_the_mask(start_server):
    pytest.importorskip("xgrammar")
    with recipe(start_server(), "Chat from a model folder", "JSON that fits a schema") as ran:
        record, schema = ran["record"], ran["schema"]
        assert list(record) == schema["required"]
        assert isinstance(record["city"], str) and len(record["city"]) <= 20
        assert record["continent"] in schema["properties"]["continent"]["enum"]
        assert isinstance(record["is_capital"], bool)
        assert ran["matcher"].is_terminated()
        assert not ran["chat"]("Describe Paris.", ran["draw"], limit=2).startswith("{")


def test_a_real_draft_saves_passes_and_changes_no_token(start_server):
    with recipe(start_server(), "Speculative decoding") as ran:
        assert ran["decode"](*ran["large"], ran["prompt"], 16) == (ran["fast"], 16)
        assert ran["passes"] < 16


def test_search_finds_text_by_its_meaning(start_server):
    with recipe(start_server(), "Search") as ran:
        assert ran["best"].tolist() == [2, 0]
        assert [weights.shape for weights in ran["client"].list()] == [(3, 384)]
