"""What the recorder says as it starts and as it ends."""

import os

from tuner.record.summary import Summary
from tuner.workload.known_answers import ENOUGH_REQUESTS

Step = tuple[str, list[str]]  # a sentence, and the commands that follow it


def opening(url: str, server: str, file: str, private: bool) -> list[Step]:
    settings = [
        _setting("OLLAMA_HOST", url, "ollama"),
        _setting("OPENAI_BASE_URL", f"{url}/v1", "openai"),
        _setting("ANTHROPIC_BASE_URL", url, "anthropic"),
    ]
    return [
        (f"Recording on {url}, and passing everything on to {server}.", []),
        ("Point your application at it, in its settings or in its own terminal:", settings),
        (_privacy(file, private), []),
        ("Work as usual, and then press Ctrl-C here.", []),
    ]


def closing(summary: Summary) -> list[Step]:
    steps: list[Step] = [(sentence, []) for sentence in _outcome(summary)]
    if summary.tune and summary.diagnose:
        steps.append(("To see why these calls are slow:", [summary.diagnose]))
        steps.append(("To tune for them:", [summary.tune]))
    return steps


def requests(count: int) -> str:
    return f"{count} request{'' if count == 1 else 's'}"


def _outcome(summary: Summary) -> list[str]:
    if summary.file:
        sentences = [f"Recorded {requests(summary.requests)}."]
        sentences.append(_privacy(summary.file, summary.private))
    else:
        sentences = ["Nothing was recorded, so there is no file."]
    if summary.skipped:
        sentences.append(f"Left out {requests(summary.skipped)} whose body is no JSON object.")
    if summary.file and not summary.model:
        sentences.append("No request gave a model any text, so there is nothing to tune.")
    elif summary.file and summary.requests < ENOUGH_REQUESTS:
        sentences.append(
            f"That is enough to time, but too few to show that answers stay the same. Record "
            f"{ENOUGH_REQUESTS} or more different ones for that."
        )
    if summary.requests or summary.skipped or summary.lost:
        sentences.append(f"Point your application back at {summary.host}.")
    else:
        sentences.append("Check that your application used the recorder's address.")
    return sentences


def _privacy(file: str, private: bool) -> str:
    readers = "Only you can read it." if private else "On this drive, others may read it too."
    return f"{file} holds the full text of your requests, but no headers or keys. {readers}"


def _setting(name: str, value: str, client: str) -> str:
    command = f"$env:{name} = '{value}'" if os.name == "nt" else f"export {name}={value}"
    return f"{command:<52}  # {client}"
