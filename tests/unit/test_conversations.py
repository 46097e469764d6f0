"""Which requests continue which, what a replay sends, and where a recording breaks the cache."""

import pytest

from tests.support import chats
from tests.support.chats import Listener, chat, history, line, tool, workload_of
from tuner.core.route import Route
from tuner.workload.breaks import Cause, breaks_in
from tuner.workload.player import Player

every_route = pytest.mark.parametrize("route", chats.ROUTES)


def played(workload, sender=None, **options):
    sender = sender or Listener()
    Player(workload).play(workload.runs[0], sender, **options)
    return sender.sent


def causes(lines, **options):
    return {group[0].cause: group for group in breaks_in(workload_of(lines, **options))}


@every_route
def test_turns_are_numbered_and_side_calls_are_not(route):
    conversations = workload_of(chat(3, route, side_calls=True)).conversations
    assert conversations.turns == [1, 0, 2, 0, 3, 0]
    assert conversations.streams == 2


@pytest.mark.parametrize("system", ["", chats.SYSTEM])
def test_a_side_call_that_quotes_the_question_is_no_turn(system):
    quoting = [{"role": "user", "content": f"Write a title for: {history(1)[0]['content']}"}]
    first, second = chat(2, system=system)
    side_call = line(Route.CHAT, "", quoting)
    assert workload_of([first, side_call, second]).conversations.turns == [1, 0, 2]


def test_a_first_question_that_came_with_documents_is_continued_without_them():
    lines = chat(2)
    lines[0]["body"]["messages"][-1]["content"] += " These documents may help: none."
    assert workload_of(lines).conversations.turns == [1, 2]


def test_two_conversations_that_take_turns_are_told_apart():
    lines = [line(Route.CHAT, "", history(n, about)) for n in (1, 2, 3) for about in "AB"]
    conversations = workload_of(lines).conversations
    assert {place: link.previous for place, link in conversations.links.items()} == {
        place: place - 2 for place in range(2, 6)
    }


def test_requests_with_the_same_examples_are_no_conversation():
    questions = [{"role": "user", "content": f"And class {n}?"} for n in range(5)]
    lines = [line(Route.CHAT, "Be brief.", [*history(3)[:-1], last]) for last in questions]
    assert not workload_of(lines).conversations


def test_a_tool_result_continues_the_turn_that_called_the_tool():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {}}}]}
    first = history(1)
    second = [*first, call, {"role": "tool", "content": "In Oslo."}]
    lines = [line(Route.CHAT, "", messages, tools=[tool("find")]) for messages in (first, second)]
    assert workload_of(lines).conversations.turns == [1, 2]


@every_route
def test_a_replay_keeps_the_order_and_leaves_each_recorded_answer_in_the_cache(route):
    workload = workload_of(chat(2, route, side_calls=True))
    sent = played(workload, verbatim=True)
    assert [request for request, timed in sent if timed] == workload.given
    assert [timed for _, timed in sent] == [True, False, True, True, True]
    primer, second = sent[1][0], workload.given[2]
    assert primer.route is route
    assert primer.turns[:-1] == second.turns[:-1] and primer.turns[-1].text == "."


def test_an_answer_after_thoughts_is_not_put_in_the_cache():
    thinker = Listener()
    thinker.loses_answer = True
    assert all(timed for _, timed in played(workload_of(chat(3)), thinker))


