"""The stand-in's API, in simulated seconds. program.py puts it on a port and makes them pass."""

import math
import random
import re
import zlib
from dataclasses import replace
from pathlib import Path

from tests.standin import logbook
from tests.standin.library import Library, Refused
from tests.standin.machines import MACHINES
from tests.standin.models import MODELS
from tests.standin.runner import MIB, Device, LoadFailed, Runner
from tests.standin.store import stock

NOISE = 0.015
SHARED_STEP = 0.2  # what each further answer in a batch adds to a token's time
MLX_TOKEN_BYTES, MLX_CACHE_BYTES = 2**17, 8 * 2**30  # of the prompts that MLX keeps
ANSWER_TOKENS = 600  # where the model ends its answer by itself
# Mean KL divergence from F16. The weights' are published for Llama 3 8B, in llama.cpp's
# tools/perplexity/README.md; the q4_0 cache's is invented.
WEIGHT_DRIFT = {"f16": 0, "q8_0": 0.0014, "q4_K_M": 0.031, "q4_0": 0.072, "q3_K_M": 0.1}
CACHE_DRIFT = {"f16": 0, "q8_0": 0.001, "q4_0": 0.04}
_LOAD_OPTIONS = ("num_ctx", "num_batch", "num_thread", "main_gpu", "use_mmap", "draft_num_predict")
_WORDS = [f" {word}" for word in ("a", "b", "c", "d", "e", "f", "g", "h", "i", "j")]
_WORDS += [word + "s" for word in _WORDS]


def tokenize(text):
    return re.findall(r" ?[A-Za-z]{1,8}|\s{2,}|[^A-Za-z]", text)


def _configured(variables):
    """llama.cpp reads the user's config.ini first, so a variable wins over it."""
    home = variables.get("XDG_CONFIG_HOME") or Path(variables.get("HOME", "none"), ".config")
    path = Path(home, "llama.cpp", "config.ini")
    lines = re.findall(r"(?m)^([\w-]+) *= *(.*)", path.read_text() if path.is_file() else "")
    return {f"LLAMA_ARG_{key.upper().replace('-', '_')}": text for key, text in lines} | variables


