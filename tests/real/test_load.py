"""Workloads of several requests, and several clients, on real Ollama."""

from statistics import fmean

import pytest

from tests.support import real
from tuner.core.outcome import Status
from tuner.core.sizing import LLAMA_SERVER
from tuner.workload.bodies import request_from

pytestmark = pytest.mark.quiet
BRIEF = "You review code for a large bank, and explain every line with care. " * 4


def reused_and_read(trial_runner):
    """For each timed call, the tokens that came from the cache and those of the whole prompt."""
    trial_runner.server.settings = trial_runner.server.settings | {"OLLAMA_DEBUG": "1"}
    count = len(trial_runner(trial_runner.baseline).sample.timings)
    calls = real.tokens_read(trial_runner.server.process.log())
    after = (
        trial_runner.server.loaded.engine == LLAMA_SERVER
    )  # a short call, which times the cache's saving
    return calls[-count - after :][:count]


def test_only_a_start_that_all_requests_share_is_served_from_the_cache(trial_runner_for):
    def request(number, system):
        prompt = f"{number}: {real.SHORT_PROMPT}"
        chat = {"messages": [{"role": "user", "content": prompt}]}
        body = chat if number % 2 else {"prompt": prompt}
        return request_from(body | {"system": system}, "test")

    def requests(*systems):
        return [request(number, system) for number, system in enumerate(systems)]

    with trial_runner_for(given=requests(BRIEF, BRIEF)) as trial_runner:
        assert all(55 < used < whole - 80 for used, whole in reused_and_read(trial_runner))
    with trial_runner_for(given=requests(BRIEF, BRIEF, f"No. {BRIEF}")) as trial_runner:
        assert all(used < 10 for used, _ in reused_and_read(trial_runner))


def test_a_format_is_sent_and_its_short_answer_keeps_its_own_length(trial_runner_for):
    bodies = [{"prompt": "Is it so?", "format": {"type": "boolean"}}, {"prompt": real.SHORT_PROMPT}]
    given = [request_from(body, "test") for body in bodies]
    options = {"client_options": {"num_predict": 24}, "answer_tokens": None}
    with trial_runner_for("whole:f16", given=given, **options) as trial_runner:
        short, long = trial_runner(trial_runner.baseline).sample.timings
    assert short.answer_length < 6 < long.answer_length


def test_clients_queue_for_one_slot_and_not_for_as_many_as_they_are(trial_runner_for):
    def share_queued(outcome):
        timings = outcome.sample.timings
        return fmean(1 - t.server_answer_seconds / t.total_seconds for t in timings)

    with trial_runner_for(
        prompts=["Write a long story about a harbour."], clients=4
    ) as trial_runner:
        one = trial_runner(trial_runner.baseline)
        four = trial_runner(trial_runner.baseline | {"num_parallel": 4, "num_ctx": 1024})
    assert four.status is Status.MEASURED
    assert (four.effective["num_parallel"], four.effective["num_ctx"]) == (4, 1024)
    assert share_queued(one) > 0.7 and share_queued(one) > share_queued(four) + 0.1
