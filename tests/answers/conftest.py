"""The stand-in under a virtual clock, with answers that a test writes for it."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from benchmarks.gpu.virtual import Scenario, VirtualClient, simulated
from tests import standin
from tests.standin import ollama as standin_ollama
from tests.standin.models import MODELS

SCENE = Scenario("24gb", standin.NEW, "llama3.1:8b", ("f16", "q8_0"), 0, 0)


def right_answer(number):
    return {"order": f"no-{number}", "action": "refund"}


def tickets(count, name="tickets.jsonl", known=True, **fields):
    bodies = [
        {"prompt": f"Turn ticket {n} into JSON. " * 9, "format": "json", **fields}
        | ({"expected": right_answer(n)} if known else {})
        for n in range(1, count + 1)
    ]
    Path(name).write_text("".join(json.dumps(body) + "\n" for body in bodies))
    return name


@dataclass
class Script:
    world: object
    # It has the tickets that each model or quantization gets wrong, or a function that says so.
    wrong: dict = field(default_factory=dict)
    sent: list = field(default_factory=list)  # Each is a model, a ticket's number and the body.

    def stock(self, name, kind="q4_K_M", **more):
        standin.stock(self.world.folder / "store", name, kind, **more)

    def asked(self, model):
        return [number for name, number, _ in self.sent if name == model]

    def answer(self, runner, body):
        found = re.search(r"ticket (\d+) into", json.dumps(body))
        options = body["options"]
        if not found or body.get("raw") or options.get("temperature") or options["num_predict"] < 9:
            return None
        model = next(name for name, shape in MODELS.items() if shape == runner.model)
        number = int(found[1])
        if "temperature" in options:
            self.sent.append((model, number, body))
        wrong = self.wrong.get(f"{model} {runner.quantization}", self.wrong.get(model, ()))
        is_wrong = wrong(number, body) if callable(wrong) else number in wrong
        return json.dumps(right_answer(number) | ({"action": "cancel"} if is_wrong else {}))


@pytest.fixture
def script(monkeypatch):
    generate = VirtualClient.generate

    def scripted(client, body, seconds):
        reply = generate(client, body, seconds)
        text = made.answer(client._standin.runner, body)
        return replace(reply, pieces=[text]) if text else reply

    monkeypatch.setattr(standin_ollama, "ANSWER_TOKENS", 40)
    monkeypatch.setattr(VirtualClient, "generate", scripted)
    with simulated(SCENE) as world:
        yield (made := Script(world))