class Ollama:
    def __init__(self, machine, version, variables, log, others=lambda index: 0, seed=None):
        """`others` gives the bytes that other programs hold on a card."""
        self.machine, self.version, self.variables = MACHINES[machine], version, variables
        self.new, self.log, self.others = int(version.split(".")[1]) >= 30, log, others
        self.store, self.random = Path(variables["OLLAMA_MODELS"]), random.Random(seed)
        self.has_lists = int(version.split(".")[1]) >= 40
        self.library = Library(self.store, self.has_lists, on_a_mac=machine == "apple")
        self.runner, self.stored, self.key, self.noise = None, None, None, NOISE
        self.deepest, self.busy, self.answering = 0, [], 1
        total = sum(device.card.mib for device in self.devices()) / 1024
        tier = 262144 if total >= 47 else 32768 if total >= 23 else 4096
        self.context = int(variables.get("OLLAMA_CONTEXT_LENGTH") or tier)
        address = variables.get("OLLAMA_HOST", "")
        self._write(logbook.startup(self, address, [*self.devices(), *self._through_vulkan()]))

    def answer(self, path, body):
        """Everything but /api/generate."""
        if path == "/api/version":
            return {"version": self.version}
        if path == "/api/ps":
            return {"models": [self._running()] if self.runner else []}
        if path == "/api/tags":
            return {"models": self.library.tags()}
        if path == "/api/show":
            return self.library.show(body["model"], body.get("runner"))
        if path == "/api/pull" and self.has_lists:
            return self.library.pull(body["model"], body.get("runner"))
        if path == "/api/create":
            return self._quantize(body["from"], body["model"], body["quantize"])
        raise Refused(404, "404 page not found")

    def generate(self, body):
        """Yields seconds that pass, and chunks."""
        turns = [body.get("system"), *(turn["content"] for turn in body.get("messages", []))]
        body = body | {"prompt": "\n".join(filter(None, [*turns, body.get("prompt")]))}
        stored = self.library.find(body["model"], body.get("runner"))
        last = {"model": body["model"], "response": "", "done": True}
        if not body.get("prompt") and body.get("keep_alive") == 0:
            self.runner = None if self.stored and stored.blob == self.stored.blob else self.runner
            yield last | {"done_reason": "unload"}
            return
        options = {"num_ctx": self.context} | stored.parameters | (body.get("options") or {})
        if stored.runner == "mlx":
            options = {k: v for k, v in options.items() if k not in (*_LOAD_OPTIONS, "num_gpu")}
            options["num_ctx"] = self.context
        waited = 0.002
        for seconds in self._load(stored, options):
            waited += seconds
            yield seconds
        if not (prompt := body.get("prompt")):
            yield last | {"done_reason": "load"}
            return
        text = prompt if body.get("raw") else f"<user>\n{prompt}\n<assistant>\n"
        if body.get("_debug_render_only"):
            yield last | {"done": False, "_debug_info": {"rendered_template": text}}
            return
        yield from self._complete(body, options, text, last | {"load_duration": int(waited * 1e9)})

    def _quantize(self, source, name, quantization):
        made_from = self.library.find(source).model
        plays = next(plays for plays, model in MODELS.items() if model == made_from)
        stock(self.store, plays, quantization, called=name)
        return {"status": "success"}

    def _complete(self, body, options, text, last):
        runner, whole = self.runner, tokenize(text)
        tokens = self._fitted(whole, body.get("truncate", True))
        same = (a == b for a, b in zip(tokens[:-1], self.cached, strict=False))
        fresh = len(tokens) - next((n for n, equal in enumerate([*same, False]) if not equal))
        # llama-server saves a prompt that is about to be lost, outside all the durations.
        lost = self.new and len(tokens) - fresh < len(self.cached) / 2
        saving = runner.saving_seconds(len(self.cached)) if lost else 0.0
        self.kept_bytes = min(self.kept_bytes + fresh * MLX_TOKEN_BYTES, MLX_CACHE_BYTES)
        self.cached, self.deepest = tokens, max(self.deepest, len(tokens))
        if runner.overflowing(self.deepest):
            self.runner = None
            self._write(["CUDA error: out of memory"])
            raise Refused(500, "an error was encountered while running the model: CUDA error")
        reading = self._work(*runner.prompt_seconds(fresh, len(tokens)))
        yield saving + reading
        count = min(n if (n := options.get("num_predict", 0)) > 0 else ANSWER_TOKENS, ANSWER_TOKENS)
        pace = self._work(*runner.token_seconds(len(tokens) + count / 2)) / self._drafting(tokens)
        for number in range(count):
            yield pace * (1 + SHARED_STEP * (self.answering - 1)) if number else 0.0
            piece = self._next_word(text, is_raw=body.get("raw"))
            chunk = {"model": body["model"], "response": piece, "done": False}
            if body.get("logprobs"):
                top = self._logprobs(text)[: body.get("top_logprobs", 0) or 1]
                chunk["logprobs"] = [top[0] | {"top_logprobs": top}]
            text += piece
            yield chunk
        self.busy, answering = [], max(pace * (count - 1), 1e-6)
        self._write(logbook.drafted(runner, count))
        yield last | {
            "done_reason": "stop" if count == ANSWER_TOKENS else "length",
            **({} if body.get("raw") else {"context": [1] * (len(whole) + count)}),
            "total_duration": last["load_duration"] + int((saving + reading + answering) * 1e9),
            "prompt_eval_count": len(tokens),
            **({"prompt_eval_cached_count": len(tokens) - fresh} if self.has_lists else {}),
            "prompt_eval_duration": int(reading * 1e9),
            "eval_count": count,
            "eval_duration": int(answering * 1e9),
        }

    def _fitted(self, tokens, truncate):
        limit = self.runner.context - self.new
        if len(tokens) <= limit:
            return tokens
        if not truncate and self.new:
            raise Refused(400, '{"error":{"message":"request exceeds the available context size"}}')
        if not truncate:
            raise Refused(400, "the input length exceeds the context length")
        kept = limit // 2 + 2 if self.new else limit
        rest = f"limit={kept} prompt={len(tokens)} keep=4 new={kept}"
        self._write([logbook.slog("runner.go:153", "truncating input prompt", rest, "WARN")])
        return tokens[:4] + tokens[4 - kept :]

    def _work(self, seconds, busy):
        self.busy = [min(part / seconds, 1) for part in busy]
        return seconds * math.exp(self.random.gauss(0, self.noise))

    def _drafting(self, tokens):
        """N-gram drafting remembers earlier requests of this load, whatever their first tokens."""
        tail = "".join(tokens[-40:])
        repeated = tail in self.remembered and self.runner.ngram != "none"
        self.remembered.add(tail)
        return 3 if repeated else self.runner.drafting()

    def _next_word(self, text, is_raw):
        """Like any model, it can count, and goes on with a line that it has just read."""
        *_, before, line = ["", *text.split("\n")]
        if is_raw and (counted := re.search(r"\d, \d, (\d+),$", line)):
            return f" {int(counted[1]) + 1},"
        if is_raw and line and before.startswith(line) and before != line:
            return re.match(r" ?\w+|.", before[len(line) :])[0]
        return _WORDS[zlib.crc32(f"{text[-60:]}{len(text)}".encode()) % len(_WORDS)]

    def _logprobs(self, text):
        logits = [-0.35 * rank for rank in range(len(_WORDS))]
        for kind, drifts in (("quantization", WEIGHT_DRIFT), ("cache_type", CACHE_DRIFT)):
            value = getattr(self.runner, kind)
            draws, spread = (
                random.Random(f"{kind} {value} {len(text)}"),
                (2.4 * drifts[value]) ** 0.5,
            )
            logits = [logit + draws.gauss(0, spread) for logit in logits]
        total = math.log(sum(map(math.exp, logits)))
        return [
            {"token": word, "logprob": logit - total, "bytes": list(word.encode())}
            for logit, word in sorted(zip(logits, _WORDS, strict=True), reverse=True)
        ]

    def _load(self, stored, options):
        key = [stored.blob, *(options.get(option) for option in _LOAD_OPTIONS)]
        layers = options.get("num_gpu", -1)
        if self.runner and key == self.key and layers in (-1, self.runner.options.get("num_gpu")):
            return
        self.runner, self.cached, self.remembered, self.deepest, self.busy = None, [], set(), 0, []
        self.kept_bytes = 0
        if self.variables.get("STANDIN_CONVERTS"):
            self.library.convert(stored)
        settings = options, _configured(self.variables), self.new
        runner = Runner(self.machine, self.devices(), stored.model, stored.quantization, *settings)
        self._write(logbook.launch(runner, stored))
        yield runner.load_seconds()
        try:
            runner.check()
        except LoadFailed as failure:
            line, memory = failure.args
            self._write([line])
            what = "llama-server" if self.new else "llama runner"
            cause = "cudaMalloc failed: out of memory" if memory else "exit status 1"
            raise Refused(500, f"{what} process has terminated: {cause}") from None
        self.runner, self.stored, self.key = runner, stored, key
        self._write(logbook.loaded(runner, stored, runner.load_seconds()))

    def devices(self):
        """CUDA numbers the fastest card first, unless it is told to go by the bus as NVML does."""
        cards = list(enumerate(self.machine.cards))
        if self.variables.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            cards.sort(key=lambda pair: -pair[1].tflops)
        chosen = [(str(number), *pair) for number, pair in enumerate(cards)]
        names = {"CUDA": "CUDA_VISIBLE_DEVICES", "ROCm": "ROCR_VISIBLE_DEVICES"}
        wanted = self.variables.get(names.get(cards[0][1].library)) if cards else None
        if wanted is None and cards and cards[0][1].library == "ROCm":
            wanted = self.variables.get("HIP_VISIBLE_DEVICES")
        if wanted is not None:
            chosen = [
                (word, index, card)
                for word in filter(None, wanted.split(","))
                for number, index, card in chosen
                if word == number or card.uuid.startswith(word)
            ]
        return [
            Device(card, index, f"{card.library}{place}", self._free(index), word)
            for place, (word, index, card) in enumerate(chosen)
        ]

    def _free(self, index):
        card = self.machine.cards[index]
        return (card.mib - card.taken_mib) * MIB - self.others(index)

    def _through_vulkan(self):
        """The cards that are hidden from their own library. They are only listed here."""
        if not (self.new and self.machine.has_vulkan) or self.variables.get("OLLAMA_VULKAN") == "0":
            return []
        seen = {device.index for device in self.devices()}
        return [
            Device(replace(card, library="Vulkan"), n, f"Vulkan{n}", self._free(n), str(n))
            for n, card in enumerate(self.machine.cards)
            if n not in seen
        ]

    def _running(self):
        runner = self.runner
        on_gpu = sum(map(runner.buffers, runner.devices))
        host = runner.host_weights() + runner.host_cache() - runner.embedding * bool(on_gpu)
        unseen = runner.experts_by_hand and runner.offloaded > runner.model.blocks
        named = "mlx" if self.stored.runner == "mlx" else "llamacpp"
        on_gpu += self.kept_bytes * (named == "mlx")
        row = self.library.row(self.stored)
        row["details"].pop("runner", None)
        return row | {
            "size": on_gpu + host * (host > MIB and not unseen),
            "expires_at": "2318-01-01T00:00:00Z",
            "size_vram": on_gpu,
            "context_length": runner.context,
            **({"runner": named} if self.has_lists else {}),
        }

    def _write(self, lines):
        self.log("".join(f"{line}\n" for line in lines))
