"""The estimates against published figures, and against real Ollama's log."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu import accuracy
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.core.sizing import GIB, LLAMA_RUNNER, MIB, OLLAMA_ENGINE
from tuner.estimate import cards, shapes, weights
from tuner.estimate.memory import Settings, cache_by_layer
from tuner.estimate.models import MODELS
from tuner.estimate.placement import PlacementRequest, place
from tuner.estimate.speed import ANSWER_ERROR, PROMPT_ERROR, Constants, speed
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess
from tuner.ollama.store import Store
from tuner.servers.read_back_gpus import sized


def placed(model, quantization, gpus, settings, request=None):
    shape = MODELS[model]
    sizes = weights.from_shape(shape, quantization)
    return place(shape, sizes, settings, cards.described(gpus), request)


def test_the_cache_in_published_logs():
    rows = accuracy.memory_rows()
    off = [row for row, theirs, ours, _ in rows if abs(ours / theirs - 1) > 0.01]
    assert len(rows) == 17
    assert [(row["id"], row["kind"]) for row in off] == [
        ("deepseek-v2-rocm-crash", "predicted"),
        ("gemma3-27b-q8kv", "predicted"),
    ]


@pytest.mark.parametrize(
    ("engine", "cache_type", "slots"),
    [
        *((LLAMA_RUNNER, kind, slots) for kind in ("f16", "q8_0", "q4_0") for slots in (1, 3)),
        (OLLAMA_ENGINE, "q8_0", 2),
    ],
)
def test_the_cache_in_real_ollamas_log(ollama, store, tmp_path, engine, cache_type, slots):
    shape, _ = sized(Store(store).find("smol:f16").header)
    variables = {
        "OLLAMA_FLASH_ATTENTION": "1",
        "OLLAMA_KV_CACHE_TYPE": cache_type,
        "OLLAMA_NUM_PARALLEL": str(slots),
        "OLLAMA_NEW_ENGINE": str(int(engine == OLLAMA_ENGINE)),
    }
    with ServerProcess(LocalLauncher(ollama), store, tmp_path, Deadline()) as server:
        server.start(variables)
        for context in (700, 8192):
            server.client.ask({"model": "smol:f16", "options": {"num_ctx": context}})
            pattern = r'(?:llama_kv_cache: size = +|"kv cache" device=CPU size=")([\d.]+) MiB'
            logged = float(re.findall(pattern, server.log())[-1])
            settings = Settings(context, 512, slots, cache_type, True, engine)
            assert sum(cache_by_layer(shape, settings)) / MIB == pytest.approx(logged, rel=0.01)


def test_a_real_file_and_its_config_give_the_same_sizes(store, thin_weights):
    model = Store(store).find("smol:f16")
    shape, exact = sized(model.header)
    described = shapes.from_config(json.loads((thin_weights / "config.json").read_text()))
    assert replace(shape, rope_length=0) == described
    assert exact.total == pytest.approx(model.weights.size, rel=0.01)
    assert weights.from_shape(shape, "f16").total == pytest.approx(exact.total, rel=0.01)


def test_published_file_sizes():
    assert max(map(abs, accuracy.size_errors())) < 0.03


@pytest.mark.parametrize(
    ("phase", "target", "stated"), [("answer", 0.1, ANSWER_ERROR), ("prompt", 0.35, PROMPT_ERROR)]
)
def test_speed_on_a_gpu_type_that_the_fit_has_not_seen(phase, target, stated):
    errors = np.concatenate(list(accuracy.left_out_errors(phase).values()))
    assert np.median(errors) <= target
    assert np.quantile(errors, (0.5, 0.9)) == pytest.approx(stated, abs=0.01)
    for name in accuracy.FITTED[phase]:
        shipped, fitted = getattr(Constants(), name), getattr(accuracy.fit(phase), name)
        assert shipped == pytest.approx(fitted, rel=0.01)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama3.1:405b", 405.85),
        ("qwen3:30b", 30.5),
        ("gpt-oss:120b", 116.8),
        ("deepseek-r1:671b", 671),
    ],
)
def test_parameter_counts(name, billions):
    assert weights.parameters(MODELS[name]) / 1e9 == pytest.approx(billions, rel=0.005)


def test_published_splits():
    """The two logs are named in published-memory.csv and published-speeds.csv."""
    whole = PlacementRequest(layers=99, spread=True)
    pair = placed("llama3.1:70b", "q4_0", "2xA100 40GB", Settings(4096), whole)
    assert [share.cache / MIB for share in pair.shares] == [656, 624]
    assert [share.weights / MIB for share in pair.shares] == pytest.approx(
        [18822, 18725], rel=0.005
    )
    four = placed("llama3:8b", "q4_K_M", "4xH100 PCIe", Settings(8192), whole)
    assert [share.cache / MIB for share in four.shares] == [288, 256, 256, 224]


def test_a_spill_slows_the_answer_as_in_the_published_curve():
    """llama.cpp's tools/llama-bench/README.md: 13.5, 21.4 and 40 tokens/s against 132."""

    def rate(layers):
        placement = placed("llama2:7b", "q4_0", "RTX 3090", Settings(512), PlacementRequest(layers))
        return 1 / speed(placement, 1, 128).token_seconds

    assert [rate(n) / rate(33) for n in (10, 20)] == pytest.approx([0.102, 0.162], rel=0.3)


