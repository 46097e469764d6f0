import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chats import saved
from tuner.commands.diagnose import _study
from tuner.commands.options import parse_options
from tuner.core.errors import BadInput
from tuner.core.route import Route
from tuner.workload.json_values import Pool, Values
from tuner.workload.reading import load_workload
from tuner.workload.recognition import looks_of
from tuner.workload.request import Spot
from tuner.workload.request_files import RequestFile

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café?"}]
LINES = [
    {"prompt": "Why?", "system": "Be brief.", "format": "json", "think": False, "weight": 3},
    {"model": "any", "messages": CHAT, "options": {"temperature": 0}},
]


def loaded(*paths, lead=None, **options):
    return load_workload(lead, paths, options, None, None)


def test_each_line_is_sent_as_it_is():
    generate, chat = loaded(saved(LINES)).given
    assert generate.body() == {name: LINES[0][name] for name in LINES[0] if name != "weight"}
    assert chat.body() == {"messages": CHAT, "options": {"temperature": 0}}
    assert (generate.route, chat.route) == (Route.GENERATE, Route.CHAT)
    assert (generate.weight, chat.weight) == (3, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "\n\n \n"])
def test_lines_read_the_same_however_they_were_saved(encoding, newline):
    text = newline.join(json.dumps(line, ensure_ascii=False) for line in LINES)
    text = text.replace('"think": false', '"Think": "off"').replace('"user"', '"User"')
    Path("my é.JSONL").write_bytes(text.encode(encoding))
    assert loaded("my é.JSONL").sources()[0].sha256 == loaded(saved(LINES)).sources()[0].sha256


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "a",}', "not valid JSON"),
        ('{"promt": "a"}', "Did you mean prompt"),
        ('{"prompt": "a", "Prompt": "b"}', "set twice"),
        ('{"prompt": "a", "weight": 0}', "above 0"),
        ('{"prompt": "a", "weight": true}', "`weight` is a number"),
        ('{"prompt": 1}', "`prompt` takes text. Put it in quotes"),
        ('{"prompt": "a", "format": "yaml"}', '`format` is "json" or'),
        ('{"prompt": "a", "think": "hard"}', "`think` is true, false"),
        ('{"prompt": "a", "options": {"seed": "x"}}', "option seed takes a number"),
        ('{"messages": []}', "`messages` is a list like"),
        ('{"messages": ["a"]}', "a message is an object"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "role is one of"),
        ('{"messages": [{"role": "user", "content": ["a"]}]}', "`content` takes text"),
        ('{"messages": [{"role": "user", "contnet": "a"}]}', "Did you mean content"),
        ('{"messages": [{"rol": "user", "content": "a"}]}', "Did you mean role"),
        ('{"messages": [{"role": "user", "content": " "}]}', "must have some text"),
        ('{"prompt": ""}', "`prompt` is empty"),
        ('{"prompt": "a", "x": NaN}', "no number in JSON"),
        ('{"prompt": "a"\n{"prompt": "b"}', "not valid JSON: .* at line 4, column 1"),
        ('{"prompt": "a", "think": true, "seed": 1}', "`think` and `seed` belong to different"),
        ('{"input": "a"}', 'embed or to answer.*"url": "/api/embed"'),
        ('{"input": [1, 2]}', "and no tokens"),
        ('{"url": "/v1/images", "body": {"prompt": "a"}}', "takes no prompt. Give one of"),
        ('{"url": "/api/chat", "time": "t", "body": {"prompt": "a"}}', "has `messages`"),
        ('{"role": "user", "content": "a"}', "this is one message"),
        ('{"conversations": [{"from": "Ann", "value": "a"}]}', "not 'Ann'"),
        ('{"prompt": "\\ud800"}', "half of a character"),
        ('{"a":' * 100_000, "nested more than 64"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_named(line, words):
    Path("calls.jsonl").write_text('{"prompt": "fine"}\n\n' + line)
    with pytest.raises(BadInput, match=f"calls.jsonl, line 3: .*{words}"):
        loaded("calls.jsonl")


def chat(*more, **fields):
    return {"messages": [*more, USER], **fields}


def called(arguments):
    call = {"function": {"name": "rain", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", **TEXT}]


def parts(*listed):
    return {"role": "user", "content": list(listed)}


TEXT = {"content": "Will it rain?"}
USER = {"role": "user", **TEXT}
RESULT = parts({"type": "tool_result", "tool_use_id": "a", "content": "No."})
BODIES = [
    (Route.CHAT, chat()),
    (Route.CHAT, chat(think="max", truncate=False, Label={"A": None})),
    (Route.CHAT, chat(options={"a_new_one": "word"})),
    (Route.CHAT, chat(USER | {"images": ["aGk="], "thinking": "Hm.", "tool_name": "a"})),
    (Route.CHAT, {"messages": [USER, *called({"day": 1})], "tools": [{"function": {}}]}),
    (Route.GENERATE, {"prompt": "def", "suffix": "end", "raw": True, "text": "a label"}),
    (Route.OPENAI_CHAT, chat(temperature=0)),
    (Route.OPENAI_CHAT, chat(max_tokens=9)),
    (Route.OPENAI_CHAT, chat({"role": "assistant", "content": None}, response_format={"a": 1})),
    (Route.OPENAI_CHAT, chat(*called('{"day": 1}'))),
    (Route.OPENAI_CHAT, chat(parts({"type": "image_url", "image_url": {"url": "data:"}}))),
    (Route.OPENAI_COMPLETIONS, {"prompt": "Once", "max_tokens": 9}),
    (Route.OPENAI_RESPONSES, {"input": "Hi", "previous_response_id": "r"}),
    (Route.OPENAI_RESPONSES, {"input": [USER, {"type": "function_call_output", "output": "No."}]}),
    (Route.ANTHROPIC, chat(system="Be brief.", max_tokens=9)),
    (Route.ANTHROPIC, chat(system=[{"type": "text", "text": "Be brief."}])),
    (Route.ANTHROPIC, chat(tools=[{"name": "rain", "input_schema": {}}])),
    (Route.ANTHROPIC, chat(stop_sequences=["."])),
    (Route.ANTHROPIC, chat(RESULT)),
    (Route.EMBED, {"input": ["a", "b"]}),
    (Route.EMBED, {"input": "a", "truncate": False}),
    (Route.OPENAI_EMBED, {"input": "a", "encoding_format": "float"}),
]


def from_text(text, name="calls", **keywords):
    Path(name).write_text(text)
    return load_workload(None, [name], {}, None, None, **keywords)


def recorded(url, body):
    return json.dumps(
        {"time": "2026-01-01T10:00:00Z", "url": url, "body": body}, ensure_ascii=False
    )


@pytest.mark.parametrize(("route", "payload"), BODIES)
def test_a_body_tells_its_route_and_passes_as_it_is(route, payload):
    (request,) = from_text(json.dumps(payload | {"model": "m", "stream": True, "id": 1})).given
    assert (request.route, request.payload, request.model) == (route, payload, "m")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(LINES),
        json.dumps(LINES, indent=2),
        "\n".join(json.dumps(line, indent=2) for line in LINES),
        "".join(map(json.dumps, LINES)),
        "\n".join(json.dumps({"custom_id": "a", "body": line}) for line in LINES),
    ],
    ids=range(5),
)
def test_requests_are_known_by_content_on_standard_input_too(text, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    expected = [(r.payload, r.weight) for r in loaded(saved(LINES)).given]
    for workload in (from_text(text, "calls.txt"), loaded("-")):
        assert [(r.payload, r.weight) for r in workload.given] == expected


@pytest.mark.parametrize(
    ("bodies", "routes"),
    [
        ([chat(), chat(temperature=0)], [Route.OPENAI_CHAT] * 2),
        ([chat(), chat(max_tokens=9), chat(RESULT)], [Route.ANTHROPIC] * 3),
        ([chat(), chat(seed=1), chat(think=True)], [Route.CHAT, Route.OPENAI_CHAT, Route.CHAT]),
        ([{"input": "a"}, {"input": [USER]}], [Route.OPENAI_RESPONSES] * 2),
    ],
)
def test_a_body_without_a_sign_follows_the_others_in_its_file(bodies, routes):
    assert [request.route for request in loaded(saved(bodies)).recorded] == routes


def test_a_batch_file_gives_the_route():
    lines = [
        {"url": "https://host/llm/v1/messages?beta=true", "body": chat(), "weight": 2},
        {"url": "/chat/completions", "body": chat(options={"num_ctx": 9})},
        {"url": "/api/embeddings", "body": {"prompt": "a"}},
        {"custom_id": "a", "params": chat()},
        {"requests": [{"custom_id": "b", "params": chat()}]},
    ]
    routes = [Route.ANTHROPIC, Route.OPENAI_CHAT, Route.OLD_EMBED, *[Route.ANTHROPIC] * 2]
    for line, route in zip(lines, routes, strict=True):
        (request,) = from_text(json.dumps(line)).given
        assert (request.route, request.weight) == (route, line.get("weight", 1))


@pytest.mark.parametrize("most_bytes", [10_000, 300])
def test_a_recording_loses_only_its_loads_and_a_torn_end(most_bytes, monkeypatch):
    monkeypatch.setattr("tuner.workload.prompt_file.MAX_TEXT_BYTES", most_bytes)
    monkeypatch.setattr("tuner.workload.prompt_file._PIECE_BYTES", 99)
    lines = [
        recorded("/api/generate", {"model": "m", "keep_alive": 0}),
        recorded("/api/chat", {"messages": []}),
        recorded("/api/show", {"model": "m"}),
        recorded("/v1/messages", {"messages": CHAT}),
        recorded("/v1/messages", {"messages": CHAT}),
    ]
    whole = "\n".join(lines).encode()
    for cut in range(2, len(lines[-1])):
        Path("calls").write_bytes(whole[:-cut])
        workload = loaded("calls")
        assert [request.payload for request in workload.given] == [{"messages": CHAT}]
        assert workload.skipped == ["calls, line 5 (it is cut off)"]
    with pytest.raises(BadInput, match="calls, line 5: not valid JSON"):
        from_text("\n".join([*lines[:4], lines[4][:-9], lines[4]]))


def test_equal_texts_are_held_once():
    first, second = loaded(saved([chat()]), saved([chat(USER)], "more.jsonl")).given
    assert first.payload["messages"][0]["content"] is second.payload["messages"][1]["content"]


def test_ollamas_request_log_is_read_in_order_without_its_scripts():
    Path("log").mkdir()
    logged = [
        ("v1_chat_completions", chat()),
        ("api_generate", {}),
        ("v1_responses", {"input": "a"}),
    ]
    for number, (route, body) in enumerate(logged):
        start = f"log/20260102T030405.000000000Z-00000{number}_{route}"
        Path(f"{start}_body.json").write_text(json.dumps(body))
        Path(f"{start}_request.sh").write_text("#!/bin/sh\ncurl")
    workload = loaded("log")
    assert [r.route for r in workload.given] == [Route.OPENAI_CHAT, Route.OPENAI_RESPONSES]
    assert (workload.skipped, len(workload.sources())) == ([], 1)


@pytest.mark.parametrize(
    ("key", "names", "speakers"),
    [
        ("conversations", ("from", "value"), ("human", "gpt")),
        ("conversation", ("role", "content"), ("user", "assistant")),
        ("messages", ("from", "value"), ("Human", "bard")),
    ],
)
def test_a_conversation_gives_a_request_for_each_human_turn(key, names, speakers):
    turns = [dict(zip(names, said, strict=True)) for said in zip(speakers * 2, "abcd", strict=True)]
    given = from_text(json.dumps([{key: turns, "system": "S"}, {"conversations": []}])).given
    assert [request.text for request in given] == ["S\na", "S\na\nb\nc"]
    assert [turn.role for turn in given[1].turns] == ["system", "user", "assistant", "user"]


@pytest.mark.parametrize(("limit", "value"), [("REQUESTS", 2), ("BYTES", 250)])
def test_of_many_conversations_the_first_are_kept(limit, value, monkeypatch):
    monkeypatch.setattr(f"tuner.workload.request_files.MAX_CONVERSATION_{limit}", value)
    dump = [{"conversations": [{"from": "human", "value": text}]} for text in "abcd"]
    workload = from_text(json.dumps(dump) + " and what is never read")
    assert [request.text for request in workload.given] == ["a", "b"]
    assert workload.skipped == ["calls from line 1, item 3 on (it is long)"]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "app", "version": "1.0", "scripts": {"test": "jest"}}',
        '{"messages": {"hello": "Bonjour"}}',
        '{"message": "Not found"}',
        '{"compilerOptions": {"strict": true,}} // no JSON',
        '[{"from": "Oslo", "value": 3}]',
        '[INST] Explain {"prompt": "a"} [/INST]',
        'Explain {"model": "m", "prompt": "a"}',
        "[1, 2]",
        "{}",
    ],
)
def test_json_that_is_no_request_is_a_prompt(text):
    assert from_text(text, "data.json").given[0].payload == {"prompt": text}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"model": "m",\n"prompt": "a",\n}', "line 1: not valid JSON: .* at line [34]"),
        ("{'messages': [{'role': 'user', 'content': 'a'}]}", "not valid JSON"),
        ('// mine\n{"prompt": "a"}', "line 1: not valid JSON"),
        ('[{"prompt": "a"},\n{"prompt": 1}]', "line 2, item 2: `prompt` takes text"),
        ('[{"prompt": "a"} {"prompt": "b"}]', "item 1: not valid JSON: no comma"),
        (json.dumps({"mesages": CHAT}), "Did you mean messages"),
        ('{"model": "m", "promt": "a"}', "Did you mean prompt"),
        (json.dumps(CHAT), "may be requests"),
        (json.dumps({"data": [chat()]}), "may be requests"),
        ('{"input": "a"}', 'may be requests.*"url"'),
        ('{"shell": "zsh", "theme": "dark", "prompt": "> "}', "may be requests"),
    ],
)
def test_what_may_be_requests_is_a_prompt_only_when_the_user_says_so(text, words):
    with pytest.raises(BadInput, match=f"{words}.*add --prompt-as-text"):
        from_text(text)
    assert from_text(text, "calls.jsonl", as_text=True).given[0].payload == {"prompt": text}


