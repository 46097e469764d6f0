"""Three invented tasks. Each request is made from its answer, so the answers are model-labelled."""

import json
import random
from pathlib import Path

COUNT = 32
_NAMES = ("Ada", "Bruno", "Chloe", "Dmitri", "Elif", "Farid", "Greta", "Hugo", "Ines", "Jonas")
_CITIES = ("Oslo", "Lisbon", "Nairobi", "Lima", "Kyoto", "Dublin", "Cairo", "Quito", "Perth")
_GOODS = ("kettle", "desk lamp", "rucksack", "monitor", "rug", "blender", "tent", "keyboard")
_WISHES = {
    "refund": (
        "The {thing} came broken. Please refund the {amount} that I paid for order {order}.",
        "I sent back the {thing} from order {order}, and want my money back: {amount}.",
    ),
    "cancel": (
        "Please cancel order {order}, the {thing} for {amount}. I no longer need it.",
        "I bought a {thing} for {amount} by mistake. Stop order {order} before it ships.",
    ),
    "track": (
        "Where is order {order}? I paid {amount} for a {thing} two weeks ago.",
        "My {thing} for {amount} has not arrived. Can you track order {order}?",
    ),
}
_REVIEWS = {
    "positive": (
        "I love this {thing}. It works perfectly.",
        "The {thing} is excellent, and it came early.",
        "A great {thing} for the price. I would buy it again.",
        "I am very happy with my new {thing}.",
    ),
    "negative": (
        "The {thing} broke on the first day. What a waste.",
        "This {thing} is terrible, and nobody answers my mail.",
        "I regret buying this {thing}. It feels cheap.",
        "The worst {thing} that I have ever owned.",
    ),
}
_TOOLS = {
    "get_weather": ("Get the weather in a city.", "city"),
    "track_order": ("Find out where an order is.", "order"),
    "call_contact": ("Phone a person.", "name"),
}


def tickets(draw: random.Random, number: int) -> dict:
    action, name = list(_WISHES)[number % 3], draw.choice(_NAMES)
    order, amount = str(draw.randrange(1000, 9999)), draw.randrange(900, 70000) / 100
    words = {"thing": draw.choice(_GOODS), "order": order, "amount": f"{amount:.2f} euros"}
    system = (
        "Turn the support ticket into JSON with these keys: name (who wrote it), order (its "
        "number), amount (a number), and action (refund, cancel or track)."
    )
    kinds = {"name": "string", "order": "string", "amount": "number"}
    fields = {key: {"type": kind} for key, kind in kinds.items()} | {"action": {"enum": [*_WISHES]}}
    return _chat(system, f"{draw.choice(_WISHES[action]).format(**words)} Thanks, {name}") | {
        "format": {"type": "object", "properties": fields, "required": [*fields]},
        "expected": {"name": name, "order": order, "amount": amount, "action": action},
    }


def reviews(draw: random.Random, number: int) -> dict:
    label = list(_REVIEWS)[number % 2]
    text = _REVIEWS[label][number // 2 % 4].format(thing=_GOODS[(number // 8 + number) % 8])
    body = _chat("Say whether the review is positive or negative. Answer with that one word.", text)
    examples = (("A fine mug.", "positive"), ("It leaks. Avoid it.", "negative"))
    body["messages"][1:1] = [
        {"role": role, "content": content}
        for pair in examples
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return body | {"expected": label}


def tools(draw: random.Random, number: int) -> dict:
    tool = list(_TOOLS)[number % 3]
    value, wordings = {
        "get_weather": (
            _CITIES[number // 3 % 9],
            ("Is it raining in {}?", "How warm is {} today?"),
        ),
        "track_order": (str(draw.randrange(1000, 9999)), ("Where is order {}?", "Track order {}.")),
        "call_contact": (_NAMES[number // 3 % 10], ("Call {}.", "Please phone {} for me.")),
    }[tool]
    offered = [
        {
            "type": "function",
            "function": {
                "name": name,
                "description": what,
                "parameters": {
                    "type": "object",
                    "properties": {key: {"type": "string"}},
                    "required": [key],
                },
            },
        }
        for name, (what, key) in _TOOLS.items()
    ]
    body = _chat("Answer by calling one tool.", wordings[number % 2].format(value))
    # Without examples, none of the small models writes a call that Ollama can parse.
    for name, said, argument in (
        ("get_weather", "Will it snow in Bern?", "Bern"),
        ("track_order", "Has order 12 shipped?", "12"),
        ("call_contact", "Ring Zoe.", "Zoe"),
    ):
        call = {"function": {"name": name, "arguments": {_TOOLS[name][1]: argument}}}
        body["messages"][-1:-1] = [
            {"role": "user", "content": said},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
    return body | {
        "tools": offered,
        "expected": {"name": tool, "arguments": {_TOOLS[tool][1]: value}},
    }


TASKS = {task.__name__: task for task in (tickets, reviews, tools)}


def write(name: str, path: Path, count: int = COUNT) -> list[dict]:
    draw = random.Random(name)
    bodies = [TASKS[name](draw, number) for number in range(count)]
    path.write_text("".join(json.dumps(body) + "\n" for body in bodies), encoding="utf-8")
    return bodies


def _chat(system: str, text: str) -> dict:
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": text}]}
