"""Bad input is refused before Ollama is even looked for."""

import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import tuner
from tuner.cli import main
from tuner.core.units import parse_duration
from tuner.workload.reading import load_workload

FILES = {
    "empty.txt": b" \n",
    "binary.txt": b"\x00\x01\x02",
    "knob.yaml": b"num_batch: auto\nnum_treads: [2]\n",
    "type.yaml": b"num_batch: [big]\n",
    "comma.yaml": b"num_batch: [64,128,256]\nnum_ctx: [4096, 8,192]\n",
    "embed.json": b'{"model": "m", "input": "Hello"}',
    "theirs/Modelfile": b"FROM mine\n",
    "notes.db": b"not a database, but long enough to be taken for the header of one" * 4,
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prompt-file missing.txt", "Can't read the prompt file missing.txt"),
        ("--prompt-file empty.txt", "is empty"),
        ("--prompt-file binary.txt", "is not text"),
        ("--space knob.yaml", "line 2: unknown knob num_treads. Did you mean num_thread?"),
        ("--space type.yaml", "line 1: num_batch takes whole numbers"),
        ("--space comma.yaml", "line 2: 8,192 may be one number or two. Write 8192"),
        ("--prompt-file embed.json", "add --prompt-as-text"),
        ("--prompt-file embed.json --prompt-as-text", "no-such-ollama is not a program"),
        ("--space defualt", "Did you mean default?"),
        ("--storage empty.txt/studies.db", "Choose another place with --storage"),
        ("--storage notes.db", "file is not a database"),
        ("--out theirs", "wasn't written by the tuner"),
        ("--trials 0", "--trials takes a whole number from 1 up"),
        ("--timeout soon", "not a duration"),
        ("--max-drift nan", "--max-drift takes a number"),
        ("--sampler tep", "Choose one of"),
        ("--client-option num_ctx", "NAME=VALUE"),
        ("--client-option numctx=1", "Did you mean num_ctx?"),
        ("", "no-such-ollama is not a program"),
    ],
)
def test_bad_input_gets_its_cause_and_changes_nothing(arguments, message):
    Path("theirs").mkdir()
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    ended = CliRunner().invoke(main, [*arguments.split(), "--ollama", "no-such-ollama"])
    assert ended.exit_code == 2
    assert message in ended.stderr
    assert {p.as_posix(): p.read_bytes() for p in Path().rglob("*") if p.is_file()} == FILES


def test_python_callers_get_the_same_errors():
    with pytest.raises(tuner.BadInput, match="Did you mean trials"):
        tuner.tune(trails=3)
    with pytest.raises(tuner.TunerError, match="whole number"):
        tuner.tune(trials="3")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(encoding):
    Path("a é.txt").write_bytes("café\r\nx = 1\r\n".encode(encoding))
    (request,) = load_workload("Explain:", ["a é.txt"], {}, None, None).requests
    assert request.body() == {"prompt": "Explain:\n\ncafé\nx = 1\n"}


def test_durations():
    assert list(map(parse_duration, ["90", "30m", "1h30m", "1.5H"])) == [90, 1800, 5400, 5400]


def test_help_loads_no_heavy_library():
    script = "import sys, tuner.cli; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "click" in loaded
    assert not {"optuna", "sqlalchemy", "httpx", "numpy", "pydantic", "rich"} & set(loaded)
