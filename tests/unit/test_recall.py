"""`verify` reads a study's files again, and must take them as the study did."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import chats
from tests.support.chats import chat, saved, workload_of
from tuner.commands.steps.recall_workload import recall_workload
from tuner.core.errors import BadInput
from tuner.core.profile import WorkloadProfile
from tuner.core.route import Route


def recalled(workload):
    record = SimpleNamespace(
        model="smol:f16",
        prompts=workload.sources(),
        client_options={},
        think=None,
        profile=WorkloadProfile([1], 8, 64, 1),
    )
    return recall_workload(SimpleNamespace(record=record, texts=None), None, [])


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("model", ["smol:f16", ""])
def test_turns_and_other_models_are_taken_as_they_were(in_order, model):
    lines = [*chat(3), chats.line(Route.CHAT, "", chats.SIDE_CALL, model="titles")]
    studied = replace(workload_of(lines, model=model), in_order=in_order)
    assert recalled(studied).runs == studied.runs


def test_json_that_was_the_prompt_stays_the_prompt():
    studied = workload_of(chat(1), as_text=True)
    assert recalled(studied).given[0].text == Path("calls.jsonl").read_text()


def test_a_recording_that_has_grown_is_not_the_studys():
    studied = workload_of(chat(3))
    saved(chat(4))
    with pytest.raises(BadInput, match="not the study's prompt"):
        recalled(studied)
