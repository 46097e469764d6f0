"""What is left out of a workload, and what is too large for one."""

from pathlib import Path

import pytest

from tests.support.chats import workload_of
from tuner.core.errors import BadInput
from tuner.workload.reading import load_workload


def test_a_folder_keeps_its_data_and_leaves_out_a_large_binary_file():
    Path("code").mkdir()
    Path("code/a.json").write_text('{"input": "src/main.js", "output": "dist"}')
    for name, start in {"b.gguf": b"GGUF", "c.png": b"\x89PNG"}.items():
        with Path("code", name).open("wb") as file:
            file.write(start)
            file.truncate(33_000_000)
    workload = load_workload(None, ["code"], {}, None, None)
    assert [request.text for request in workload.given] == [Path("code/a.json").read_text()]
    assert workload.skipped == ["code/b.gguf", "code/c.png"]


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        (["reading.MAX_BYTES"], "the workload is over"),
        (["prompt_file.MAX_BYTES", "prompt_file.MAX_TEXT_BYTES"], "calls.jsonl is over"),
        (["json_values.MAX_TEXT_BYTES", "prompt_file.MAX_TEXT_BYTES"], "a request is over"),
        (["json_values.MAX_CONTAINERS"], "over 50 objects and arrays"),
    ],
)
def test_each_limit_gets_its_message(limits, words, monkeypatch):
    monkeypatch.setattr("tuner.workload.prompt_file._PIECE_BYTES", 20)
    for limit in limits:
        monkeypatch.setattr(f"tuner.workload.{limit}", 50)
    with pytest.raises(BadInput, match=words):
        workload_of([{"messages": [{"role": "user", "content": "Will it rain?"}] * 61}])


def test_a_folder_gives_its_text_files_and_names_the_rest():
    for name, data in {"b/two.py": b"2", "one.py": b"1", ".git/x": b"3", "a.png": b"\0"}.items():
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", name).write_bytes(data)
    workload = load_workload("Explain:", ["code"], {}, None, None)
    assert [request.text for request in workload.given] == ["Explain:\n\n1", "Explain:\n\n2"]
    assert workload.skipped == ["code/a.png"]


def test_too_many_requests_are_refused(monkeypatch):
    monkeypatch.setattr("tuner.workload.reading.MAX_REQUESTS", 10)
    assert len(workload_of([{"prompt": "a"}] * 10).given) == 10
    with pytest.raises(BadInput, match="over 10 requests"):
        workload_of([{"prompt": "a"}] * 11)
