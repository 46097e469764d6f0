import json

import pytest

from tuner.quality import differences
from tuner.quality.answers import Answer
from tuner.report.answers import difference_lines
from tuner.workload.request import Request


def compare(before, after, **body):
    lines = (f"line {number}" for number in range(5, 9))
    requests = [Request({"prompt": "?"} | body, "", file="a.jsonl", place=line) for line in lines]
    return differences.compare(requests, before, after)


def difference(before, after):
    (found,) = compare([Answer(before)], [Answer(after)]).differences
    return found


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def test_it_counts_the_answers_that_are_the_same_and_finds_where_the_others_part():
    found = compare([Answer("Yes."), Answer("It is red.")], [Answer("Yes."), Answer("It is blue.")])
    assert (found.requests, found.token_limit) == (2, None)
    line = "The answer to a.jsonl, line 6 differs from character 7"
    assert list(difference_lines(found)) == [f"{line}: 'It is red.' became 'It is blue.'."]
    assert list(difference_lines(found.without_text())) == [f"{line}."]


@pytest.mark.parametrize(
    ("before", "after", "fields"),
    [
        ('{"a": 1, "b": {"c": [1, 2]}}', '{"a": 1, "b": {"c": [1, 3]}}', ["b.c[1]"]),
        ('{"a": 1, "b": 2}', '{"b":2,"a":1}', []),
        ('{"a": 1}', '{"a": true, "b": null}', ["a", "b"]),
        ('Here:\n```json\n{"a": 1}\n```', '{"a": 2}', ["a"]),
        (call("f", city="Rome"), call("f", city="Oslo"), ["arguments.city"]),
        (call("f") + call("g", n=1), call("f") + call("h", n=1), ["[1].name"]),
    ],
)
def test_json_and_tool_calls_are_compared_by_field(before, after, fields):
    found = difference(before, after)
    assert (found.fields, found.changed_fields) == (fields, len(fields))
    assert found.without_text().fields == []


@pytest.mark.parametrize("after", ['{"a": ', "No.", ""])
def test_an_answer_that_is_no_longer_json_differs_as_text(after):
    assert difference('{"a": 1}', after).changed_fields is None


def test_thoughts_count_only_where_the_limit_came_before_the_answers_end():
    assert not compare([Answer("4", "2+2")], [Answer("4", "two and two")]).differences
    cut = compare([Answer("", "2+2", cut_at=8)], [Answer("", "two and two", cut_at=8)])
    assert (len(cut.differences), cut.token_limit) == (1, 8)


PROSE = "There is much to say about this, and the model says all of it at some length, as they do. "


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        ("positive", "negative", True),
        ("positive", " Positive\n", False),
        ("positive", PROSE, True),
        ('{"a": 612.40}', '{ "a":612.4 }', False),
        ('{"a": 1}', '{"a": 1', True),
        ('{"a": 1}', '```json\n{"a": 1}\n```', True),
        ('```json\n{"a": 1}\n```', '{"a": 1}', False),
        ('{"a": 1, "b": "cut', '{"a": 2, "b": "cut', True),
        (PROSE + "Yes.", PROSE + "No.", False),
        (PROSE + '{"a": 1}', "Well. " + PROSE + '{"a": 1}', False),
        (PROSE + '{"a": 1}', PROSE + '```json\n{"a": 2}\n```', True),
        ('For example {"a": 1}. ' + PROSE, 'For example {"a": 2}. ' + PROSE, False),
    ],
)
def test_only_json_calls_and_labels_have_values(before, after, changes):
    assert difference(before, after).changes_value == changes


def test_a_call_has_the_same_values_on_every_route_and_none_may_appear():
    native = Answer("a", calls=[{"name": "f", "arguments": {"n": 1}}])
    quoted = Answer("b", calls=[{"name": "f", "arguments": '{"n": 1}'}])
    other = Answer("a", calls=[{"name": "g", "arguments": {"n": 1}}])
    found = compare([native, native, Answer(PROSE)], [quoted, other, native], tools=[{}])
    assert [each.changes_value for each in found.differences] == [False, True, True]
