"""The estimates against published figures, and against real Ollama's log."""

import json
import re
from functools import cache

import numpy as np
import pytest

from benchmarks.gpu import accuracy, prices, runs
from tests import recorded
from tuner.core.deadline import Deadline
from tuner.core.sizing import LLAMA_RUNNER, MIB, OLLAMA_ENGINE
from tuner.estimate import cards, configs, weights
from tuner.estimate.memory import Settings, cache_by_layer, compute_bytes
from tuner.estimate.models import MODELS
from tuner.estimate.placement import PlacementRequest, place
from tuner.estimate.speed import prices as shipped
from tuner.estimate.speed import seconds, speed, spread
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess
from tuner.ollama.store import Store
from tuner.servers.read_back_gpus import sized


def placed(model, quantization, gpus, settings, request=None):
    shape = MODELS[model]
    sizes = weights.from_shape(shape, quantization)
    return place(shape, sizes, settings, cards.described(gpus), request)


@cache
def published_runs(phase, make):
    found = (run for run in runs.published() if run.phase == phase)
    return [run for run in found if run.placement.shares[0].card.make == make]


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
    described = configs.from_config(json.loads((thin_weights / "config.json").read_text()))
    assert shape == described
    assert exact.total == pytest.approx(model.weights.size, rel=0.01)
    assert weights.from_shape(shape, "f16").total == pytest.approx(exact.total, rel=0.01)


def test_published_file_sizes():
    assert max(map(abs, accuracy.size_errors())) < 0.03


def test_all_that_published_loads_put_on_the_gpus():
    errors = accuracy.load_errors()
    assert len(errors) == 4
    assert max(map(abs, errors.values())) < 0.05


@pytest.mark.parametrize(
    ("log", "gpus", "settings"),
    [
        ("vulkan", "2GB 100GB/s 1TFLOPS", Settings(4096)),
        # Its devices lack flash attention.
        (
            "two-devices-one-used",
            "2GB 100GB/s 1TFLOPS",
            Settings(8192, 1024, flash_attention=False),
        ),
    ],
)
def test_all_that_recorded_loads_put_on_the_gpus(log, gpus, settings):
    pattern = r"(?:Vulkan0|RPC\d\S+) \w+ buffer size = +([\d.]+) MiB"
    logged = sum(map(float, re.findall(pattern, recorded.log(f"0.32.15/{log}"))))
    placement = placed("smollm2:135m", "f16", gpus, settings, PlacementRequest(spread=True))
    assert sum(share.bytes for share in placement.shares) / MIB == pytest.approx(logged, rel=0.05)


def test_two_devices_that_cannot_overlap_batches_need_no_copies():
    """RPC devices can't, and real cards do. The estimate is for cards, and here it is too high."""
    log, settings = recorded.log("0.32.15/two-devices"), Settings(8192, 1024, flash_attention=False)
    buffers = re.findall(r"RPC\d\S+ compute buffer size = +([\d.]+) MiB", log)
    alone, overlapping = (compute_bytes(MODELS["smollm2:135m"], settings, n) / MIB for n in (1, 2))
    assert list(map(float, buffers)) == pytest.approx([alone, alone], rel=0.05)
    assert overlapping > alone


@pytest.mark.parametrize(("phase", "target"), [("answer", 0.1), ("prompt", 0.35)])
def test_speed_on_a_gpu_type_that_the_fit_has_not_seen(phase, target):
    found = [run for run in published_runs(phase, "nvidia") if run.year == 2024]
    ratios = prices.Fitter(found).held_out([run.placement.shares[0].card.name for run in found])
    assert np.median(prices.errors(ratios)) <= target


@pytest.mark.parametrize("phase", ["answer", "prompt"])
@pytest.mark.parametrize("make", ["nvidia", "apple"])
def test_the_shipped_prices_and_ranges_suit_published_runs(phase, make):
    found = published_runs(phase, make)
    ratios = np.array([run.rate * seconds(run.work(), shipped(phase)) for run in found])
    stated = spread(found[0].placement, phase)
    assert stated.kind == make
    assert np.mean((stated.low <= ratios) & (ratios <= stated.high)) > 0.6
    assert np.median(ratios) == pytest.approx(1, abs=0.2)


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
