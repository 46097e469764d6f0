"""Whether a configuration writes sense at all, which takes no log-probabilities to see.

Any working language model can go on counting, and can finish a sentence that it has just read
twice. Each exercise follows most of the user's longest prompt, because broken kernels often fail
only on long batches. Its answer takes several steps, so it passes through a drafter too.
"""

from dataclasses import dataclass

from tuner.core.profile import WorkloadProfile
from tuner.core.values import Config
from tuner.ollama.errors import BrokeOff
from tuner.quality.at_once import at_once
from tuner.servers.protocol import Server
from tuner.servers.raw import raw_request

_ANSWER_TOKENS = 12
_PROMPT_SHARE = 0.7  # The rest of the prompt's room is for the exercise.


@dataclass(frozen=True)
class _Exercise:
    what: str
    start: str
    end: str


_FOX, _MET = "Line: the red fox", " met seven green owls near a lake"
_EXERCISES = (
    _Exercise("finish a sentence", f"{_FOX}{_MET}.\n{_FOX}{_MET}.\n{_FOX}", _MET),
    # A model can copy even with its vocabulary shuffled, but it can't count.
    _Exercise("count", "Counting to twenty: 1, 2, 3, 4, 5,", " 6, 7, 8"),
)


def why_nonsense(
    server: Server,
    profile: WorkloadProfile,
    baseline: Config,
    config: Config,
    baseline_server: Server | None = None,
) -> str:
    """An exercise that the baseline fails too shows no difference, and so doesn't count."""
    failed = [each for each in _EXERCISES if not _solves(server, profile, config, each)]
    for exercise in failed:
        if _solves(baseline_server or server, profile, baseline, exercise):
            return f"it writes nonsense: unlike your own settings, it can't {exercise.what}"
    return ""


def _solves(server: Server, profile: WorkloadProfile, config: Config, exercise: _Exercise) -> bool:
    """For all clients at once, so that every slot is used."""
    text = server.workload.longest.text
    if profile.outgrows:  # No token is shorter than a byte.
        text = text.encode()[: profile.context_floor].decode(errors="ignore")
    prompt = f"{text[: int(len(text) * _PROMPT_SHARE)]}\n\n{exercise.start}"
    seconds = 10 * profile.call_seconds * profile.clients + 60
    with server.load(config, fresh=False) as loaded:
        body = raw_request(server, loaded, prompt, num_predict=_ANSWER_TOKENS, stop=[])

        client = server.client
        send = client.generate if profile.clients == 1 else client.generate_once

        def solves(_: int) -> bool:
            try:
                return "".join(send(body, seconds).pieces).startswith(exercise.end)
            except BrokeOff:
                return False

        return all(at_once(client, solves, range(profile.clients)))
