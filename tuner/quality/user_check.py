"""A configuration's whole answers, and the user's own test of them."""

import json

from tuner.core.errors import BadInput
from tuner.core.profile import WorkloadProfile
from tuner.core.values import Config
from tuner.ollama.errors import BrokeOff
from tuner.servers.protocol import Server
from tuner.system.processes import run_guarded

CHECK_SECONDS = 600
_CANNOT_RUN = (126, 127, 9009)  # what sh and cmd.exe give for a command that they can't start


def answers(server: Server, profile: WorkloadProfile, config: Config) -> list[str]:
    """Greedy, so that a difference is the configuration's doing and not the dice's."""
    found = []
    with server.load(config, fresh=False) as loaded:
        for place, request in enumerate(server.workload.requests):
            room = (loaded.context or profile.context_floor) - profile.prompt_tokens[place] - 1
            tokens = min(max(4 * profile.answer_length(place), 256), max(room, 1))
            body = server.request(loaded, request, temperature=0, num_predict=tokens)
            seconds = 10 * profile.call_seconds * max(tokens / profile.answer_tokens, 1) + 60
            try:
                reply = server.client.generate(body, seconds)
                vectors = reply.last.get("embeddings")
                found.append(json.dumps(vectors) if vectors else "".join(reply.pieces))
            except BrokeOff as broken:
                found.append("".join(broken.pieces))
    return found


def run_check(command: str, server: Server, profile: WorkloadProfile, config: Config) -> str:
    """Why the answers fail, or nothing. The command's output may quote them, so it isn't kept."""
    for text in answers(server, profile, config):
        status, said = run_guarded([command], text.encode(), server.deadline.cap(CHECK_SECONDS))
        if status is None:
            server.deadline.cap()
            return f"your check didn't end within {CHECK_SECONDS} s"
        if status in _CANNOT_RUN:
            raise BadInput(
                f"The shell can't run your check: {said.strip()[-200:]}\nCorrect --check."
            )
        if status:
            return f"your check ended with status {status}"
    return ""
