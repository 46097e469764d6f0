"""What the tuner relies on, asked alike of real Ollama and of the stand-in."""

import json
import re
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest

from tests import standin
from tests.standin.record import FOLDER
from tests.support import real
from tuner.core.deadline import Deadline
from tuner.core.outcome import Status, TrialFailed
from tuner.ollama import logs
from tuner.ollama.devices import devices_found
from tuner.ollama.server import Server

SMALL = {"num_ctx": 256, "num_predict": 3, "temperature": 0}
LONG = "Count on: " + "one two three four " * 100


@dataclass
class Subject:
    server: Server
    model: str
    is_new: bool = False

    def load(self, variables=None, **options):
        self.server.start(variables or {})
        self.server.client.unload()
        since = self.server.log_position()
        self.ask("", **options)
        return self.server.log(since)

    def body(self, prompt, top=None, **options):
        return {"model": self.model, "prompt": prompt, "options": SMALL | options, **(top or {})}

    def ask(self, prompt, top=None, **options):
        self.server.start(self.server._settings)
        return self.server.client.ask(self.body(prompt, top, **options))


@contextmanager
def played(folder, machine, version):
    program = standin.install(folder, machine, version, speed=200)
    store = standin.stock(folder / "store", "llama3.1:8b", "q4_K_M")
    with Server(program, store, folder / "home", Deadline()) as server:
        yield Subject(server, "llama3.1:8b", version == standin.NEW)


@pytest.fixture(scope="module")
def real_ollama(stocked_store, tmp_path_factory):
    with Server(
        real.program(), stocked_store, tmp_path_factory.mktemp("home"), Deadline()
    ) as server:
        yield Subject(server, "smol:f16")


@pytest.fixture(
    scope="module",
    params=["real", f"cpu {standin.OLD}", f"8gb {standin.OLD}", f"8gb {standin.NEW}"],
)
def subject(request, tmp_path_factory):
    if request.param == "real":
        yield request.getfixturevalue("real_ollama")
        return
    with played(tmp_path_factory.mktemp("standin"), *request.param.split()) as found:
        yield found


def test_a_load_shows_in_the_log_and_in_ps(subject):
    log = subject.load(num_ctx=512, num_batch=64, num_thread=2, use_mmap=False)
    load = logs.read_load(log)
    expected = {"num_ctx": 512, "num_batch": 64, "num_thread": 2, "num_parallel": 1}
    assert load.settings.items() >= (expected | {"flash_attention": True}).items()
    assert (load.settings["kv_cache_type"], load.further["use_mmap"]) == ("f16", False)
    (shown,) = subject.server.client.loaded()
    assert shown.keys() >= {"name", "model", "size", "digest", "details", "expires_at"}
    assert (shown["name"], shown["context_length"]) == (subject.model, 512)
    assert bool(shown["size_vram"]) == bool(devices_found(subject.server.log()))


def test_a_stream_ends_with_counts_and_durations(subject):
    subject.ask("")
    reply = subject.server.client.generate(subject.body("Tell a story."), 60)
    assert (len(reply.pieces), reply.last["eval_count"], reply.last["done_reason"]) == (
        4,
        3,
        "length",
    )
    assert len(reply.last["context"]) == pytest.approx(reply.last["prompt_eval_count"] + 3, abs=1)
    parts = sum(reply.last[f"{part}_duration"] for part in ("load", "prompt_eval", "eval"))
    assert 0 < parts <= 1.01 * reply.last["total_duration"]


def test_a_long_prompt_is_cut_unless_that_is_forbidden(subject):
    subject.ask("")
    since = subject.server.log_position()
    cut = subject.ask(LONG)
    assert cut["prompt_eval_count"] == pytest.approx(128 if subject.is_new else 256, abs=2)
    assert len(cut["context"]) > 400
    assert 'msg="truncating input prompt"' in subject.server.log(since)
    with pytest.raises(TrialFailed) as refusal:
        subject.ask(LONG, {"truncate": False})
    assert refusal.value.status is Status.TRUNCATED


def test_a_repeated_prompt_comes_from_the_cache_but_counts_in_full(subject):
    first, second = (subject.ask("7 " + LONG[:700]) for _ in range(2))
    assert first["prompt_eval_count"] == second["prompt_eval_count"]
    assert second["prompt_eval_duration"] < first["prompt_eval_duration"]


def test_only_a_changed_load_option_reloads(subject):
    subject.ask("")
    since = subject.server.log_position()
    subject.ask("Hello", temperature=1, num_gpu=-1)
    assert not logs.read_load(subject.server.log(since)).settings
    subject.ask("Hello", num_batch=32)
    assert logs.read_load(subject.server.log(since)).settings["num_batch"] == 32


