"""Reading known answers, and holding an answer against one."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.chats import chat, saved, tool, workload_of
from tuner import BadInput
from tuner.core.comparison import JudgedBy
from tuner.core.deadline import Deadline
from tuner.core.route import Route
from tuner.ollama.dialects import calls_in, native_chunks
from tuner.quality.agreement import agreement
from tuner.quality.answers import Answer
from tuner.quality.scorer import Scorer
from tuner.workload.known_answers import MAX_JUDGED, doubt_about
from tuner.workload.reading import load_workload
from tuner.workload.request import Request

ORDER = {"order": "4711", "amount": 612.4}
TEXT = json.dumps(ORDER)
CALL = {"name": "track", "arguments": {"id": "7"}}


def marked(expected, text="", calls=(), **body):
    request = Request({"prompt": "?", **body}, "", expected=expected)
    mark = Scorer([request], None, Deadline()).mark(
        JudgedBy.EXPECTED, request, Answer(text, calls=list(calls))
    )
    return mark.right, mark.of


def read(name, text):
    Path(name).write_bytes(text.encode())
    return load_workload(None, [name], {}, None, None).given


@pytest.mark.parametrize(
    ("expected", "answer", "score"),
    [
        (ORDER, '{"amount": 612.40, "order": 4711, "more": 1}', (2, 2)),
        (ORDER, f"Here it is:\n```json\n{TEXT}\n```\nAnything else?", (2, 2)),
        (ORDER, '{"order": "4711", "amount": 100}', (1, 2)),
        (ORDER, TEXT[:-1], (0, 2)),
        (f"```json\n{TEXT}\n```", TEXT, (2, 2)),
        ({"Order ID": "7", "Sum": "295,70"}, '{"order_id": 7, "sum": 295.7}', (2, 2)),
        ({"sum": "1,234"}, '{"sum": 1.234}', (0, 1)),
        *(({"a": a}, '{"a": 1200.5}', (1, 1)) for a in ("1,200.50", "1.200,5 €", "1.2005E+03")),
        ({"zip": "01234"}, '{"zip": 1234}', (0, 1)),
        ({"paid": True}, '{"paid": 1}', (0, 1)),
        ({"note": None, "a": 1}, '{"a": 1}', (2, 2)),
        ({"note": None}, "No JSON", (0, 1)),
        ({"to": {"city": "Oslo", "zip": 1}}, '{"to": {"city": " oslo"}}', (1, 2)),
        ({"tags": ["a"]}, '{"tags": ["a", "b"]}', (0, 1)),
        ([{"a": 1}, {"a": 2}], '[{"a": 1}, {"a": 3}]', (1, 2)),
        ("[1, 2]", "[1,2]", (2, 2)),
        ("Refund", " refund\n", (1, 1)),
        ("refund", "No refund", (0, 1)),
        (42, "42", (1, 1)),
        (False, "False", (1, 1)),
    ],
)
def test_fields_and_whole_answers_are_counted(expected, answer, score):
    assert marked(expected, answer) == score


@pytest.mark.parametrize(
    ("expected", "calls", "score"),
    [
        ({"id": 7}, [CALL], (1, 1)),
        (CALL, [CALL | {"arguments": '{"id": "7"}'}], (2, 2)),
        ({"tool_calls": [{"function": CALL}]}, [CALL | {"name": "cancel"}], (0, 2)),
        ("track", [CALL], (1, 1)),
        ([CALL, CALL], [CALL, CALL], (4, 4)),
        (CALL, [CALL, CALL], (0, 2)),
        (CALL, [], (0, 2)),
    ],
)
def test_a_tool_call_counts_only_where_ollama_took_it_for_one(expected, calls, score):
    assert marked(expected, json.dumps(CALL), calls, tools=[tool("track")]) == score


@pytest.mark.parametrize(
    ("route", "events"),
    [
        (Route.CHAT, [{"message": {"tool_calls": [{"function": CALL | {"index": 0}}]}}]),
        (Route.OPENAI_CHAT, [{"choices": [{"delta": {"tool_calls": [{"function": CALL}]}}]}]),
        (
            Route.OPENAI_RESPONSES,
            [
                {"type": "response.output_item.added", "item": {"type": "function_call", **CALL}},
                {"type": "response.function_call_arguments.delta", "delta": '{"id": "7"}'},
            ],
        ),
        (
            Route.ANTHROPIC,
            [
                {"content_block": {"type": "tool_use", "name": "track"}},
                {"type": "content_block_delta", "delta": {"partial_json": '{"id": "7"}'}},
            ],
        ),
    ],
)
def test_each_route_gives_a_calls_name_and_arguments(route, events):
    chunks = [
        chunk for event in events for chunk in native_chunks(route, json.dumps(event).encode())
    ]
    assert marked(CALL, "", calls_in(chunks), tools=[tool("track")]) == (2, 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps({"prompt": "Hi, you", "expected": ORDER})),
        ("a.jsonl", json.dumps({"prompt": "Hi, you", "Expected_Output": TEXT})),
        ("a.json", json.dumps([{"prompt": "Hi, you", "ideal": ORDER}], indent=2)),
        (
            "a.jsonl",
            json.dumps({"url": "/api/generate", "body": {"prompt": "Hi, you"}, "expected": ORDER}),
        ),
        (
            "a.jsonl",
            json.dumps({"url": "/api/generate", "body": {"prompt": "Hi, you", "expected": ORDER}}),
        ),
        ("a.csv", 'id,prompt,expected\n1,"Hi, you","' + TEXT.replace('"', '""') + '"\n'),
        (
            "a.csv",
            "\ufeffTickets;;\r\nPrompt;Expected.order;expected.amount\r\n\r\nHi, you;4711;612.40",
        ),
        ("a.csv", 'Prompt, Expected Result\n"Hi, you", "' + TEXT.replace('"', '""') + '"\n'),
        ("a.txt", f"prompt\texpected\nHi, you\t{TEXT}\n"),
        ("a.tsv", "prompt\texpected.order\texpected.amount\nHi, you\t4711\t612.4\n"),
    ],
)
def test_a_known_answer_is_the_same_however_it_is_kept_and_is_never_sent(name, text):
    (request,) = read(name, text)
    assert request.payload == {"prompt": "Hi, you"}
    assert request.sha256 == Request({"prompt": "Hi, you"}, "").sha256
    assert marked(request.expected, TEXT) == (2, 2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '\n{"prompt": "a", "expected": ["x", "y"]}', "a.jsonl, line 2: the list in"),
        ("a.jsonl", """{"prompt": "a", "expected": "{'a': 1}"}""", "looks like JSON"),
        ("a.jsonl", '{"prompt": "a", "expected": {}}', "has no field"),
        ("a.jsonl", '{"prompt": "a", "expected": "x", "ideal": "y"}', "two known answers"),
        ("a.jsonl", '{"prompt": "a", "expected": 1}\n{"prompt": "a", "expected": 2}', "line 2 are"),
        ("a.jsonl", '{"url": "/api/embed", "body": {"input": "a"}, "expected": 1}', "to embed"),
        (
            "a.json",
            '{"conversations": [{"from": "human", "value": "a"}], "expected": 1}',
            "mean any",
        ),
        ("a.jsonl", '{"prompt": "a", "expcted": 1}', "`expcted` seems to be"),
        ("a.jsonl", '{"url": "/api/generate", "body": {"prompt": "a"}, "expected.a": 1}', "seems"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a", "expected": 1}]}', "seems"),
        ("a.csv", "prompt,answer\na,b\n", "if `answer` has the right answers"),
        ("a.csv", "prompt,expected,expected.a\na,b,c\n", "both `expected` and fields"),
        ("a.csv", "text,expected\na,b\n", "line 1: there are known answers, but no column"),
        ("a.csv", "prompt,expected\na,b\nc, d,e\n", "line 3: it has more cells"),
    ],
)
def test_what_is_ambiguous_gets_a_message(name, text, message):
    with pytest.raises(BadInput, match=message):
        Scorer(read(name, text), None, Deadline())


@pytest.mark.parametrize("name", ["label", "gold_label", "Answer"])
def test_a_field_that_may_be_a_known_answer_is_pointed_out(name):
    assert f"`{name}`" in doubt_about(read("a.jsonl", json.dumps({"prompt": "a", name: "b"})))


def test_usual_fields_raise_no_doubt_and_a_table_without_answers_is_a_prompt():
    assert not doubt_about(workload_of(chat(2, Route.OPENAI_RESPONSES, text={}, store=False)).given)
    assert read("a.csv", "prompt,price\na,1\n")[0].text == "prompt,price\na,1\n"


def test_a_table_may_have_nested_fields_and_names_the_columns_that_it_leaves_out():
    Path("a.csv").write_text("id,System prompt,prompt,context,expected.to.city\n1,s,p,c,Oslo\n")
    workload = load_workload(None, ["a.csv"], {}, None, None)
    assert workload.given[0].payload == {"system": "s", "prompt": "p"}
    assert workload.given[0].expected == {"to": {"city": "Oslo"}}
    assert "don't get `context`." in workload.doubts[0]


@pytest.mark.parametrize(
    ("expected", "before", "after"),
    [
        ({"no": 7, "a": 1}, Answer('{"order": 7, "a": 1}'), Answer('{"order": 8, "a": 1}')),
        ({"id": 7}, Answer("", calls=[CALL]), Answer("", calls=[CALL | {"name": "cancel"}])),
        ({"a": "12 kg"}, Answer('{"a": 12}'), Answer('{"a": 13}')),
        ({"id": 7}, Answer("", calls=[CALL]), Answer('Sure: {"id": 7}')),
    ],
)
def test_what_a_known_answer_cannot_see_is_held_against_the_reference(expected, before, after):
    request = Request({"prompt": "?", "tools": [tool("track")]}, "", expected=expected)
    scorer = Scorer([request], None, Deadline())
    kept = scorer.kept(request, before)
    assert (
        len({scorer.mark(JudgedBy.EXPECTED, request, each).right for each in (before, after)}) == 1
    )
    assert [agreement(request, kept, each).wrong for each in (before, after)] == [0, 1]


def test_a_check_is_told_its_request_and_may_know_what_a_list_means():
    Path("check.py").write_text(
        "import json, os, sys\n"
        "request = json.load(open(os.environ['TUNER_REQUEST']))\n"
        "assert (request['prompt'], os.environ['TUNER_REQUEST_SOURCE']) == ('b', 'a.jsonl:2')\n"
        "assert sys.stdin.read() in request['expected']\n"
    )
    requests = read("a.jsonl", '{"prompt": "a"}\n{"prompt": "b", "expected": ["x", "y"]}')
    scorer = Scorer(requests, f'"{sys.executable}" check.py', Deadline())
    assert [scorer.mark(JudgedBy.CHECK, requests[1], Answer(text)).right for text in "xyz"] == [
        1,
        1,
        0,
    ]


def test_however_many_requests_there_are_a_bounded_few_with_known_answers_are_judged():
    lines = [{"prompt": f"Ticket {n}"} | ({"expected": "a"} if n > 480 else {}) for n in range(500)]
    workload = load_workload(None, [saved(lines)], {}, None, None)
    assert len(workload.judged) == MAX_JUDGED
    assert sum(request.expected == "a" for request in workload.judged) == 19
