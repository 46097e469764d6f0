"""What is written now, against what the release of each format wrote."""

import dataclasses
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tuner.core.decision import Decision
from tuner.core.outcome import Trial
from tuner.core.sizing import Shape
from tuner.estimate.models import MODELS
from tuner.storage import schema
from tuner.study.evidence import Evidence
from tuner.study.records import ModelSource, Record, Repeat

RELEASED = Path(__file__).parent / "format-1" / "studies.db"
KINDS = {
    "record": Record,
    "evidence": Evidence,
    "decision": Decision,
    "recipe": ModelSource,
    "repeat": Repeat,
    "trial": Trial,
}


def attributes(path):
    """Of all studies and trials, each by its name without a group's member."""
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as database:
        for table in ("study_user_attributes", "trial_user_attributes"):
            for key, text in database.execute(f"SELECT key, value_json FROM {table}"):
                if key.startswith("tuner:") and (value := json.loads(text)):
                    yield key.split(":")[1], value


@pytest.mark.parametrize("name", KINDS)
def test_what_the_release_stored_is_written_back_as_it_was(name):
    stored = [value for key, value in attributes(RELEASED) if key == name]
    assert stored
    assert [schema.dump(schema.load(KINDS[name], value)) for value in stored] == stored


@pytest.mark.parametrize("kind", schema.KEYS, ids=lambda kind: kind.__name__)
def test_each_field_has_a_stored_key_of_its_own(kind):
    keys = schema.KEYS[kind]
    assert keys.keys() == {field.name for field in dataclasses.fields(kind)}
    assert len(set(keys.values())) == len(keys)


@pytest.mark.parametrize("name", ["qwen3.5:9b", "nemotron-3-nano:30b", "gemma4:e4b"])
def test_a_shape_that_the_release_lacked_is_read_back_whole(name):
    shape = MODELS[name]
    assert dataclasses.asdict(schema.load(Shape, schema.dump(shape))) == dataclasses.asdict(shape)
