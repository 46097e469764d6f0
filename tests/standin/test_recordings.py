"""The stand-in says nothing that a real build hasn't been recorded to say."""

import json
import re
from contextlib import suppress

import pytest

from tests import recorded, standin
from tests.standin.library import Refused
from tests.standin.ollama import Ollama
from tuner.ollama.log.history import read_history

SPREAD = {"OLLAMA_SCHED_SPREAD": "1"}
QUANTIZED = {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KV_CACHE_TYPE": "q8_0"}
# A recording of 0.32.15, and the like of it: a machine, a model, variables and options.
SCENES = {
    "cpu": ("cpu", "tiny:1b", {}, {}),
    "cpu-tuned": (
        "cpu",
        "tiny:1b",
        QUANTIZED | {"LLAMA_ARG_SPEC_TYPE": "ngram-mod"},
        {"use_mmap": True},
    ),
    "failed-load": ("cpu", "tiny:1b", QUANTIZED | {"OLLAMA_FLASH_ATTENTION": "0"}, {}),
    "vulkan": ("8gb", "tiny:1b", {}, {}),
    "vulkan-spilled": ("8gb", "qwen2.5:14b", {}, {}),
    "vulkan-spilled-experts": ("8gb", "qwen3:30b", {}, {}),
    "two-devices": ("pair", "tiny:1b", SPREAD, {}),
    "two-devices-one-used": ("pair", "tiny:1b", {}, {}),
    "two-devices-row": ("pair", "tiny:1b", SPREAD | {"LLAMA_ARG_SPLIT_MODE": "row"}, {}),
    "two-devices-tensor": (
        "pair",
        "tiny:1b",
        SPREAD | QUANTIZED | {"LLAMA_ARG_SPLIT_MODE": "tensor"},
        {},
    ),
}
_DEVICE = re.compile(
    r"(CUDA|Vulkan|RPC)\d(\[.*?\]| \(.*?\)+(?=:| \()( \((unknown id|[\w:.]+)\))?)?"
)


def played(tmp_path, version, machine, model, variables, options):
    store, lines = standin.stock(tmp_path / "store", model, "q4_K_M"), []
    variables = variables | {"OLLAMA_MODELS": str(store), "OLLAMA_HOST": "127.0.0.1:1"}
    ollama, replies = Ollama(machine, version, variables, lines.append), {}
    body = {
        "model": model,
        "prompt": "Hi",
        "options": options | {"num_ctx": 4096, "num_predict": 2},
    }
    with suppress(Refused):
        replies["generate"] = [*ollama.generate(body)][-1]
    replies |= {path: ollama.answer(f"/api/{path}", body) for path in ("ps", "tags", "show")}
    return "".join(lines), replies


def forms(log):
    """The lines without their figures: of Ollama's own, the message and the names of its fields."""
    found = set()
    for line in log.splitlines():
        if match := re.match(r'time=.* msg=("[^"]*"|\S+)(.*)', line):
            fields = re.findall(r" (\w+)=|(\w+):(?!\d)", re.sub(r'="(?!\{)[^"]*"', "=", match[2]))
            line = json.dumps([match[1], fields])
        line = re.sub(r" +", " ", _DEVICE.sub("GPU", line))
        found.add(re.sub(r" ?[\d.]*\d| \| CPU :.*", "#", line))
    return found


def outline(log):
    """What the tuner makes of a log, apart from the sizes."""
    history = read_history(log)
    load, gpus = history.last_load, history.gpus
    return {
        "ids are places": [device.number.isdecimal() for device in gpus],
        "known": sorted(load.settings),
        "split": load.settings.get("split_mode"),
        "loaded": load.seconds is not None,
        "spilled": bool(load.layers and 0 < load.layers[0] < load.layers[1]),
        "experts spilled": bool(load.spilled_experts),
        "devices used": len(load.shares(gpus)),
    }


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    if not isinstance(value, dict) or path.endswith("model_info"):
        return {path}
    return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")}


@pytest.mark.parametrize("scene", SCENES)
def test_it_plays_a_scene_as_the_release_does(scene, tmp_path):
    log, replies = played(tmp_path, standin.NEW, *SCENES[scene])
    names = [name for name in recorded.LOGS if name.startswith(standin.NEW)]
    assert forms(log) - forms("".join(map(recorded.log, names))) == set()
    assert keys(replies) - keys([recorded.replies(name) for name in names]) == set()
    real = outline(recorded.log(f"{standin.NEW}/{scene}"))
    if not real["loaded"]:  # the stand-in doesn't play the lines before a failure
        real["known"], real["split"] = outline(log)["known"], None
    assert outline(log) == real


def test_it_plays_the_older_runner_as_that_release_does(tmp_path):
    log, _ = played(tmp_path, standin.OLD, *SCENES["cpu"])
    real = recorded.log(f"{standin.OLD}/cpu")
    assert forms(log) - forms(real) == set()
    assert outline(log) == outline(real)


def test_its_replies_with_runners_are_those_of_the_new_layout(tmp_path):
    _, replies = played(tmp_path, standin.LISTS, *SCENES["cpu"])
    real = recorded.replies("new-layout/cpu")
    # The count came later than the recorded build, by Ollama's release notes.
    assert keys(replies) - keys(real) == {".generate.prompt_eval_cached_count"}
    assert replies["ps"]["models"][0]["runner"] == real["ps"]["models"][0]["runner"]
