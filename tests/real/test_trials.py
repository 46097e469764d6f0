"""What makes a trial count, on real Ollama."""

import threading
from pathlib import Path
from unittest import mock

import pytest

from tests.support import derived, real
from tests.support.forked import left_running
from tuner.commands.steps.derive_space import derive_space
from tuner.commands.steps.server_setup import ALWAYS_KNOWN, private_ollama
from tuner.core.deadline import Deadline
from tuner.core.outcome import Status
from tuner.core.progress import Progress
from tuner.core.sizing import LLAMA_SERVER
from tuner.hardware import cpu
from tuner.knobs.config import key
from tuner.measure.calibration import calibrate
from tuner.measure.traffic import Traffic
from tuner.ollama.capabilities import usual_engine
from tuner.ollama.model import Layer, Model, Name
from tuner.ollama.store import Store
from tuner.workload.bodies import request_from
from tuner.workload.reading import load_workload


@pytest.mark.parametrize("version", real.RELEASES)
@pytest.mark.quiet
def test_settings_are_read_back_and_neither_a_cut_prompt_nor_an_ignored_one_counts(
    trial_runner_for, version
):
    with trial_runner_for(version=version) as trial_runner:
        asked = {"num_ctx": 1024, "num_batch": 64, "num_thread": 1}
        outcome = trial_runner(trial_runner.baseline | asked)
        assert outcome.status is Status.MEASURED
        assert asked.items() <= outcome.effective.items()
        assert outcome.sample.timings[0].prompt_tokens > trial_runner.profile.prompt_tokens[0]
        assert outcome.memory.model_bytes > 20e6

        cut = trial_runner(trial_runner.baseline | {"num_ctx": 64})
        assert (cut.status, cut.seconds) == (Status.TRUNCATED, None)
        ignored = trial_runner(
            trial_runner.baseline | {"kv_cache_type": "q8_0", "flash_attention": False}
        )
        if usual_engine(trial_runner.server.version) == LLAMA_SERVER:
            assert (ignored.status, "requires flash_attn" in ignored.reason) == (
                Status.CRASHED,
                True,
            )
        else:
            assert (ignored.status, ignored.ignored) == (Status.IGNORED, ["kv_cache_type"])
        twin = trial_runner(trial_runner.baseline | asked, known={key(outcome.effective): 1})
        assert twin.status in (Status.DUPLICATE, Status.MEASURED if version == "0.5.12" else None)


@pytest.mark.quiet
def test_a_repeated_prompt_is_not_served_from_the_cache(trial_runner_for):
    with trial_runner_for() as trial_runner:
        trial_runner.traffic = Traffic(trial_runner.server, trial_runner.profile, min_requests=2)
        server, length = trial_runner.server, trial_runner.profile.prompt_tokens[0]
        server.settings = server.settings | {"OLLAMA_DEBUG": "1"}

        def reused():
            return [cached for cached, _ in real.tokens_read(server.process.log())]

        assert trial_runner(trial_runner.baseline).status is Status.MEASURED
        assert len(reused()) >= 3
        assert max(reused()) < length / 10
        for _ in range(2):  # as a plain loop would
            server.client.ask(server.request(server.loaded, real.PROMPT, num_predict=1))
        assert reused()[-1] >= length - 1


@pytest.mark.quiet
def test_an_answer_that_stops_at_once_is_not_a_fast_one(trial_runner_for):
    with trial_runner_for("terse") as trial_runner:
        outcome = trial_runner(trial_runner.baseline)
    assert (outcome.status, outcome.seconds) == (Status.STOPPED_EARLY, None)


@pytest.mark.quiet
def test_a_sample_on_a_busy_machine_is_retaken_and_then_marked(trial_runner_for, busy_machine):
    """In a short call, the allowance for clock ticks can make the load pass for a steady one."""
    with trial_runner_for("single", prompts=[real.PROMPT * 8]) as trial_runner, busy_machine():
        outcome = trial_runner(trial_runner.baseline)
    assert outcome.sample, outcome.reason
    assert outcome.sample.noisy
    assert len(outcome.retaken) == 2


@pytest.mark.quiet
@pytest.mark.slow
def test_a_hang_and_a_crash_each_cost_one_trial(trial_runner_for):
    with trial_runner_for(prompts=[real.PROMPT * 10]) as trial_runner:
        server = trial_runner.server.process
        assert len(left_running(server.home, 0)) >= 3  # the guardian, the server and its runner
        stalled = trial_runner.baseline | {"num_thread": 16 * cpu.threads()}
        assert (
            trial_runner(stalled, give_up_after=trial_runner.profile.call_seconds).status
            is Status.TOO_SLOW
        )
        assert left_running(server.home, 0) == []

        def call_and_die(*arguments, **keywords):
            threading.Timer(0.3, server.processes()[-1].kill).start()
            return Traffic.call(trial_runner.traffic, *arguments, **keywords)

        with mock.patch.object(trial_runner.traffic, "call", call_and_die):
            crashed = trial_runner(trial_runner.baseline)
        assert crashed.status in (Status.CRASHED, Status.OUT_OF_MEMORY)
        assert trial_runner(trial_runner.baseline).status is Status.MEASURED


