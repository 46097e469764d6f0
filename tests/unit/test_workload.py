import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.core.errors import BadInput
from tuner.core.outcome import Timing
from tuner.core.route import Route
from tuner.workload.lines import read_lines
from tuner.workload.player import Player
from tuner.workload.prefix import end_of_shared_prefix
from tuner.workload.reading import load_workload
from tuner.workload.request import Request
from tuner.workload.run import Run
from tuner.workload.workload import Workload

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


def sizes(workload, confirming):
    mix = workload.mix(confirming=confirming)
    return {workload.runs[place].size: share for place, share in mix.items()}


def test_the_search_has_the_longest_and_confirmation_has_others_and_both_stand_for_all():
    given = [Request({"prompt": "x" * n}, "", weight=3 if n < 50 else 1) for n in range(1, 201)]
    searched, confirmed = (sizes(Workload(given), side) for side in (False, True))
    assert len(searched) == 3 and 200 in searched and not searched.keys() & confirmed.keys()
    mean = sum(r.size * r.weight for r in given) / sum(r.weight for r in given)
    for chosen in (searched, confirmed):
        assert sum(size * share for size, share in chosen.items()) == pytest.approx(mean, rel=0.1)


def test_a_request_that_is_most_of_the_workload_is_confirmed_on_too():
    given = [Request({"prompt": "x" * n}, "") for n in [*range(1, 11), *[99] * 90]]
    assert sizes(Workload(given), True)[99] > 0.89


@given(st.lists(st.tuples(st.text("ab ", max_size=3), st.text("ab ", max_size=6)), min_size=1))
def test_only_what_all_requests_share_comes_before_the_nonce(texts):
    requests = [Request({"system": system, "prompt": prompt}, "") for system, prompt in texts]
    spot = end_of_shared_prefix(requests)
    (start,) = {request.marked(spot, "#").text.partition("#")[0] for request in requests}
    assert all(request.marked(spot, "").turns == request.turns for request in requests)
    assert all(request.opener(spot, "#").text.startswith(f"{start}#") for request in requests)
    assert len(set(texts)) > 1 or start == ""


def test_a_shared_system_text_and_lead_come_before_the_nonce():
    requests = [Request({"system": "Be brief.", "prompt": f"Explain: a{end}"}, "") for end in "bc"]
    assert requests[0].marked(end_of_shared_prefix(requests), "#").text == "Be brief.\nExplain: #ab"


def test_a_requests_own_fields_outrank_those_that_the_client_adds_to_all():
    own = {"prompt": "Why?", "think": False, "options": {"seed": 2}}
    workload = Workload([Request(own, "")], {"seed": 1, "num_ctx": 512}, think=True)
    assert workload.as_sent(workload.longest) == own | {"options": {"seed": 2, "num_ctx": 512}}
    assert workload.as_sent(Request({"prompt": "Hi"}, ""))["think"] is True


def test_a_run_may_reuse_the_warm_up_and_its_own_work_but_not_that_of_another_run():
    requests = [Request({"system": "Be brief.", "prompt": text}, "") for text in ("a", "b c")]
    player = Player(Workload(requests))
    steps = []

    def send(step):
        steps.append(step)
        return Timing(1, 2, prompt_tokens=30, answer_tokens=5)

    player.warm_up(lambda request: Timing(1, 2, prompt_tokens=10, answer_tokens=2))
    for _ in range(2):
        assert len(player.play(Run(tuple(requests)), send)) == 2
    assert [(step.place, step.cacheable_tokens) for step in steps] == [(0, 10), (1, 35)] * 2
    systems, nonces, prompts = zip(*(step.request.text.split("\n") for step in steps), strict=True)
    assert (systems, prompts) == (("Be brief.",) * 4, ("a", "b c") * 2)
    assert nonces[0] == nonces[1] and nonces[2] == nonces[3] and nonces[0][0] != nonces[2][0]
