"""What the server's log says it really did, in the wording of every supported release."""

import re
from dataclasses import dataclass, field

from tuner.core.config import Config
from tuner.core.outcome import Status
from tuner.core.sizing import LLAMA_RUNNER, LLAMA_SERVER, OLLAMA_ENGINE
from tuner.ollama.devices import real_loads

_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|cudaMalloc failed|failed to allocate|unable to allocate|cannot be allocated"
    r"|requires more (system )?memory|ErrorOutOfDeviceMemory|signal: killed|bad_alloc",
    re.IGNORECASE,
)
_TOO_LONG = re.compile(r"exceeds the (available )?context (length|size)")
_COMPLAINT = re.compile(r"level=ERROR|^Error:|^panic:|\berror\b|failed|requires flash_attn")
_LAUNCH = re.compile(r'msg="starting llama[ -]server" cmd="(.*)"')
_COMMIT = re.compile(r'request="\{Operation:commit (.*)\}"')
_FLASH = re.compile(
    r"(?:flash_attn += |Flash Attention (?:was auto, set to |not supported, set to )?)"
    r"(enabled|disabled|1|0)\b"
)


@dataclass(frozen=True)
class Load:
    """One load of a model. `settings` lacks whatever the log doesn't show."""

    settings: Config
    runner: str
    engine: str = ""
    further: Config = field(default_factory=dict)  # knobs that few searches name


def read_load(log: str) -> Load:
    found: dict[str, str | None] = {}
    if command := _last(_LAUNCH, log):
        found = _from_command(command)
    if request := _last(_COMMIT, log):
        found = _from_request(request)
    # The runner's own report comes last, and outranks what it was asked for. llama-server
    # prints it once for each trial fit too, so only the final one counts.
    report = {
        "flash_attention": _last(_FLASH, log),
        "kv_cache_type": _last(r"(?:KV self size|llama_kv_cache\w*: +size) .*K \((\w+)\)", log),
        "num_batch": _last(r"\bn_batch += (\d+)", log) if not found.get("num_batch") else None,
        "num_thread": _last(r"system_info: n_threads = (\d+)", log),
        "num_gpu": _last(r"offloaded (\d+)/\d+ layers to GPU", [*real_loads(log), log][0]),
    }
    found |= {name: text for name, text in report.items() if text}
    settings: Config = {}
    for name, text in found.items():
        if name == "flash_attention" and text:
            settings[name] = text.lower() in ("enabled", "true", "on", "1")
        elif text:
            settings[name] = int(text) if text.isdecimal() else text
    total, slots = settings.get("num_ctx"), settings.get("num_parallel", 1)
    if isinstance(total, int) and isinstance(slots, int):
        settings["num_ctx"] = total // slots
    runner = "mlx" if re.search(r"starting mlx|--mlx-engine", log) else "ggml"
    engine = OLLAMA_ENGINE if re.search(r"--ollama-engine --model", log) else LLAMA_RUNNER
    engine = LLAMA_SERVER if 'msg="starting llama-server"' in log else engine
    return Load(settings, runner, engine, _further(log, command or "") if found else {})


def classify(words: str) -> Status:
    if _TOO_LONG.search(words):
        return Status.TRUNCATED
    if "server busy" in words:
        return Status.REFUSED
    return Status.OUT_OF_MEMORY if _OUT_OF_MEMORY.search(words) else Status.CRASHED


def last_words(log: str) -> str:
    """The line that best explains a failure. Debug lines are never quoted: they hold prompts."""
    lines = [line for line in log.splitlines() if not re.search(r"level=(DEBUG|TRACE|INFO)", line)]
    for pattern in (_OUT_OF_MEMORY, _COMPLAINT):
        if telling := [line for line in lines if pattern.search(line)]:
            return re.sub(r"^time=.*? msg=", "", telling[0]).strip()[:300]
    return ""


def _further(log: str, command: str) -> Config:
    drafting = re.findall(r"adding speculative implementation '([\w-]+)'", log)
    drafted = _last(r"--spec-draft-n-max (\d+)", command)
    main = _last(r'selecting requested single GPU.*?" requested_main_gpu=(\d+)', log)
    split = "row" if "_Split model buffer" in log else "layer"
    found: Config = {
        "main_gpu": int(main) if main else None,
        "split_mode": "tensor" if "Meta() model buffer" in log else split,
        "speculation": next((kind for kind in drafting if kind.startswith("ngram")), "none"),
        "draft_num_predict": int(drafted) if drafted and drafting else 0,
    }
    if mapped := _last(r"(?:\(mmap = |UseMmap:)(true|false)", log):
        found["use_mmap"] = mapped == "true"
    elif command:
        found["use_mmap"] = not re.search(r"--no-mmap|--load-mode (none|dio)", command)
    return found


def _from_command(command: str) -> dict[str, str | None]:
    def flag(names: str) -> str | None:
        return _last(rf" (?:{names}) (\w+)", command)

    return {
        "num_ctx": flag("-c|--ctx-size"),
        "num_batch": flag("-b|--batch-size"),
        "num_thread": flag("-t|--threads"),
        "num_parallel": flag("-np|--parallel"),
        "num_gpu": flag("-ngl|--n-gpu-layers"),
        "flash_attention": _last(r" --flash-attn (on|off)\b", command),
    }


def _from_request(request: str) -> dict[str, str | None]:
    def value(name: str) -> str | None:
        return _last(rf"\b{name}:(\w+)", request)

    flash = value("FlashAttention")
    return {
        "num_ctx": value("KvSize"),
        "num_batch": value("BatchSize"),
        "num_thread": value("NumThreads"),
        "num_parallel": value("Parallel"),
        "num_gpu": value("GPULayers") or "0",
        "flash_attention": None if flash == "Auto" else flash,
        "kv_cache_type": value("KvCacheType") or "f16",
    }


def _last(pattern: str | re.Pattern[str], text: str) -> str | None:
    matches: list[str] = re.findall(pattern, text)
    return matches[-1] if matches else None
