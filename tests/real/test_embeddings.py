"""Embedding requests as a workload, on all-MiniLM."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from ollama import Client

from tests.support import chats, real
from tuner.core.outcome import Status
from tuner.core.route import Route
from tuner.ollama.store import Store
from tuner.quality.cosine import CosineMeter

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
FILES = [
    "config.json",
    "modules.json",
    "1_Pooling/config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "model.safetensors",
]
TEXTS = [chats.rules(count) for count in (1, 2, 3)]
LINES = [
    {"url": Route.EMBED, "body": {"model": "minilm", "input": TEXTS}},
    {"url": Route.OPENAI_EMBED, "body": {"model": "minilm", "input": TEXTS[1]}},
    {"url": Route.OLD_EMBED, "body": {"model": "minilm", "prompt": TEXTS[2]}},
]


@pytest.fixture(scope="module")
def minilm(ollama):
    def make(target):
        """Through the API, as the command line leaves out the folder for pooling."""
        weights, store, home = map(target.with_name, ("weights", "store", "home"))
        snapshot_download(REPOSITORY, allow_patterns=FILES, local_dir=weights)
        with real.users_server(store, home, version=real.PACKAGED) as server:
            client = Client(server.host, trust_env=False)
            client.create(
                "made", files={name: client.create_blob(weights / name) for name in FILES}
            )
        Store(store).find("made").weights.path.rename(target)

    return real.kept("minilm.gguf", make)


def test_each_route_is_timed_and_smaller_weights_turn_the_vectors(trial_runner_for, minilm):
    given = chats.workload_of(LINES).given
    with trial_runner_for(str(minilm), given=given, answer_tokens=None) as measure:
        own = measure.baseline
        outcome = measure(own)
        assert outcome.status is Status.MEASURED, outcome.reason
        assert len(outcome.sample.timings) == len(LINES)
        meter = CosineMeter(measure.server, own, measure.profile)
        same, smaller = (
            meter.measure(config, 16) for config in (own, own | {"quantization": "q4_K_M"})
        )
    assert len(same.divergences) == 5
    assert max(same.divergences) < 1e-5 < min(smaller.divergences) < 0.2


@pytest.mark.slow
def test_a_study_refuses_weights_whose_vectors_turn(ollama, minilm):
    Path("space.yaml").write_text("quantization: [q4_K_M]")
    call = "--model", minilm, "--prompt-file", chats.saved(LINES), "--space", "space.yaml"
    result = real.cli_json(*call, "--ollama", ollama, "--max-drift", "0.00001")
    assert result["winner"]["trial"] == 0 and result["trials"][1]["seconds"]
