"""What the tuner relies on, asked alike of real Ollama and of the stand-in."""

import hashlib
import re
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest

from tests import standin
from tests.support import real
from tuner.core.deadline import Deadline
from tuner.core.sizing import LLAMA_SERVER
from tuner.ollama.capabilities import usual_engine
from tuner.ollama.errors import OllamaError, PromptTooLong
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess
from tuner.ollama.store import Store

SMALL = {"num_ctx": 256, "num_predict": 3, "temperature": 0}
LONG = "Count on: " + "one two three four " * 100


@dataclass
class Subject:
    server: ServerProcess
    model: str

    @property
    def is_new(self):
        self.server.start(self.server._settings)
        return usual_engine(self.server.version) == LLAMA_SERVER

    def load(self, variables=None, **options):
        self.server.start(variables or {})
        self.server.client.unload()
        since = self.server.log_position()
        self.ask("", **options)
        return self.server.history(since).last_load

    def body(self, prompt, top=None, **options):
        return {"model": self.model, "prompt": prompt, "options": SMALL | options, **(top or {})}

    def ask(self, prompt, top=None, **options):
        self.server.start(self.server._settings)
        return self.server.client.ask(self.body(prompt, top, **options))


@contextmanager
def played(folder, machine, version, model="llama3.1:8b"):
    program = standin.install(folder, machine, version, speed=200)
    store = standin.stock(folder / "store", model, "q4_K_M")
    with ServerProcess(LocalLauncher(program), store, folder / "home", Deadline()) as server:
        yield Subject(server, model)


@pytest.fixture(scope="module")
def real_ollama(stocked_store, tmp_path_factory):
    with ServerProcess(
        LocalLauncher(real.program()), stocked_store, tmp_path_factory.mktemp("home"), Deadline()
    ) as server:
        yield Subject(server, "smol:f16")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("real", marks=pytest.mark.real),
        f"cpu {standin.OLD}",
        *(f"8gb {version}" for version in (standin.OLD, standin.NEW, standin.LISTS)),
    ],
)
def subject(request, tmp_path_factory):
    if request.param == "real":
        yield request.getfixturevalue("real_ollama")
        return
    with played(tmp_path_factory.mktemp("standin"), *request.param.split()) as found:
        yield found


def test_a_load_shows_in_the_log_and_in_ps(subject):
    load = subject.load(num_ctx=512, num_batch=64, num_thread=2, use_mmap=False)
    expected = {"num_ctx": 512, "num_batch": 64, "num_thread": 2, "num_parallel": 1}
    assert load.settings.items() >= (expected | {"flash_attention": True}).items()
    assert (load.settings["kv_cache_type"], load.settings["use_mmap"]) == ("f16", False)
    (shown,) = subject.server.client.loaded()
    assert shown.keys() >= {"name", "model", "size", "digest", "details", "expires_at"}
    assert (shown["name"], shown["context_length"]) == (subject.model, 512)
    assert bool(shown["size_vram"]) == bool(subject.server.devices())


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
    with pytest.raises(PromptTooLong):
        subject.ask(LONG, {"truncate": False})


def test_a_repeated_prompt_comes_from_the_cache_but_counts_in_full(subject):
    first, *later = (subject.ask("7 " + LONG[:700]) for _ in range(8))
    assert {reply["prompt_eval_count"] for reply in later} == {first["prompt_eval_count"]}
    # Other tests can delay any one reply, but they make none quicker.
    assert min(reply["prompt_eval_duration"] for reply in later) < first["prompt_eval_duration"] / 2


def test_only_a_changed_load_option_reloads(subject):
    subject.ask("")
    since = subject.server.log_position()
    subject.ask("Hello", temperature=1, num_gpu=-1)
    assert not subject.server.history(since).loads
    subject.ask("Hello", num_batch=32)
    assert subject.server.history(since).last_load.settings["num_batch"] == 32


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
    load = subject.load(variables | {"OLLAMA_NUM_PARALLEL": "2"})
    expected = {"num_ctx": 256, "num_parallel": 2, "kv_cache_type": "q8_0"}
    assert load.settings.items() >= expected.items()
    assert re.search(r"\( +256 cells, +\d+ layers, +2/2 seqs\)", subject.server.log())


def test_a_quantized_cache_without_flash_attention(subject):
    variables = {"OLLAMA_FLASH_ATTENTION": "0", "OLLAMA_KV_CACHE_TYPE": "q8_0"}
    if subject.is_new:
        with pytest.raises(OllamaError):
            subject.load(variables)
        assert "requires flash_attn" in subject.server.last_words()
    else:
        settings = subject.load(variables).settings
        assert (settings["kv_cache_type"], settings["flash_attention"]) == ("f16", False)


def test_a_model_is_listed_under_the_hash_of_its_manifest(subject):
    subject.load()
    (row,) = [row for row in subject.server.client.models() if row["name"] == subject.model]
    manifests = Store(subject.server.store).manifest_files()
    assert row["digest"] in [hashlib.sha256(path.read_bytes()).hexdigest() for path in manifests]