def test_the_study_that_diagnose_suggests_reads_its_files_in_the_same_way():
    assert "--prompt-as-text" in _study("m", parse_options(prompt_as_text=True))
    assert "--prompt-as-text" not in _study("m", parse_options())


def test_a_prompt_goes_before_the_users_last_message_or_is_refused():
    (request,) = loaded(saved([chat(*called({}))]), lead="Say:").given
    assert request.turns[-1].text == "Say:\n\nWill it rain?"
    for body in ({"input": ["a"]}, {"messages": [RESULT]}, {"messages": called({})}):
        with pytest.raises(BadInput, match="Leave --prompt out"):
            loaded(saved([body]), lead="Say:")
    assert loaded(lead='{"prompt": "a"}').given[0].text == '{"prompt": "a"}'


NAMES = (
    "prompt system messages input instructions role Content content type text output format think "
    "weight options num_ctx tools suffix images tool_calls function arguments temperature source "
    "conversations from value body params url requests"
)
keys = st.sampled_from(NAMES.split())
words = st.sampled_from(["", " ", "user", "tool", "json", "on", "8k", "text", "tool_result"])
values = st.recursive(
    st.none() | st.booleans() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=6,
)
changes = st.dictionaries(keys, values, max_size=2)


@settings(max_examples=500, deadline=None)
@given(st.sampled_from(BODIES), changes, changes, st.sampled_from([None, None, *Route]), st.data())
@pytest.mark.slow
def test_any_line_is_a_usable_request_or_gets_a_message(known, in_body, in_message, url, data):
    body = known[1] | in_body
    for key in body.keys() & {"messages", "input"} - in_body.keys():
        if isinstance(body[key][-1], dict):
            body[key] = [*body[key][:-1], body[key][-1] | in_message]
    line = json.dumps({"url": url or known[0], "body": body} if data.draw(st.booleans()) else body)
    looks_of(line)
    try:
        requests = RequestFile("file", "", Pool()).read([line], 9)
    except BadInput as error:
        assert str(error).startswith("file, line 1") and str(error).endswith((".", "?"))
        return
    for request in requests:
        assert request.size and request.sha256 and request.template_tokens >= 0
        assert request.options is not None and request.items() and request.as_plain_chat().turns
        spot = Spot(data.draw(st.integers(0, len(request.turns) - 1)), 1)
        assert request.marked(spot, "").turns == request.turns
        assert request.opener(spot, "#").turns and request.led_by("Say:").turns
        request.with_last_text("a")


@given(st.lists(changes, max_size=3), st.sampled_from([None, 1]), st.integers(1, 9), st.data())
def test_how_a_text_is_cut_into_pieces_changes_nothing(listed, indent, step, data):
    def outcome(pieces):
        values = Values(pieces)
        try:
            return json.dumps(list(values))
        except ValueError as error:
            return values.place, str(error)

    text = json.dumps(listed, indent=indent)
    assert outcome([text]) == json.dumps(listed)
    text = text[: data.draw(st.integers(0, len(text)))]
    assert outcome(text[at : at + step] for at in range(0, len(text), step)) == outcome([text])


def test_an_option_that_reloads_the_model_is_held():
    lines = [
        {"prompt": text, "options": {"num_ctx": n}} for text, n in (("a", 8192.0), ("b", "8k"))
    ]
    assert repr(loaded(saved(lines)).client_options) == "{'num_ctx': 8192}"
    overridden = loaded(saved(lines), num_ctx=512)
    assert overridden.as_sent(overridden.longest)["options"] == {"num_ctx": 512}