def test_experts_leave_the_gpu_before_layers_do_from_llama_server_on():
    new = placed("qwen3:30b", "q4_K_M", "RTX 3070", Settings(4096))
    old = placed("qwen3:30b", "q4_K_M", "RTX 3070", Settings(4096, engine=OLLAMA_ENGINE))
    assert (new.layers, old.cpu_experts) == (49, 0)
    assert new.cpu_experts > 0
    assert speed(new, 1000, 100).token_seconds < speed(old, 1000, 100).token_seconds


def test_latent_attention_and_windows_from_a_config():
    deepseek = {
        "model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168,
        "num_attention_heads": 128, "intermediate_size": 18432, "vocab_size": 129280,
        "max_position_embeddings": 163840, "n_routed_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128,
    }  # fmt: skip
    shape = shapes.from_config(deepseek)
    assert shape == MODELS["deepseek-r1:671b"]
    assert sum(cache_by_layer(shape, Settings(1024))) == 61 * 1024 * 576 * 2
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560}
    text |= {"intermediate_size": 10240, "sliding_window": 1024}
    gemma = shapes.from_config({"model_type": "gemma3", "text_config": text})
    long = Settings(32768)
    assert cache_by_layer(gemma, long) == cache_by_layer(MODELS["gemma3:4b"], long)


def test_an_unknown_architecture_has_no_shape():
    assert shapes.from_config({"model_type": "mamba", "hidden_size": 768}) is None
    assert shapes.from_gguf({"general.architecture": "qwen3next"}) is None
    assert shapes.from_gguf({"general.architecture": "llama"}) is None


@pytest.mark.parametrize(
    ("name", "bandwidth"),
    [
        ("NVIDIA H100 80GB HBM3", 3350),
        ("NVIDIA H100 PCIe", 2000),
        ("NVIDIA A100-SXM4-80GB", 2039),
        ("NVIDIA A100-SXM4-40GB", 1555),
        ("NVIDIA A100 80GB PCIe", 1935),
        ("NVIDIA RTX 6000 Ada Generation", 960),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 672),
        ("Apple M2 Max", 400),
        ("AMD Radeon RX 7900 XTX", 960),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H100 PCIe MIG 3g.40gb", None),
    ],
)
def test_cards_by_their_drivers_names(name, bandwidth):
    assert cards.identify(name, GIB).bandwidth == bandwidth


def test_described_cards():
    found = cards.described("2 x rtx4060ti 8GB + A100 80GB, 32GB 1.2TB/s 100 TFLOPS x2")
    assert [round(card.memory_bytes / GIB) for card in found] == [8, 8, 79, 32, 32]
    assert [card.bandwidth for card in found] == [288, 288, 2039, 1200, 1200]
    for text in ("RTX 4091", "0xH100", "999xH100", "", "24GB", "H100 +"):
        with pytest.raises(BadInput):
            cards.described(text)
