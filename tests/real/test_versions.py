"""The main job on each release, from the first call to the model that `ollama create` makes."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from tests import standin
from tests.support import real
from tests.support.forked import Run
from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.ollama.store import Store
from tuner.system.locks import PROCESSORS, alone_on

pytestmark = pytest.mark.slow

NOBODY = 65534
OLDER = ["0.5.12", "0.12.11"]  # test_job.py has the newest
CALL = ["--prompt-file", "calls.jsonl", "--answer-tokens", 8, "--space", "space.yaml", "--json"]


@pytest.fixture(autouse=True)
def inputs():
    turns = [("user", real.PROMPT), ("assistant", "Yes?"), ("user", "Tell me at length.")]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
    Path("calls.jsonl").write_text(json.dumps(chat))
    Path("space.yaml").write_text(f"num_batch: [{real.TINY_BATCH}, 64]\n")


@pytest.mark.older
@pytest.mark.parametrize("version", OLDER)
@pytest.mark.quiet
@pytest.mark.slow
def test_an_older_release_from_end_to_end(models, version, tmp_path):
    program = real.program(version)
    result = Run("--model", "crawling", "--ollama", program, *CALL, "--out", "out").ended().result
    assert (result["verdict"], result["winner"]["config"]["num_batch"]) == ("faster", 64)
    assert result["winner"]["unverified"] == []
    assert (result["winner"]["drift"] is None) == (version == "0.5.12")
    # Its context of 64 would have made the server drop the chat's first message.
    assert result["workload"]["prompt_tokens"] > 70
    store = real.copy_store(models, tmp_path / "store")
    with real.users_server(store, tmp_path / "home", version=version) as server:
        server.run("create", "tuned", "-f", tmp_path / "out" / "Modelfile")
    assert {"num_batch": 64, "num_ctx": 1024}.items() <= Store(store).find(
        "tuned"
    ).parameters.items()


def on_the_standin(version, tmp_path):
    store = standin.stock(tmp_path / "store", "tiny:1b", "f16", "q8_0", "q4_K_M")
    program = standin.install(tmp_path / "standin", "cpu", version, speed=100)
    return Run(
        "--model", "tiny:1b", "--ollama", program, *CALL, steady=True, OLLAMA_MODELS=str(store)
    )


@pytest.mark.parametrize("version", [standin.NEW, standin.UNKNOWN])
def test_a_newer_release_is_guarded_whether_or_not_its_log_can_be_read(version, tmp_path):
    Path("space.yaml").write_text("quantization: auto\nnum_batch: 256\n")
    run = on_the_standin(version, tmp_path).ended()
    result, unread = run.result, version == standin.UNKNOWN
    assert (result["verdict"], result["winner"]["config"]["quantization"]) == ("faster", "q8_0")
    assert "drifted" in {trial["outcome"] for trial in result["trials"]}
    assert result["winner"]["unverified"] == ["num_batch"] * unread
    assert ("can't be read" in run.said, len(result["caveats"])) == (unread, unread)
    assert result["winner"]["context"] == 4096


def test_without_a_log_a_context_that_cuts_the_prompt_still_cannot_win(tmp_path):
    Path("space.yaml").write_text("env: {OLLAMA_CONTEXT_LENGTH: [64]}\n")
    result = on_the_standin(standin.UNKNOWN, tmp_path).ended().result
    assert (result["trials"][1]["outcome"], result["verdict"]) == ("truncated", "no-gain")


def test_a_release_that_is_too_old_is_refused_by_name(tmp_path):
    assert "Ollama 0.3.14 is too old" in on_the_standin("0.3.14", tmp_path).ended(1).said


@pytest.mark.quiet
@pytest.mark.slow
def test_another_accounts_read_only_store_and_old_lock_are_no_hindrance(models, ollama, tmp_path):
    Path(tempfile.gettempdir()).chmod(0o1777)
    with alone_on([PROCESSORS], Progress(), Deadline()):
        pass
    store, ours = real.copy_store(models, tmp_path / "store"), tmp_path / "ours"
    ours.mkdir(mode=0o777)
    for path in (store, *store.rglob("*")):
        path.chmod(0o555)
    account = []
    if os.getuid() == 0:
        # It may still read root's folders, where Python and Ollama are, but write in none.
        os.chown(ours, NOBODY, NOBODY)
        account = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        account += ["--securebits=+no_setuid_fixup"]
        account += [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    Path("space.yaml").write_text("quantization: q8_0\nnum_batch: 64\n")
    before = real.snapshot(store)
    places = [f"OLLAMA_MODELS={store}", f"TUNER_CACHE={ours}/cache", f"HOME={ours}"]
    arguments = ["--model", "crawling", "--ollama", ollama, *CALL, "--max-drift", "off"]
    arguments += ["--storage", ours / "studies.db", "--out", ours / "out"]
    result = json.loads(real.cli(*arguments, through=[*account, "env", *places]).stdout)
    assert result["winner"]["config"]["quantization"] == "q8_0"
    assert (ours / "out" / "Modelfile").stat().st_uid != 0
    assert real.snapshot(store) == before
