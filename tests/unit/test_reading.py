import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.core.errors import BadInput
from tuner.core.route import Route
from tuner.workload.lines import read_lines
from tuner.workload.reading import load_workload

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café?"}]
LINES = [
    {"prompt": "Why?", "system": "Be brief.", "format": "json", "think": False, "weight": 3},
    {"model": "any", "messages": CHAT, "options": {"temperature": 0}},
]


def loaded(*paths, lead=None, **options):
    return load_workload(lead, paths, options, None, None)


def saved(lines, name="calls.jsonl"):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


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
        ('{"prompt": "a", "images": ["…"]}', "images can't be tuned"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "end with some text"),
        ('{"prompt": "\\ud800"}', "half of a character"),
        ("[" * 100_000, "nested more than 64"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_named(line, words):
    Path("calls.jsonl").write_text('{"prompt": "fine"}\n\n' + line)
    with pytest.raises(BadInput, match=f"calls.jsonl, line 3: .*{words}"):
        loaded("calls.jsonl")


KEYS = ["prompt", "system", "messages", "role", "content", "format", "think", "weight", "options"]
keys = st.sampled_from(KEYS)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["", "user", "json", "on", "8k"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=4),
)


@given(st.dictionaries(keys, values, max_size=3), st.sampled_from([{}, {"prompt": "Hi"}]))
def test_any_line_is_a_request_or_gets_a_message(line, more):
    try:
        (request,) = read_lines(json.dumps(line | more), "file", "", 9)
    except BadInput as error:
        assert str(error).startswith("file, line 1: ")
    else:
        assert read_lines(json.dumps(request.body()), "file", "", 9)[0].sha256 == request.sha256


def test_a_folder_gives_its_text_files_and_names_the_rest():
    for name, data in {"b/two.py": b"2", "one.py": b"1", ".git/x": b"3", "a.png": b"\0"}.items():
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", name).write_bytes(data)
    workload = loaded("code", lead="Explain:")
    assert [request.text for request in workload.given] == ["Explain:\n\n1", "Explain:\n\n2"]
    assert workload.skipped == ["code/a.png"]


def test_an_option_that_reloads_the_model_is_held():
    lines = [
        {"prompt": text, "options": {"num_ctx": n}} for text, n in (("a", 8192.0), ("b", "8k"))
    ]
    assert repr(loaded(saved(lines)).client_options) == "{'num_ctx': 8192}"
    with pytest.raises(BadInput, match="send num_ctx 8192, and --client-option says 512"):
        loaded(saved(lines), num_ctx=512)


def test_too_many_requests_are_refused(monkeypatch):
    monkeypatch.setattr("tuner.workload.reading.MAX_REQUESTS", 10)
    assert len(loaded(saved([{"prompt": "a"}] * 10)).given) == 10
    with pytest.raises(BadInput, match="over 10 requests"):
        loaded(saved([{"prompt": "a"}] * 11))
