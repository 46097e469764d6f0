"""Files with a slip in them, which must never be read as something else."""

import io
import json
from pathlib import Path

import pytest

from tests import recorded
from tuner.commands.plan_models import find
from tuner.core.errors import BadInput
from tuner.ollama.log.stream import read_saved
from tuner.workload.reading import load_workload


def read(value):
    Path("file.json").write_text(json.dumps(value))
    return load_workload(None, ["file.json"], {}, None, None).given


def chat(speaker):
    return [{"conversations": [{"from": speaker, "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}]


def test_a_conversation_with_an_odd_speaker_is_not_taken_for_a_prompt():
    assert read(chat(" human "))[0].payload == {"messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(BadInput, match=r"not 'human\.'"):
        read(chat("human."))


def test_a_number_in_quotes_is_named_on_every_route():
    with pytest.raises(BadInput, match="`max_tokens` takes a number"):
        read({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": "12"})


def test_a_config_without_a_type_is_refused():
    Path("config.json").write_text('{"model_type": null, "hidden_size": 64}')
    with pytest.raises(BadInput, match="no model_type"):
        find("config.json")


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_a_log_reads_the_same_with_any_line_ending(ending):
    log = (Path(recorded.__file__).parent / "0.32.15" / "vulkan-spilled.log").read_bytes()
    clean, saved = (read_saved(io.BytesIO(data)) for data in (log, log.replace(b"\n", ending)))
    assert list(map(type, saved.latest.events)) == list(map(type, clean.latest.events))
    assert saved.latest.gpus == clean.latest.gpus and clean.latest.loads
