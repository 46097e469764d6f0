"""Hashes name stored studies, and a stored job lists its requests in order. Neither may change."""

import json
from pathlib import Path

import pytest

from tuner.storage import format_1, schema
from tuner.study.records import Texts
from tuner.workload.reading import load_workload

CHAT = [
    {"role": "user", "content": "Café?"},
    {"role": "assistant", "content": "Oui."},
    {"role": "User", "content": "Why?"},
]
SCHEMA = {"type": "object", "properties": {"é": {"type": "integer"}}}
LINES = {
    "plain": {"prompt": "Café?", "model": "any", "system": "", "format": "", "options": {}},
    "system": {"prompt": "Why?", "system": "Be brief."},
    "chat": {"messages": CHAT},
    "chat with system": {"messages": CHAT, "system": "Be brief."},
    "chat of one": {"messages": CHAT[:1]},
    "format": {"prompt": "Why?", "format": "JSON", "think": "off"},
    "schema": {"messages": CHAT, "format": SCHEMA, "think": "High"},
    "options": {"prompt": "Why?", "options": {"Temperature": 0.0, "seed": "1k", "stop": ["\n"]}},
    "null options": {"prompt": "Why?", "options": {"seed": None}},
    "weight": {"prompt": "Café?", "weight": 3},
}
HASHES = {
    "plain": "6897c8a929a72703abd2c3bec082a85da6330243988d3fa594259895403808e2",
    "system": "017f402b8125c795a14fea2492974931d160a8b3d6bf92211b044b0eaae89f6c",
    "chat": "b5f27b42b9ccd1fc6c208fc39c79c0e1147f88dd0ca3ef603f14ad61fd5b7a46",
    "chat with system": "bdf35ad9a1cc1512c65e0ebee27dec107aada89ec4d56451e62c973d8dc08460",
    "chat of one": "8758fc7efe94fc99ac8fed8636fdab27f25eab9d29d0a9dc414f326ba132178d",
    "format": "4ebed064978177fe520f87e653e7c148a1ababa994020713450de14fe14a6d54",
    "schema": "4dc1518f4ba6456579f266b169e12ae4bcd0f543c4b00a62ac86c50a8ff91935",
    "options": "e555062ab7a76a4e581210b4d079d5270ce14f87d1c7343bea704082bd64620b",
    "null options": "d48ca4192dfb7f000a5f8e1bb1e998437acda981e9f537e82320b6f0440142d1",
    "weight": "6897c8a929a72703abd2c3bec082a85da6330243988d3fa594259895403808e2",
}
WEIGHTED = "cda0222318e7f83c8482d782fd1e057060061408a579502f8df8aa6702702456"
SOURCES = [
    ("one.txt", "77d453517addb042c6c1ee9b27bf24821201ed90224f088bf6207ee10adb58fc", 12, 1),
    ("code", "e4a0cc7dc7faaff501329f270174ea5a83e46305acef63f093e6e102697b481b", 199, 9),
    ("calls.jsonl", "d1a8cc256bd62b7d85a8b6b6696c152af3aa9134bad9c18d4932499d4b8922ba", 196, 10),
]
TIMED = [
    "a829b7b8",
    "a4851479",
    "b37155f4",
    "cdb299a7",
    "6a2c223c",
    "4c1de3c2",
    "e36b1b47",
    "e6ef5978",
]
MIXES = [
    pytest.approx({0: 0.4773, 1: 0.4773, 2: 0.0455}, abs=1e-4),
    pytest.approx({3: 0.3, 4: 0.3, 5: 0.3, 6: 0.08, 7: 0.02}, abs=1e-4),
]


def saved(name, lines):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def sources(workload):
    return [(Path(s.source).name, s.sha256, s.characters, s.requests) for s in workload.sources()]


def several_files():
    Path("code").mkdir()
    for number in range(9):
        Path("code", f"{number}.py").write_text(f"x = {number}" + " + 1" * (number // 2))
    Path("one.txt").write_bytes("é\r\n".encode())
    files = ["one.txt", "code", saved("calls.jsonl", LINES.values())]
    return load_workload("Explain:", files, {}, None, None)


@pytest.mark.parametrize("kind", LINES)
def test_a_request_keeps_its_hash(kind):
    (request,) = load_workload(None, [saved("a.jsonl", [LINES[kind]])], {}, None, None).given
    assert request.sha256 == HASHES[kind]


def test_thoughts_in_the_history_make_it_another_request():
    thought = {"messages": [CHAT[0], CHAT[1] | {"thinking": "Hm."}, CHAT[2]]}
    (request,) = load_workload(None, [saved("a.jsonl", [thought])], {}, None, None).given
    assert request.sha256 != HASHES["chat"]


def test_an_argument_and_a_weighted_line_keep_their_sources():
    argument = load_workload("Café?", [], {"num_ctx": 512}, True, 8)
    assert sources(argument) == [("(argument)", HASHES["plain"], 5, 1)]
    weighted = load_workload(None, [saved("a.jsonl", [LINES["weight"]])], {}, None, None)
    assert sources(weighted) == [("a.jsonl", WEIGHTED, 5, 1)]


def test_several_files_keep_their_sources_and_the_order_of_their_timed_requests():
    workload = several_files()
    assert sources(workload) == SOURCES
    assert [request.sha256[:8] for request in workload.requests] == TIMED
    assert [workload.mix(confirming=side) for side in (False, True)] == MIXES


def test_kept_texts_come_back_as_they_were_from_both_formats():
    lines = [LINES[kind] for kind in ("weight", "system", "schema")]
    texts = Texts(load_workload(None, [saved("a.jsonl", lines)], {}, None, None).given, {3: ["A"]})
    source = str(Path("a.jsonl").absolute())
    plain = {"source": source, "before": [], "chat": False, "fields": {}, "weight": 1.0}
    chat = {
        "before": [["user", "Café?"], ["assistant", "Oui."]],
        "chat": True,
        "fields": {"format": SCHEMA, "think": "high"},
    }
    stored = {
        "requests": [
            plain | {"prompt": "Café?", "weight": 3.0},
            plain | {"prompt": "Why?", "before": [["system", "Be brief."]]},
            plain | {"prompt": "Why?"} | chat,
        ],
        "answers": {"3": ["A"]},
    }
    assert list(map(format_1._request, stored["requests"])) == texts.requests
    assert schema.load(Texts, json.loads(json.dumps(schema.dump(texts)))) == texts
