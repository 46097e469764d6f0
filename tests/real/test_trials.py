"""What makes a trial count, on real Ollama."""

import re
import threading
from unittest import mock

import pytest

from tests.support import real
from tuner.core.config import key
from tuner.core.outcome import Status
from tuner.hardware import cpu
from tuner.measure.traffic import Traffic


@pytest.mark.parametrize("version", ["0.5.12", "0.12.11", real.NEWEST])
def test_settings_are_read_back_and_neither_a_cut_prompt_nor_an_ignored_one_counts(
    bench_for, version
):
    with bench_for(version=version) as bench:
        asked = {"num_ctx": 1024, "num_batch": 64, "num_thread": 1}
        outcome = bench(bench.baseline | asked)
        assert outcome.status is Status.MEASURED
        assert asked.items() <= outcome.effective.items()
        assert outcome.sample.timings[0].prompt_tokens > bench.job.prompt_tokens[0]
        assert outcome.memory.model_bytes > 20e6

        cut = bench(bench.baseline | {"num_ctx": 64})
        assert (cut.status, cut.seconds) == (Status.TRUNCATED, None)
        ignored = bench(bench.baseline | {"kv_cache_type": "q8_0", "flash_attention": False})
        assert (ignored.status, ignored.ignored) == (Status.IGNORED, ["kv_cache_type"])
        twin = bench(bench.baseline | asked, known={key(outcome.effective): 1})
        assert twin.status in (Status.DUPLICATE, Status.MEASURED if version == "0.5.12" else None)


def test_a_repeated_prompt_is_not_served_from_the_cache(bench_for):
    with bench_for() as bench:
        bench.traffic = Traffic(bench.rig, bench.job, fewest_requests=2)
        rig, length = bench.rig, bench.job.prompt_tokens[0]
        rig.settings = rig.settings | {"OLLAMA_DEBUG": "1"}

        def reused():
            return list(map(int, re.findall(r"loading cache slot.* used=(\d+)", rig.server.log())))

        assert bench(bench.baseline).status is Status.MEASURED
        assert len(reused()) >= 3
        assert max(reused()) < length / 10
        for _ in range(2):  # as a plain loop would
            rig.server.client.ask(rig.request(rig.loaded, real.PROMPT, num_predict=1))
        assert reused()[-1] >= length - 1


def test_an_answer_that_stops_at_once_is_not_a_fast_one(bench_for):
    with bench_for("terse") as bench:
        outcome = bench(bench.baseline)
    assert (outcome.status, outcome.seconds) == (Status.STOPPED_EARLY, None)


def test_a_sample_on_a_busy_machine_is_retaken_and_then_marked(bench_for, busy_machine):
    with bench_for("single") as bench, busy_machine():
        outcome = bench(bench.baseline)
    assert outcome.sample.noisy
    assert len(outcome.retaken) == 2


def test_a_hang_and_a_crash_each_cost_one_trial(bench_for):
    with bench_for(prompts=[real.PROMPT * 10]) as bench:
        server = bench.rig.server
        ollama = server.processes()[0]
        stalled = bench.baseline | {"num_thread": 16 * cpu.threads()}
        assert bench(stalled, give_up_after=bench.job.call_seconds).status is Status.TOO_SLOW
        assert not ollama.is_running()

        def call_and_die(*arguments):
            threading.Timer(0.3, server.processes()[-1].kill).start()
            return Traffic.call(bench.traffic, *arguments)

        with mock.patch.object(bench.traffic, "call", call_and_die):
            crashed = bench(bench.baseline)
        assert crashed.status in (Status.CRASHED, Status.OUT_OF_MEMORY)
        assert bench(bench.baseline).status is Status.MEASURED


def test_a_baseline_that_cuts_the_prompt_gets_enough_context(bench_for):
    with bench_for("cramped") as bench:
        assert bench.baseline["num_ctx"] > 1.5 * bench.job.prompt_tokens[0] > 1.5 * 64


def test_the_private_server_gets_no_stray_variable(bench_for, monkeypatch):
    monkeypatch.setenv("OLLAMA_NUM_PARALLEL", "2")
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    with bench_for() as bench:
        variables = bench.rig.server.processes()[0].environ()
        assert bench.rig.loaded.effective["num_parallel"] == 2
        blobs = (bench.rig.server.store / "blobs").iterdir()
        assert sum(blob.lstat().st_size for blob in blobs) < 1e5
    assert "LLAMA_ARG_THREADS" not in variables