def test_a_baseline_that_cuts_the_prompt_gets_enough_context(trial_runner_for):
    with trial_runner_for("cramped") as trial_runner:
        assert (
            trial_runner.baseline["num_ctx"]
            > 1.5 * trial_runner.profile.prompt_tokens[0]
            > 1.5 * 64
        )


def test_the_private_server_gets_the_users_environment_less_what_must_differ(
    trial_runner_for, monkeypatch
):
    kept = dict.fromkeys(["OMP_WAIT_POLICY", "VK_LOADER_DEBUG", "NCCL_DEBUG", "OLLAMA_LATER"], "x")
    settings = {"OLLAMA_NUM_PARALLEL": "2", "LLAMA_ARG_CACHE_RAM": "64", "JETSON_JETPACK": "6"}
    settings |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "HSA_OVERRIDE_GFX_VERSION_0": "11.0.0"}
    withheld = {"OLLAMA_DEBUG": "1", "OLLAMA_DEBUG_LOG_REQUESTS": "1", "OLLAMA_API_KEY": "key"}
    for name, value in (kept | settings | withheld).items():
        monkeypatch.setenv(name, value)
    with trial_runner_for() as trial_runner:
        variables = trial_runner.server.processes()[0].environ()
        assert (
            trial_runner.server.loaded.effective["num_parallel"],
            trial_runner.server.settings,
        ) == (
            2,
            settings,
        )
        blobs = (trial_runner.server.process.store / "blobs").iterdir()
        assert sum(blob.lstat().st_size for blob in blobs) < 1e5
        scratch = trial_runner.server.process.home.parent
    assert variables.items() >= (kept | settings).items()
    assert not variables.keys() & withheld.keys()
    assert Path(variables["HOME"]).is_relative_to(scratch)
    for cache in ("CUDA_CACHE_PATH", "XDG_CACHE_HOME"):
        assert not Path(variables[cache]).is_relative_to(scratch)


@pytest.mark.quiet
def test_hopeless_threads_are_cut_short_though_they_stall_the_load(trial_runner_for):
    with trial_runner_for("whole:f16") as trial_runner:
        assert trial_runner(trial_runner.baseline).status is Status.MEASURED
        outcome = trial_runner(
            trial_runner.baseline | {"num_thread": 32 * cpu.threads()}, give_up_after=1
        )
        engine = usual_engine(trial_runner.server.version)
    assert (outcome.status, outcome.gave_up_after) == (Status.TOO_SLOW, 1)
    assert ("no first token" in outcome.reason) == (engine == LLAMA_SERVER)


@pytest.mark.quiet
def test_a_thinking_model_with_a_format_counts_its_prompt_and_its_thoughts(trial_runner_for):
    schema = {"format": {"type": "array", "items": {"type": "integer"}, "maxItems": 3}}
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    given = [request_from(schema | {"messages": messages}, "test")]
    with trial_runner_for("pondering", given=given, think=True, answer_tokens=None) as trial_runner:
        body = trial_runner.server.request(trial_runner.server.loaded, given[0], num_predict=200)
        reply = trial_runner.server.client.generate(body, 60)
        assert reply.asked_twice
        assert reply.last["prompt_eval_count"] > trial_runner.profile.prompt_tokens[0] + 8
        assert trial_runner.profile.answer_tokens > reply.last["eval_count"] + 8
        for whole in (False, True):
            assert trial_runner(trial_runner.baseline, whole_answer=whole).status is Status.MEASURED


def test_a_vision_model_is_offered_no_context_that_ollama_would_raise(
    ollama, thin_gguf, tmp_path, monkeypatch
):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    weights = Layer.of_file("model", derived.claiming_vision(thin_gguf(), tmp_path / "seeing.gguf"))
    Store(tmp_path / "store").link(Name.parse("seeing"), Model("", {}, [weights]))
    workload = load_workload(real.PROMPT, [], {}, None, 8)
    with private_ollama(ollama, "seeing", workload, Progress(), Deadline()) as setup:
        found = calibrate(setup.server, setup.server.own_config([*ALWAYS_KNOWN]), 0, Progress())
        space, _ = derive_space(setup, {"num_ctx": "auto"}, found, True)
        with setup.server.load(found.baseline | {"num_ctx": 1024}) as loaded:
            assert space.choices["num_ctx"] == [None, loaded.context] == [None, 2048]
