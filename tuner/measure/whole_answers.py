"""How much context the user's calls take when their answers run to the end, thoughts included."""

from tuner.core.profile import WorkloadProfile
from tuner.core.values import Config
from tuner.knobs.context import ROOM
from tuner.measure.calibration import FIRST_CALL_SECONDS, own_answer_limit
from tuner.ollama.errors import BrokeOff
from tuner.servers.protocol import Server


def longest_call(server: Server, profile: WorkloadProfile, config: Config) -> int | None:
    """In tokens. None unless the configuration's context holds each call with room to spare."""
    longest = 0
    with server.load(config, fresh=False) as loaded:
        most = int((loaded.context or 0) / ROOM)
        for place, request in enumerate(server.workload.requests):
            prompt, limit = profile.prompt_tokens[place], own_answer_limit(server, request)
            room = most - prompt
            if room < profile.answer_length(place):
                return None
            tokens = limit  # An answer may use all that the user's own limit allows.
            if not 0 < limit <= room:
                body = server.request(loaded, request, num_predict=room)
                try:
                    tokens = server.client.generate(body, FIRST_CALL_SECONDS).timing.answer_tokens
                except BrokeOff as broken:
                    tokens = len(broken.pieces)
                if tokens >= room:
                    return None
            longest = max(longest, prompt + max(tokens, profile.answer_length(place)))
    return longest
