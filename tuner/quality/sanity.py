"""Whether a configuration writes sense at all, which takes no log-probabilities to see.

Any working language model goes on with a sentence that it has just read twice. The sentence follows
most of the user's longest prompt, because broken kernels often fail only on long batches. The
answer takes several steps, so it also passes through a drafter and through every slot.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tuner.core.profile import WorkloadProfile
from tuner.core.values import Config
from tuner.ollama.client import Reply
from tuner.ollama.errors import BrokeOff
from tuner.servers.protocol import Server
from tuner.servers.raw import raw_request

_START, _REST = "Line: the red fox", " met seven green owls near a cold lake"
_ECHO = f"\n\n{_START}{_REST}.\n{_START}{_REST}.\n{_START}"
_ANSWER_TOKENS = 16
_PROMPT_SHARE = 0.7  # The rest of the prompt's room is for the sentences.


def why_nonsense(
    server: Server,
    profile: WorkloadProfile,
    baseline: Config,
    config: Config,
    baseline_server: Server | None = None,
) -> str:
    """Gives nothing also where the baseline fails the same test, as that shows no difference."""
    if _echoes(server, profile, config) or not _echoes(
        baseline_server or server, profile, baseline
    ):
        return ""
    return "it writes nonsense: unlike your own settings, it can't repeat a sentence"


def _echoes(server: Server, profile: WorkloadProfile, config: Config) -> bool:
    text = server.workload.longest.text
    prompt = text[: int(len(text) * _PROMPT_SHARE)] + _ECHO
    seconds = 10 * profile.call_seconds * profile.clients + 60
    with server.load(config, fresh=False) as loaded:
        body = raw_request(server, loaded, prompt, num_predict=_ANSWER_TOKENS, stop=[])

        def echoes(send: Callable[[Mapping[str, Any], float], Reply]) -> bool:
            try:
                return "".join(send(body, seconds).pieces).startswith(_REST)
            except BrokeOff:
                return False

        if profile.clients == 1:
            return echoes(server.client.generate)
        with ThreadPoolExecutor(profile.clients) as pool:
            try:
                return all(list(pool.map(echoes, [server.client.generate_once] * profile.clients)))
            except KeyboardInterrupt:
                server.client.hang_up()  # The pool would otherwise wait for every answer.
                raise
