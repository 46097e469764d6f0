from pathlib import Path

import pytest

import tuner
from tests.support import derived, real
from tests.support.real import cli, cli_json
from tuner.quality.drift import DriftMeter
from tuner.quality.sanity import why_nonsense

pytestmark = pytest.mark.quiet
POSITIONS = 24


@pytest.mark.slow
def test_drift_orders_variants_and_caches_by_their_loss(trial_runner_for):
    changes = [
        {"flash_attention": False},
        {"flash_attention": True, "kv_cache_type": "q8_0"},
        {"quantization": "q8_0"},
        {"quantization": "q4_K_M"},
        {"flash_attention": True, "kv_cache_type": "q4_0"},
    ]
    with trial_runner_for("whole:f16", prompts=[real.SHORT_PROMPT]) as trial_runner:
        meter = DriftMeter(trial_runner.server, trial_runner.baseline, trial_runner.profile)
        drifts = [
            meter.measure(trial_runner.baseline | c, POSITIONS).mean_kl for c in [*changes, {}]
        ]
    itself = drifts.pop()
    assert itself < 0.001
    if real.runs_llama_server():  # it rotates a quantized cache, which then loses less
        drifts[3:] = sorted(drifts[3:])
    assert drifts == sorted(drifts)
    assert drifts[0] < 0.001 < drifts[2] < 0.01 < drifts[3]


@pytest.mark.parametrize(
    ("model", "version", "think"),
    [pytest.param("briefed", "0.12.11", None, marks=pytest.mark.older), ("thinking", None, True)],
)
def test_drift_with_system_text_and_messages_and_with_thinking(
    trial_runner_for, model, version, think
):
    with trial_runner_for(model, version, think=think) as trial_runner:
        meter = DriftMeter(trial_runner.server, trial_runner.baseline, trial_runner.profile)
        assert meter.measure(trial_runner.baseline, 16).mean_kl < 0.001
        lossy = meter.measure(trial_runner.baseline | {"quantization": "q4_K_M"}, 16)
    assert len(lossy.divergences) >= 14
    assert lossy.mean_kl > 0.01


def test_damaged_weights_drift_far_and_nonsense_is_seen_without_drift(trial_runner_for):
    shuffled = str(derived.with_shuffled_embeddings(real.whole_gguf(), Path("shuffled.gguf")))
    zeroed = str(derived.with_zeroed_layer(real.whole_gguf(), Path("zeroed.gguf")))
    with trial_runner_for("whole:f16", prompts=[real.SHORT_PROMPT]) as runner:
        server, baseline = runner.server, runner.baseline
        meter, drifts, nonsense = DriftMeter(server, baseline, runner.profile), {}, {}
        for weights in ("q8_0", zeroed, shuffled):
            server.variants.admit(weights)
            config = baseline | {"quantization": weights}
            drifts[weights] = meter.measure(config, POSITIONS)
            nonsense[weights] = why_nonsense(server, runner.profile, baseline, config)
    assert drifts["q8_0"].mean_kl < 0.01 < drifts[zeroed].mean_kl < drifts[shuffled].mean_kl
    assert drifts[shuffled].is_nonsense
    assert nonsense[shuffled] and not nonsense["q8_0"]


def test_the_text_of_a_thinking_model_keeps_its_control_tokens(trial_runner_for):
    with trial_runner_for("channelled", think=True) as runner:
        meter = DriftMeter(runner.server, runner.baseline, runner.profile)
        drift = meter.measure(runner.baseline, 16)
    (text,) = meter._texts
    assert all("<|im_start|>analysis\n<think>" in text.whole[:cut] for _, cut in meter._places)
    assert len(drift.divergences) >= 14 and drift.mean_kl < 0.001


def faster_but_lossy(version=None):
    """The baseline reads its prompt in tiny batches, so the one trial is surely faster."""
    Path("space.yaml").write_text("num_batch: 64\nquantization: q4_K_M\n")
    return [
        *("--model", "slow", "--prompt", real.PROMPT, "--answer-tokens", 8),
        *("--space", "space.yaml", "--ollama", real.program(version)),
    ]


@pytest.mark.slow
def test_a_lossy_change_is_refused_until_a_changed_limit_admits_it(models):
    refused = cli_json(*faster_but_lossy(), idle=True)
    assert (refused["verdict"], refused["trials"][1]["outcome"]) == ("no-gain", "drifted")
    (entry,) = refused["refused"]
    assert [offer["accepted_by"] for offer in refused["offers"]] == [entry["admitted_by"]]
    assert f"same command with {entry['admitted_by']}" in " ".join(cli("show").stdout.split())

    admitted = cli_json(*faster_but_lossy(), *entry["admitted_by"].split(), idle=True)
    assert (admitted["study"], len(admitted["trials"])) == (
        refused["study"],
        len(refused["trials"]),
    )
    assert (admitted["verdict"], admitted["winner"]["trial"]) == ("faster", 1)
    assert admitted["winner"]["drift"] > 0.01

    check = ("--max-drift", "off", "--check")
    failed = cli_json(*faster_but_lossy(), *check, "cat >> answers.txt; exit 3", idle=True)
    assert (failed["verdict"], failed["trials"][1]["outcome"]) == ("no-gain", "failed-check")
    assert len(Path("answers.txt").read_text().split()) > 10
    assert "can't run" in cli(*faster_but_lossy(), *check, "no-such-check", status=2).stderr


@pytest.mark.older
@pytest.mark.slow
def test_an_ollama_without_log_probabilities_lets_no_lossy_change_win(models):
    Path("space.yaml").write_text("num_batch: 64\nquantization: q8_0\n")
    result = tuner.tune(
        model="slow",
        prompt=real.PROMPT,
        answer_tokens=8,
        space="space.yaml",
        ollama=real.program("0.5.12"),
    )
    assert isinstance(result, tuner.Result)
    assert (result.verdict, result.trials[1].outcome) == ("no-gain", "unguarded")
    assert [entry.admitted_by for entry in result.refused] == ["--max-drift off"]