def test_the_rendered_prompt_and_log_probabilities(subject):
    rendered = subject.ask("Hello", {"_debug_render_only": True})["_debug_info"]
    assert "Hello" in rendered["rendered_template"] != "Hello"
    asked = {"raw": True, "logprobs": True, "top_logprobs": 5}
    (token,) = subject.ask("Once upon a", asked, num_predict=1)["logprobs"]
    shares = [entry["logprob"] for entry in token["top_logprobs"]]
    assert shares == sorted(shares, reverse=True)
    assert len(shares) == 5
    assert bytes(token["top_logprobs"][0]["bytes"]).decode() == token["token"]


def test_models_are_listed_shown_and_missed(subject):
    subject.ask("")
    url = f"http://{subject.server.environment['OLLAMA_HOST']}/api"
    with httpx.Client(base_url=url, trust_env=False) as http:
        assert subject.model in [model["name"] for model in http.get("tags").json()["models"]]
        assert http.post("show", json={"model": subject.model}).json()["model_info"][
            "llama.block_count"
        ]
        missing = http.post("generate", json={"model": "absent"})
    assert (missing.status_code, missing.json()) == (404, {"error": "model 'absent' not found"})


def test_slots_multiply_the_cache(subject):
    variables = {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KV_CACHE_TYPE": "q8_0"}
    log = subject.load(variables | {"OLLAMA_NUM_PARALLEL": "2"})
    expected = {"num_ctx": 256, "num_parallel": 2, "kv_cache_type": "q8_0"}
    assert logs.read_load(log).settings.items() >= expected.items()
    assert re.search(r"\( +256 cells, +\d+ layers, +2/2 seqs\)", log)


def test_a_quantized_cache_without_flash_attention(subject):
    variables = {"OLLAMA_FLASH_ATTENTION": "0", "OLLAMA_KV_CACHE_TYPE": "q8_0"}
    if subject.is_new:
        with pytest.raises(TrialFailed):
            subject.load(variables)
        refused = (FOLDER / "llama-server-refused.log").read_text()
        assert "V cache quantization requires" in logs.last_words(refused)
        assert logs.last_words(subject.server.log()) == logs.last_words(refused)
    else:
        settings = logs.read_load(subject.load(variables)).settings
        assert (settings["kv_cache_type"], settings["flash_attention"]) == ("f16", False)


def forms(log):
    """The lines without their figures: of Ollama's own, the message and the names of its fields."""
    found = set()
    for line in log.splitlines():
        if match := re.match(r'time=.* msg=("[^"]*"|\S+)(.*)', line):
            fields = re.findall(r" (\w+)=|(\w+):", re.sub(r'(cmd|env)="[^"]*"', "", match[2]))
            line = json.dumps([match[1], fields])
        found.add(re.sub(r" *[\d.]*\d| \| CPU :.*", "#", line))
    return found


def test_the_standin_writes_no_line_that_real_ollama_does_not(real_ollama, tmp_path):
    real_ollama.server.stop()
    with played(tmp_path, "cpu", standin.OLD) as other:
        for each in (real_ollama, other):
            each.load()
        assert forms(other.server.log()) <= forms(real_ollama.server.log())


def test_the_standin_writes_no_line_that_a_real_llama_server_does_not(tmp_path):
    recorded = forms("".join(path.read_text() for path in FOLDER.glob("llama-server-*.log")))
    tuned = {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KV_CACHE_TYPE": "q8_0"}
    with played(tmp_path, "cpu", standin.NEW) as subject:
        log = subject.load(use_mmap=True) + subject.load(
            tuned | {"LLAMA_ARG_SPEC_TYPE": "ngram-mod"}
        )
    own = {line for line in forms(log) if not line.startswith("[")}
    assert len(own) > 15
    assert own <= recorded


def test_a_real_llama_servers_log_is_read():
    plain, tuned = (
        logs.read_load((FOLDER / f"llama-server-{name}.log").read_text())
        for name in ("plain", "tuned")
    )
    assert plain.settings.items() >= {"num_ctx": 4096, "flash_attention": True}.items()
    assert (plain.further["use_mmap"], plain.further["speculation"]) == (True, "none")
    assert (
        tuned.settings.items()
        >= {"num_batch": 256, "num_thread": 1, "kv_cache_type": "q8_0"}.items()
    )
    # It was asked for a row split too, which a build without GPUs ignores.
    shown = {"use_mmap": False, "speculation": "ngram-mod", "split_mode": "layer"}
    assert tuned.further.items() >= shown.items()
