"""Trials on simulated machines."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks.gpu.scenarios import SCENARIOS, trial_runner_for
from benchmarks.gpu.virtual import Scenario, simulated
from tests.standin import LISTS, NEW, OLD
from tests.standin.runner import Runner
from tuner.core.errors import BadInput
from tuner.core.outcome import Status
from tuner.core.sizing import MIB, SPARE_BYTES
from tuner.estimate.fit import Fit
from tuner.ollama.errors import BrokeOff
from tuner.space.spec import load_spec, presets

PAIR = Scenario("pair", NEW, "qwen2.5:14b", ("q4_K_M",), 600, 100, {"num_ctx": 4096})
EDGE = Scenario("8gb", OLD, "llama3.1:8b", ("q4_K_M",), 600, 100, {"num_ctx": 32768})


@contextmanager
def trials(scenario, text="extends: default"):
    Path("space.yaml").write_text(text)
    with (
        simulated(scenario) as world,
        trial_runner_for(world, load_spec("space.yaml")) as (trial_runner, space),
    ):
        world.noise = 0

        def trial(whole_answer=False, **changes):
            return trial_runner(space.complete(changes), whole_answer=whole_answer)

        trial.trial_runner = trial_runner
        yield trial, space


def cards_used(outcome):
    assert (outcome.status, outcome.unverified) == (Status.MEASURED, []), outcome.reason
    return [share.name[-4:] for share in outcome.memory.shares]


def test_each_way_of_choosing_cards_shows_in_the_log():
    with trials(PAIR, "extends: multi-gpu") as (trial, space):
        assert cards_used(trial()) == ["4090"]
        assert cards_used(trial(main_gpu=1)) == ["3060"]
        assert cards_used(trial(gpus=space.sizing.cards[1].id)) == ["3060"]
        assert cards_used(trial(sched_spread=True)) == ["4090", "3060"]
        outcome = trial(split_mode="tensor")
        assert (len(cards_used(outcome)), outcome.effective["split_mode"]) == (2, "tensor")
        assert "row" not in space.choices["split_mode"]
        assert "does not support split buffers" in trial(split_mode="row").reason
        fast, slow = trial(tensor_split="9,1").memory.shares
        assert fast.weight_bytes > 5 * slow.weight_bytes


def test_a_split_that_ollama_overrules_does_not_count():
    for scenario in (PAIR, replace(PAIR, version=OLD)):
        with trials(scenario, "env: {LLAMA_ARG_SPLIT_MODE: [layer, row]}") as (trial, _):
            outcome = trial(**{"env.LLAMA_ARG_SPLIT_MODE": "row"})
            assert outcome.status is Status.IGNORED
            assert "ran LLAMA_ARG_SPLIT_MODE layer" in outcome.reason


def test_knobs_are_searched_only_where_they_apply(monkeypatch):
    def searched(scenario):
        with trials(scenario) as (_, space):
            return {name for name, values in space.choices.items() if len(values) > 1}

    assert "speculation" not in searched(PAIR)  # the stand-in's answers copy nothing
    monkeypatch.setattr("tuner.measure.calibration.repeated_share", lambda prompt, answer: 0.5)
    late = {"split_mode", "speculation"}
    assert searched(PAIR) >= {"gpus", "sched_spread", *late}
    assert not searched(replace(PAIR, version=OLD)) & {*late, "num_thread", "rocm_gpus"}
    assert "rocm_gpus" in searched(replace(PAIR, machine="amd-pair"))
    assert "cpu_moe_layers" in searched(SCENARIOS["8gb-experts"])


@pytest.mark.parametrize("preset", presets())
def test_every_preset_has_something_to_try(preset):
    with trials(SCENARIOS["pair-spill"], f"extends: {preset}") as (_, space):
        assert sum(map(space.can_run, space.configs())) > 5


def test_named_gpus_stay_inside_the_allocation():
    allotted = replace(
        SCENARIOS["8xh100"],
        version=NEW,
        model="llama3.1:8b",
        settings={"CUDA_VISIBLE_DEVICES": "5,6"},
    )
    with trials(allotted, 'gpus: [1, "0,1"]') as (trial, space):
        first, second = (card.id for card in space.sizing.cards)
        assert space.choices["gpus"] == [second, f"{first},{second}"]
        assert (first, second) == ("5", "6")
        assert trial(gpus=second).effective["gpus"] == second
        assert [
            device.index for device in trial.trial_runner.server.process.ollama.runner.devices
        ] == [6]
    for text, message in (("gpus: [0, 2]", "may use 0"), ("tensor_split: [3, 1]", "in quotes")):
        with pytest.raises(BadInput, match=message), trials(allotted, text):
            pass


def test_no_variable_of_a_space_reaches_a_card_outside_the_allocation():
    allotted = replace(PAIR, machine="amd-pair", settings={"HIP_VISIBLE_DEVICES": "1"})
    with trials(allotted, "env: {HIP_VISIBLE_DEVICES: [0]}") as (trial, _):
        outcome = trial(**{"env.HIP_VISIBLE_DEVICES": "0"})
    assert (outcome.status, "outside your allocation" in outcome.reason) == (
        Status.UNAVAILABLE,
        True,
    )


def test_cards_that_vulkan_finds_again_are_kept_out():
    allotted = replace(PAIR, machine="4xh100-vulkan", settings={"CUDA_VISIBLE_DEVICES": "2,3"})
    with trials(allotted) as (trial, _):
        server = trial.trial_runner.server
        assert server.settings == allotted.settings | {"OLLAMA_VULKAN": "0"}
        assert [(d.library, d.id) for d in server.loaded.devices] == [("cuda", "2"), ("cuda", "3")]


def test_vulkan_is_kept_from_all_cards_where_none_is_allotted(monkeypatch):
    with simulated(replace(PAIR, machine="4xh100-vulkan")) as world:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with trial_runner_for(world, {"env.OLLAMA_VULKAN": ["1"]}) as (trial_runner, space):
            assert trial_runner.server.loaded.devices == ()
            assert trial_runner(space.complete({})).status is Status.UNAVAILABLE


def test_a_race_stops_a_workload_of_several_prompts_at_its_bound():
    with trials(replace(PAIR, machine="cpu")) as (trial, space):
        trial_runner, world = trial.trial_runner, trial.trial_runner.server.process.world
        trial_runner.traffic._min_requests, whole = 4, trial(whole_answer=True).seconds
        started = world.now
        outcome = trial_runner(space.baseline, whole_answer=True, give_up_after=whole / 3)
        assert (outcome.status, outcome.gave_up_after) == (
            Status.TOO_SLOW,
            pytest.approx(whole / 3),
        )
        assert world.now - started < 2 * whole


def test_a_tensor_split_takes_a_quantized_cache():
    with trials(PAIR) as (trial, space):
        both = {"split_mode": "tensor", "kv_cache_type": "q8_0"}
        assert space.can_run(space.complete(both))
        assert trial(**both).effective.items() >= both.items()


def test_the_cpu_is_tried_only_beside_a_gpu_that_is_slower():
    small = replace(PAIR, model="tiny:1b")
    with trials(replace(small, machine="emulated")) as (trial, space):
        assert (space.slow_gpu, space.choices["num_gpu"]) == (True, [None, 0])
        assert len(space.choices["num_thread"]) > 1
        assert trial(num_gpu=0).seconds < trial().seconds / 3
    for scenario in (small, EDGE, SCENARIOS["8gb-experts"]):
        with trials(scenario) as (_, space):
            assert 0 not in space.choices["num_gpu"]


def test_a_batch_that_is_left_to_ollama_grows_with_the_slots():
    with trials(replace(PAIR, machine="cpu"), "num_parallel: [1, 4]\nnum_batch: auto") as (
        trial,
        _,
    ):
        assert trial(num_parallel=4).effective["num_batch"] == 1024
        assert trial(num_parallel=4, num_batch=512).effective["num_batch"] == 512


def test_saving_the_last_prompt_is_part_of_the_wait():
    with trials(replace(PAIR, prompt_tokens=3000)) as (trial, _):
        (timing,) = trial().sample.timings
        saving = trial.trial_runner.server.process.ollama.runner.saving_seconds(
            timing.prompt_tokens
        )
    outside = timing.first_token_seconds - timing.server_prompt_seconds
    assert outside == pytest.approx(saving, rel=0.1)


def test_a_call_that_ollama_says_it_served_from_its_cache_does_not_count():
    with trials(replace(PAIR, version=LISTS)) as (trial, _):
        assert trial().status is Status.MEASURED
        traffic = trial.trial_runner.traffic
        with (
            patch("tuner.workload.player.nonce", return_value=""),
            patch.object(traffic, "_min_requests", 2),
        ):
            assert trial().status is Status.CACHED


def test_experts_on_the_cpu_are_counted_from_the_buffers():
    with trials(SCENARIOS["8gb-experts"]) as (trial, _):
        automatic = trial().effective["cpu_moe_layers"]
        assert trial().memory.spilled_experts == automatic
        assert trial(cpu_moe_layers=44).effective["cpu_moe_layers"] == 44 > automatic > 20
        assert trial(cpu_moe_layers=5).status is Status.OUT_OF_MEMORY


def test_draft_tokens_and_memory_mapping():
    with trials(replace(PAIR, model="drafting:8b"), "extends: single-gpu") as (trial, _):
        drafting = trial(draft_num_predict=4, use_mmap=False)
        assert drafting.effective.items() >= {"draft_num_predict": 4, "use_mmap": False}.items()
        assert drafting.seconds < trial().seconds
        assert trial(draft_num_predict=4, speculation="ngram-mod").ignored == ["speculation"]


def test_neither_a_retake_nor_a_like_prompt_flatters_speculation():
    with trials(PAIR) as (trial, _):
        trial_runner = trial.trial_runner
        first_time = trial(speculation="ngram-mod").sample.answer_seconds
        (request,) = trial_runner.server.workload.requests
        body = trial_runner.server.request(trial_runner.server.loaded, request, num_predict=100)
        remembered = trial_runner.server.client.generate(body, 600).timing.server_answer_seconds
        assert remembered < first_time / 1.5  # or there would be no flattery to avoid

        trial_runner.server.workload.requests.append(request)
        trial_runner.profile.prompt_tokens.append(trial_runner.profile.prompt_tokens[0])
        with patch.object(trial_runner._interference, "of", return_value=1):
            outcome = trial(speculation="ngram-mod")
        assert len(outcome.retaken) == 2
        assert outcome.sample.answer_seconds == pytest.approx(first_time, rel=0.01)


def test_an_answer_that_breaks_off_after_two_noisy_samples_does_not_cost_the_trial():
    with trials(PAIR) as (trial, _):
        trial_runner, paces = trial.trial_runner, [None, None, BrokeOff("it broke off"), None]
        with (
            patch.object(trial_runner._interference, "of", return_value=1),
            patch.object(trial_runner, "_require_paces", side_effect=paces),
        ):
            outcome = trial()
    assert (outcome.status, len(outcome.retaken)) == (Status.MEASURED, 2)


def test_a_fixed_placement_must_leave_memory_to_spare():
    with trials(EDGE) as (trial, space):
        statuses = [trial(num_gpu=count).status for count in range(space.placed, 34)]
        order = [Status.MEASURED, Status.NO_HEADROOM, Status.OUT_OF_MEMORY]
        assert list(dict.fromkeys(statuses)) == order


def test_a_finalist_must_survive_a_full_context():
    def leaking(runner, device, tokens):
        return runner.buffers(device) + tokens * MIB // 4

    with trials(EDGE) as (trial, _):
        fill = trial(whole_answer=True, num_ctx=16384, num_gpu=33).sample.fill
        assert 16384 - 16 < fill.tokens < 16384
        assert fill.spare_bytes > SPARE_BYTES
        with patch.object(Runner, "taken", leaking):
            assert trial(num_ctx=15360, num_gpu=33).status is Status.MEASURED
            failed = trial(whole_answer=True, num_ctx=15360, num_gpu=33)
        assert failed.status is Status.OUT_OF_MEMORY
        assert "context full" in failed.reason


def test_an_observed_load_corrects_the_estimate():
    with trials(EDGE) as (trial, space):
        fit, lean = Fit(space.sizing, space.defaults), {"num_ctx": 8192, "num_batch": 2048}
        pinned = space.complete(lean | {"num_gpu": 33})
        (truth,), before = trial.trial_runner(pinned).memory.shares, fit.spare(pinned)
        fit.observe(space.complete(lean), trial(**lean))
        after = fit.spare(pinned)
        assert abs(after.likely - truth.spare_bytes) < abs(before.likely - truth.spare_bytes) / 4
        assert truth.spare_bytes <= after.at_most < before.at_most


def test_a_load_on_one_card_of_two_corrects_the_estimate_too():
    with trials(PAIR) as (trial, space):
        fit, outcome = Fit(space.sizing, space.defaults), trial()
        before = fit.spare(space.baseline)
        fit.observe(space.baseline, outcome)
        assert len(outcome.memory.shares) == 1
        assert fit.spare(space.baseline).at_most < before.at_most


def test_an_unknown_architecture_is_sized_from_its_file():
    with trials(replace(EDGE, machine="pair", model="novel:14b")) as (trial, space):
        assert (space.sizing.shape.architecture, space.sizing.shape.layers) == ("novel", 48)
        assert trial(num_ctx=2048).answer_limit > 0


@pytest.mark.parametrize("machine", ["apple", "8gb"])
def test_a_model_whose_shape_is_unreadable_is_tuned_without_estimates(machine):
    with (
        patch("tuner.estimate.shapes.from_gguf", return_value=None),
        trials(replace(EDGE, machine=machine, model="novel:14b")) as (trial, space),
    ):
        outcome = trial(num_ctx=2048)
        assert (space.sizing, outcome.answer_limit) == (None, None)
        assert outcome.memory.shares
        assert (len(space.choices["num_gpu"]) > 1) == (space.placed < 49)
