"""What every export says of variables that go on the whole server."""

import pytest

from tests.handover.invented import invent
from tests.support.real import cli
from tuner.core.outcome import Outcome, Status


def printed(*words):
    return " ".join(cli(*words).stdout.replace("#", " ").split())


@pytest.mark.parametrize("form", ["modelfile", "systemd", "compose", "launchd", "powershell"])
def test_a_variable_that_turns_fitting_off_is_said_to(form):
    invent({"cpu_moe_layers": 4})
    assert "LLAMA_ARG_N_CPU_MOE turns Ollama's fitting off" in printed("export", "--format", form)


@pytest.mark.parametrize(("kind", "is_said"), [("ngram-mod", True), ("ngram-simple", False)])
def test_a_variable_that_was_in_a_crash_is_not_advised_in_silence(kind, is_said):
    crash = {"speculation": kind, "num_batch": 32}, Outcome(Status.CRASHED, "failed to decode")
    invent({"speculation": "ngram-mod"}, others=[crash])
    words = "With this LLAMA_ARG_SPEC_TYPE, trial 2 (speculation ngram-mod, num_batch 32) crashed."
    assert (words in printed("show"), words in printed("export")) == (is_said, is_said)


def test_a_winner_that_does_not_think_tells_the_client_to_say_so():
    invent({"think": False})
    assert 'Send "think": false with each request' in printed("show")
    assert "'think': False" in printed("export", "--format", "python")
    assert "PARAMETER" not in printed("export")
