import json

import pytest

from tuner.quality.answers import Answer
from tuner.quality.differences import compare
from tuner.report.answers import difference_lines


def difference(before, after):
    (found,) = compare([Answer(before)], [Answer(after)]).differences
    return found


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def test_it_counts_the_answers_that_are_the_same_and_finds_where_the_others_part():
    found = compare([Answer("Yes."), Answer("It is red.")], [Answer("Yes."), Answer("It is blue.")])
    assert (found.requests, found.token_limit) == (2, None)
    line = "Answer 2 differs from character 7: 'It is red.' became 'It is blue.'."
    assert list(difference_lines(found)) == [line]
    assert list(difference_lines(found.without_text())) == ["Answer 2 differs from character 7."]


@pytest.mark.parametrize(
    ("before", "after", "fields"),
    [
        ('{"a": 1, "b": {"c": [1, 2]}}', '{"a": 1, "b": {"c": [1, 3]}}', ["b.c[1]"]),
        ('{"a": 1, "b": 2}', '{"b":2,"a":1}', []),
        ('{"a": 1}', '{"a": true, "b": null}', ["a", "b"]),
        ('Here:\n```json\n{"a": 1}\n```', '{"a": 2}', ["a"]),
        (call("f", city="Rome"), call("f", city="Oslo"), ["arguments.city"]),
        (call("f") + call("g", n=1), call("f") + call("h", n=1), ["[1].name"]),
        ('{"arguments": "{\\"n\\": 1}"}', '{"arguments": "{\\"n\\": 2}"}', ["arguments.n"]),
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
