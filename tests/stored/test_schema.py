"""What is written now, against what a study of the present format holds."""

import itertools
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tuner.core.sizing import Shape
from tuner.estimate.models import MODELS
from tuner.storage import schema
from tuner.study.records import Record
from tuner.study.standings import Question

STORED = sorted(Path(__file__).parent.glob(f"format-{schema.FORMAT}*/studies.db"))
TABLES = "study_user_attributes", "study_system_attributes"
# No stored study has these: they take a second machine, a failure or a busy machine.
RARE = {"repeat", "failure", "stopped", "retimed"}


def stored_rows(kind):
    for path, table in itertools.product(STORED, TABLES):
        with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as database:
            query = f"SELECT value_json FROM {table} WHERE key LIKE ?"
            yield from (json.loads(text) for (text,) in database.execute(query, [f"tuner%:{kind}"]))


def known_then(now, then):
    """A later release may add keys."""
    if isinstance(then, dict):
        return {key: known_then(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [known_then(*pair) for pair in zip(now, then, strict=True)]
    return pytest.approx(now) if isinstance(then, float) else now


@pytest.mark.parametrize("name", sorted({*schema.KINDS, "record"} - RARE))
def test_every_stored_key_is_still_read(name):
    rows = list(stored_rows(name))
    assert rows
    for row in rows:
        record = Question if schema.is_comparison({name: row}) else Record
        written = json.dumps(schema.dump(schema.load(schema.KINDS.get(name, record), row)))
        assert known_then(json.loads(written), row) == row


@pytest.mark.parametrize("name", ["qwen3.5:9b", "nemotron-3-nano:30b", "gemma4:e4b"])
def test_a_shape_is_read_back_whole(name):
    assert schema.load(Shape, json.loads(json.dumps(schema.dump(MODELS[name])))) == MODELS[name]