def test_each_playing_has_one_nonce_of_its_own():
    workload = workload_of(chat(3))
    first, second = ({r.text.partition("\n")[0] for r, _ in played(workload)} for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


def test_a_long_recording_is_sampled_with_its_longest_turn_and_its_shares():
    workload = workload_of(chat(100, side_calls=True))
    searched, confirmed = workload.runs
    assert max(workload.given, key=lambda request: request.size) in searched.requests
    assert len({e.number for e in searched.timed} & {e.number for e in confirmed.timed}) <= 2
    for run in workload.runs:
        assert len(run.timed) <= 13
        side_calls = sum(entry.weight for entry in run.timed if not entry.turn)
        assert side_calls / len(run.timed) == pytest.approx(0.5)
        played_turns = {entry.turn for entry in run.entries}
        assert all(entry.turn - 1 in played_turns for entry in run.timed if entry.turn)


def test_another_order_is_another_workload():
    lines = chat(2, side_calls=True)
    moved = [lines[0], lines[2], lines[1], lines[3]]
    assert workload_of(lines).sources()[0].sha256 != workload_of(moved).sources()[0].sha256


@every_route
def test_a_healthy_chat_has_no_break(route):
    assert causes(chat(6, route, tools=[tool("find"), tool("send")])) == {}


@every_route
def test_a_clock_is_found_where_it_first_differs_and_is_mended(route):
    ((cause, breaks),) = causes(chat(4, route, clock=True)).items()
    first = breaks[0]
    assert (cause, [one.turn for one in breaks]) == (Cause.SYSTEM_TEXT, [2, 3, 4])
    assert first.place == "character 11 of the system text"
    assert "10:01" in first.quotes[0] and "10:02" in first.quotes[1]
    assert first.mended.turns[0] == first.previous.turns[0]
    assert first.mended.turns[1:] == first.sent.turns[1:]


def test_a_clock_and_the_order_of_tools_are_each_timed_alone():
    tools = [tool("find"), tool("send")]
    found = causes(chat(3, clock=True, tools=lambda turn: tools[:: (-1) ** turn]))
    order, clock = found.pop(Cause.TOOL_ORDER)[0], found.pop(Cause.SYSTEM_TEXT)[0]
    assert not found and order.quotes == ("send", "find")
    assert order.sent.turns == order.mended.turns and order.sent.tools != order.mended.tools
    assert clock.sent.tools == clock.mended.tools and clock.sent.turns != clock.mended.turns


def test_an_order_of_tools_that_returns_is_replayed_after_the_turn_that_had_it():
    tools = [tool("find"), tool("send")]
    second, third = causes(chat(3, tools=lambda turn: tools[:: (-1) ** turn]))[Cause.TOOL_ORDER]
    assert second.older is None
    assert third.older.tools == third.sent.tools != third.previous.tools
    assert [one.older for one in causes(chat(3, clock=True))[Cause.SYSTEM_TEXT]] == [None, None]


def test_history_that_is_dropped_or_edited_is_found():
    window = [line(Route.CHAT, "Be brief.", history(n)[-5:]) for n in range(1, 6)]
    assert [one.turn for one in causes(window)[Cause.DROPPED_HISTORY]] == [4, 5]
    edited = chat(4)
    edited[3]["body"]["messages"][2]["content"] = "[cut]"
    assert causes(edited)[Cause.EDITED_HISTORY][0].place == "character 1 of message 3"


def test_other_options_and_another_model_are_possible_reloads():
    lines = chat(3, options=lambda turn: {"num_ctx": 2048 * (1 + turn % 2)})
    assert causes(lines)[Cause.OPTIONS][0].place == "num_ctx (4096 and 2048)"
    lines = chat(2)
    lines.insert(1, line(Route.CHAT, "", chats.SIDE_CALL, model="titles"))
    assert causes(lines, model="smol:f16")[Cause.OTHER_MODEL][0].place == "titles"


def test_the_turns_after_a_drop_are_known_with_those_that_led_up_to_them():
    lines = [line(Route.CHAT, chats.SYSTEM, history(turn)[-5:]) for turn in range(1, 6)]
    workload = workload_of(lines)
    conversations, given = workload.conversations, workload.given
    assert conversations.after_drops() == given[3:]
    assert (conversations.before(given[3]), conversations.before(given[0])) == (given[:3], [])
    assert not workload_of(chat(5)).conversations.after_drops()
