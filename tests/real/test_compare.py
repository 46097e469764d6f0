"""Known answers and `tune compare`, with real models."""

import json
from pathlib import Path

import pytest

from tests.support import chats
from tests.support.real import cli, cli_json

pytestmark = pytest.mark.slow

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}


def test_it_counts_what_a_real_model_gets_right(models, ollama):
    options = {"num_predict": 1, "num_thread": 1}
    lines = [
        {"prompt": f"Q: The capital of Peru?\nA: Lima\nQ: The capital of {land}?\nA:", "raw": True}
        | {"options": options, "expected": city}
        for land, city in (CAPITALS | {"Greece": "Nowhere"}).items()
    ]
    call = ["--ollama", ollama, "--prompt-file", chats.saved(lines)]
    choice = cli_json("compare", "--model", "smol:f16", "--model", "whole:f16", "--in-full", *call)
    whole = choice["models"][1]
    assert (whole["name"], whole["right"], whole["of"]) == ("whole:f16", 4, 5)
    assert [each["source"] for each in whole["wrong"]] == ["calls.jsonl, line 5"]
    assert b"Nowhere" not in Path("studies.db").read_bytes()


@pytest.mark.parametrize("route", chats.ROUTES[::3])
def test_a_recorded_chat_with_tools_is_replayed_on_the_models_that_take_them(models, ollama, route):
    tool = chats.tool("track")
    fields = {"tools": [tool], "options": {"num_predict": 4, "num_thread": 1}}
    if not route.is_native:
        fields = {"tools": [{"name": "track", "input_schema": tool["function"]["parameters"]}]}
    Path("Modelfile").write_text("FROM tooled\nPARAMETER top_k 5\nPARAMETER num_thread 1")
    file = chats.saved(chats.chat(3, route, model="tooled", **fields))
    named = [word for name in ("tooled", "smol:f16", "Modelfile") for word in ("--model", name)]
    choice = json.loads(
        cli("compare", *named, "--ollama", ollama, "--prompt-file", file, "--json").stdout
    )
    assert [row["requests"] for row in choice["models"]] == [3, 3]
    assert choice["left_out"] == {"smol:f16": "it can't take tools"}
