"""A trial's reason is stored, so it holds no prompt and no answer."""

from unittest.mock import MagicMock

import pytest

from tuner.core.outcome import Status, TrialFailed
from tuner.ollama.errors import error_for
from tuner.ollama.log.history import read_history
from tuner.servers.failures import trial_failure
from tuner.servers.loader import Loader

TEXT = "Zoe owes 612"
STOPPED = "model runner has unexpectedly stopped"
LOGGED = [
    f'level=WARN source=cohere.go:276 msg="cohere action parsing failed" action="{TEXT}"',
    f'level=ERROR source=harmonyparser.go:221 msg="missing role in header" header="{TEXT}"',
    f"srv  send_error: task id = 3, error: Invalid diff: '{TEXT}' not found",
    f"common_chat_peg_parse: unparsed peg-native output: Dear all,\nthe payment failed, as {TEXT}",
]


@pytest.mark.parametrize(
    ("start", "rest"),
    [
        ("error parsing tool call", f": raw='{TEXT}', err=invalid character 'Z'"),
        ("invalid argument format", f": {TEXT}"),
        ("failed to parse function call", f' "{TEXT}": bad'),
        ("llama-server returned invalid tool call arguments for", f' "{TEXT}": bad'),
        ("tool", f" '{TEXT}' not found"),
        ("XML syntax error on line 1", f": element <{TEXT}> closed by </function>"),
        ("Unexpected empty grammar stack after accepting piece", f": {TEXT} (7)"),
        ("JSON schema conversion failed", f":\n{TEXT}"),
    ],
)
@pytest.mark.parametrize("form", ["%s", '{"error":{"code":500,"message":"%s"}}'])
def test_an_error_keeps_only_its_own_first_words(start, rest, form):
    assert str(trial_failure(error_for(form % (start + rest)))) == start


def test_a_known_cause_is_kept_and_an_answer_names_none():
    crash = trial_failure(error_for(f"{STOPPED}: {TEXT} CUDA error: out of memory"))
    assert str(crash) == f"{STOPPED}: CUDA error, out of memory"
    assert crash.status is Status.OUT_OF_MEMORY
    quoted = trial_failure(error_for("error parsing tool call: raw='out of memory'"))
    assert quoted.status is Status.CRASHED


def reason(log, load_error=None, **options):
    """Of a load that fails with this error, or else of the first request."""
    endpoint = MagicMock()
    endpoint.history.return_value = read_history(log)
    endpoint.client.ask.side_effect = load_error
    loader = Loader(endpoint, MagicMock(), MagicMock(), **options)
    loader._read_back = MagicMock()
    with pytest.raises(TrialFailed) as failed, loader.recovering(lambda: None):
        loader.load({}, loader.begin({}), {"model": "trial"}, {})
        raise error_for(STOPPED)
    return str(failed.value)


@pytest.mark.parametrize("log", LOGGED)
def test_the_log_is_not_quoted_once_it_may_hold_a_text(log):
    assert reason(log) == STOPPED
    assert reason(log, error_for(STOPPED), has_other_clients=True) == STOPPED


def test_a_crash_in_the_log_keeps_its_place():
    said = reason("/src/ggml-cpu.c:1270: GGML_ASSERT(n > 0) failed")
    assert said == f"{STOPPED} (the log says: ggml-cpu.c:1270, GGML_ASSERT)"


def test_a_failed_load_keeps_all_its_words():
    log = "llama_model_load: error loading model: unknown model architecture: 'new'"
    assert reason(log, error_for("terminated: why")) == f"terminated: why (the log says: {log})"
