import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests import standin
from tests.support import real
from tuner.cli.plan import command
from tuner.core.errors import BadInput

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def screen(*arguments):
    ended = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert ended.exit_code == 0, ended.output
    return " ".join(ended.stdout.split())


def plan(model, gpus, *arguments):
    return json.loads(screen("--model", model, "--gpus", gpus, "--json", *arguments))


def folder_with(config):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return "model"


def test_a_config_and_a_name_give_the_published_run():
    for model in (folder_with(LLAMA_70B), "Llama 3.1 70B"):
        found = plan(model, "4xH100 PCIe", "--quantization", "Q4_K_M")
        assert (found["fits"], found["layers_on_gpu"], found["estimated"]) == (True, 81, True)
        assert (found["weights_gib"], found["kv_gib"]) == pytest.approx((39.6, 0.47), rel=0.01)
        assert (found["prefill_tps"], found["decode_tps"]) == pytest.approx((1133, 26.2), rel=0.2)


def test_the_largest_context_is_the_edge_of_fitting():
    edge = plan("llama3.1:8b", "RTX 3070")["largest_context"]
    assert plan("llama3.1:8b", "RTX 3070", "--context", edge)["needs_num_gpu"]
    over = plan("llama3.1:8b", "RTX 3070", "--context", edge + 256)
    assert (over["fits"], over["limit"]) == (False, "spill")
    assert (
        plan("llama3.1:8b", "RTX 3070", "--kv-cache-type", "q8_0")["largest_context"] > 1.6 * edge
    )


def test_the_screen_names_the_limit_and_the_error():
    text = screen("--model", "llama3.1:405b-instruct-q4_0", "--gpus", "4xH100")
    for words in ("Estimates for", "At q4_0", "bandwidth limits it", "25% busy", "median error"):
        assert words in text
    long = ("--prompt-tokens", 30000, "--answer-tokens", 20)
    assert "Arithmetic limits it" in screen("--model", "qwen3:8b", "--gpus", "L4", *long)
    assert "RTX 4090" in screen("--list")


def test_an_unknown_architecture_is_not_guessed_at():
    model = folder_with(LLAMA_70B | {"model_type": "jamba"})
    found = plan(model, "H100")
    assert (found["fits"], found["seconds"], found["limit"]) == (None, None, "unknown")
    assert "Unknown" in screen("--model", model, "--gpus", "H100")


def test_a_stored_model_on_cards_that_only_ollama_knows(tmp_path, monkeypatch):
    program = standin.install(tmp_path, "amd-pair")
    store = standin.stock(tmp_path / "store", "qwen2.5:32b", "q8_0")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    before = real.snapshot(store)
    found = json.loads(screen("--model", "qwen2.5:32b", "--ollama", program, "--json"))
    assert (found["quantization"], len(found["layers_by_gpu"]), found["fits"]) == ("q8_0", 2, True)
    assert found["gpus"] == ["AMD Radeon RX 7900 XTX"] * 2
    assert real.snapshot(store) == before


def test_what_main_memory_cannot_hold_has_no_speed():
    found = plan(
        folder_with(LLAMA_70B | {"num_hidden_layers": 4000}), "none", "--quantization", "f32"
    )
    assert (found["fits"], found["limit"], found["seconds"]) == (False, "capacity", None)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("llama3.1:71b", (), "Did you mean llama3.1:70b"),
        ("llama3.1:8b", ("--quantization", "q4km"), "no quantization q4km"),
        ("llama3.1:8b", ("--context", 1000), "would cut"),
        ("llama3:8b", ("--context", 9000), "8192 tokens at most"),
        (".", (), "has no config.json"),
        ("{", (), "is no model's config"),
        ("[]", (), "has no model_type"),
        (json.dumps(LLAMA_70B | {"hidden_size": "wide"}), (), "hidden_size"),
    ],
)
def test_mistakes_are_named(model, arguments, message):
    with pytest.raises(BadInput, match=message):
        plan(folder_with(model) if model[0] in "{[" else model, "H100", *arguments)
