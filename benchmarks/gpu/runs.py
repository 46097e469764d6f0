"""Other people's measured speeds, each with the placement that `tune plan` assumes for it.

Which rows count is decided by what they say about themselves, never by their speed.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks.gpu.accuracy import rows
from tuner.core.errors import BadInput
from tuner.core.quantization import canonical
from tuner.estimate import cards, hosts, models, weights
from tuner.estimate.hosts import Host
from tuner.estimate.memory import Settings
from tuner.estimate.placement import Placement, PlacementRequest, place
from tuner.estimate.plan import best_placement
from tuner.estimate.work import Work, prompt_work, token_work

REPOSITORIES = {
    "llmfit": "AlexsJones",
    "sc-inspector-data": "SpareCores",
    "amd-strix-halo-toolboxes": "kyuz0",
    "amd-r9700-ai-toolboxes": "kyuz0",
    "intel-b70-ai-toolboxes": "kyuz0",
}
_TOOLBOXES = {
    "amd-strix-halo-toolboxes": "Radeon 8060S",
    "amd-r9700-ai-toolboxes": "R9700",
    "intel-b70-ai-toolboxes": "Arc Pro B70",
}
_SPARE_CORES_MODELS = {
    "SmolLM-135M": "smollm:135m",
    "qwen1_5-0_5b": "qwen:0.5b",
    "gemma-2b": "gemma:2b",
    "llama-7b": "llama2:7b",
    "phi-4": "phi4:14b",
    "Llama-3.3-70B": "llama3.3:70b",
}
_CORE_COUNTS = (4, 8, 16)  # as people's own machines have
_ATTAINED = 0.75  # a cloud machine has no nominal bandwidth, so its measured one stands for this
# llmfit names processors, but not their memory. Each is taken to have the fastest that it supports.
_MEMORY = {
    "7840HS|8745H": "DDR5-5600",
    "13900HK|7600X3D|7900X": "DDR5-5200",
    "5600X|3700X": "DDR4-3200",
    "10900X": "DDR4-2933 4 channels",
    "E5-2680 v4|E5-2650 v4": "DDR4-2400 4 channels",
}
# Sapphire Rapids, Granite Rapids, Emerald Rapids, Zen 5, and Graviton 3 and later.
_WITH_DDR5 = ("Intel 143", "Intel 173", "Intel 207", "AMD 26", "Neoverse-V1", "Neoverse-V2")
_FIRST_ZEN_4 = 16  # its number as a model of family 25
_WHOLE = PlacementRequest(layers=999, spread=True)


@dataclass(frozen=True)
class Run:
    source: str
    machine: str
    family: str
    model: str
    phase: str
    placement: Placement
    host: Host
    tokens: int  # of the prompt; for an answer, those before its middle
    rate: float
    depth: int = 0

    @property
    def year(self) -> int:
        """Of the build of llama.cpp, which has grown faster."""
        return {"2024": 2024, "scoreboard": 2025, "sc-inspector-data": 2025}.get(self.source, 2026)

    def work(self) -> Work:
        """For each token, so that its price is the inverse of the rate."""
        if self.phase == "answer":
            return token_work(self.placement, self.tokens, self.host)
        work = prompt_work(self.placement, self.tokens, self.host, self.depth)
        return {key: amount / self.tokens for key, amount in work.items()}


def everything(folder: Path) -> list[Run]:
    found = [*published(), *llmfit(folder), *spare_cores(folder), *toolboxes(folder)]
    return merged(found)


def merged(found: list[Run]) -> list[Run]:
    """Repeats of one model on one machine count once, by their median."""
    alike = defaultdict(list)
    for run in found:
        at = run.placement
        where = at.layers, at.cpu_experts, len(at.shares), at.settings.flash_attention
        length = int(max(run.tokens + run.depth, 1024)).bit_length()
        alike[run.source, run.machine, run.model, run.phase, where, length].append(run)
    return [replace(runs[0], rate=median(run.rate for run in runs)) for runs in alike.values()]


def _run(source, gpus, name, quantization, settings, request=None, host=None, family=None):
    """Without its figures. None unless the model and the cards are known, and not guessed."""
    known, host = models.look_up(name), host or Host()
    try:
        on = cards.described(gpus)
    except BadInput:
        return None
    quantization = quantization or (known and known.quantization)
    if not known or known.match == "size" or not quantization:
        return None
    shape = known.shape
    if ":" not in name:  # only Ollama loads a projector unasked
        shape = replace(shape, projector=0, layers=shape.layers - shape.draft_layers)
        shape = replace(shape, draft_layers=0)
    sizes = weights.from_shape(shape, quantization)
    if known.listed_gb:
        sizes = weights.as_listed(shape, sizes, known.listed_gb)
    on = [replace(card, bandwidth=card.bandwidth or host.bandwidth) for card in on]
    if on and on[0].shared_bytes:
        host = replace(host, bandwidth=on[0].bandwidth)
    machine = f"{len(on)}x {on[0].name}" if on else f"{family}, {host.cores} cores"
    family = cards.specification(on[0].name).family if on else family
    placement = best_placement(shape, sizes, settings, on)[0]
    placement = place(shape, sizes, settings, on, request) if request else placement
    return Run(source, machine, family, f"{known.name} {quantization}", "", placement, host, 0, 0)


def published() -> Iterator[Run]:
    for row in rows("speeds"):
        settings = Settings(8192, flash_attention=row["flash"] == "1")
        gpus, quantization = f"{row['count']}x{row['gpu']}", canonical(row["quantization"])
        run = _run(row["series"], gpus, row["model"], quantization, settings, _WHOLE)
        for phase in ("answer", "prompt"):
            for tokens, rate in (pair.split(":") for pair in row[phase].split()):
                tokens = int(tokens) // (2 if phase == "answer" else 1)
                yield replace(run, phase=phase, tokens=tokens, rate=float(rate))


def leaderboard(folder: Path) -> list[dict]:
    data = json.loads((folder / "llmfit/llmfit-core/data/benchmark_cache.json").read_bytes())
    unique = {row["id"]: row for preset in data["presets"].values() for row in preset["rows"]}
    return [r for r in unique.values() if r["engine"]["engineName"] in ("llama.cpp", "ollama")]


def community(folder: Path) -> Iterator[tuple[dict, dict]]:
    for path in sorted(folder.glob("llmfit/llmfit-core/data/community/*/*.json")):
        report = json.loads(path.read_bytes())
        for result in report["results"]:
            if result["provider"] in ("ollama", "llamacpp"):
                yield report["hardware"], result


def gpu_of(hardware: dict) -> str | None:
    if hardware["chipVendor"] != "Apple":
        return hardware["gpuName"]
    family, variant = hardware["chipFamily"], hardware["chipVariant"]
    return f"Apple {family} {variant.removeprefix(family)}"


def llmfit(folder: Path) -> Iterator[Run]:
    for row in leaderboard(folder):
        yield from _leaderboard_runs(row)
    for hardware, result in community(folder):
        name, card = result["model"], cards.specification(hardware["hardwareName"])
        # Ollama may or may not have used an integrated GPU, and MLX is another engine.
        unsure = card and card.memory == "integrated" and result["provider"] == "ollama"
        if not card or unsure or re.search("mlx|nvfp4|mxfp8|mtp", name, re.I):
            continue
        count, host = hardware["gpuCount"], _host(hardware["cpu"], hardware["cpuCores"] // 2)
        gb = hardware["ramGb"] if card.shared else card.gb
        gpus = f"{count}x{card.name} {gb:.0f}GB"
        if run := _run("llmfit", gpus, name, None, Settings(4096), host=host):
            middle = 50 + result["avgOutputTokens"] / 2
            yield replace(run, phase="answer", tokens=middle, rate=result["avgTps"])


def _leaderboard_runs(row: dict) -> Iterator[Run]:
    flags, hardware, name = row["engineFlags"] or {}, row["hardware"], row["model"]["hfId"]
    command, notes = flags.get("commandSnippet") or "", row["notes"] or ""
    prompt, on_bench = row["promptTokens"] or 0, "llama-bench" in command
    speculates = flags.get("specDecoding") or flags.get("mtpEnabled")
    speculates = speculates or re.search(r"spec-|draft|dflash|mtp", command + notes + name, re.I)
    # A long prompt without a command may or may not have come before the answer.
    unclear = (not command and prompt > 4096) or re.search(r"-ot |override-tensor", command)
    if speculates or unclear or hardware["isHeterogeneousGpu"]:
        return

    def option(pattern: str) -> int | None:
        match = re.search(rf"(?<!\S)(?:{pattern})[ =](\d+)", command)
        return int(match[1]) if match else None

    gpu, cache = gpu_of(hardware), re.search(r"(?:-ctk|--cache-type-k) (q[48]_0)", command)
    if not gpu and not (row["engine"]["backend"] == "cpu" and "Ryzen 7" in hardware["cpu"]):
        return
    before = option("-d") or 0 if on_bench else max(prompt, row["prefillTokens"] or 0)
    settings = Settings(max(before + 512, 4096), cache_type=cache[1] if cache else "f16")
    size = hardware["unifiedMemoryGb"] or hardware["vramGb"]
    gpus = f"{hardware['gpuCount'] or 1}x{gpu} {size:g}GB" if gpu and size else gpu or "none"
    host = _host(f"{hardware['cpu']} {notes}", min(option("-t|--threads") or 8, 8))
    experts = option("--n-cpu-moe|-ncmoe")
    quantization = models.quantization_in(row["engine"]["quantization"])
    run = _run("llmfit", gpus, name, quantization, settings, None, host, "AMD 25")
    layers = flags.get("gpuLayers") or 999
    if run and (experts or 0 < layers <= run.placement.shape.layers):
        request = PlacementRequest(layers, experts, spread=True)
        run = _run("llmfit", gpus, name, quantization, settings, request, host, "AMD 25")
    elif run and gpu and flags.get("gpuLayers") and not re.search("-fitt?", command):
        run = _run("llmfit", gpus, name, quantization, settings, _WHOLE, host)
    if run and row["tokSOut"]:
        yield replace(run, phase="answer", tokens=before + 64, rate=row["tokSOut"])
    if run and on_bench and prompt >= 512 and row["tokSPrefill"]:
        yield replace(run, phase="prompt", tokens=prompt, depth=before, rate=row["tokSPrefill"])


def _host(processor: str, cores: int) -> Host:
    memory = next((text for names, text in _MEMORY.items() if re.search(names, processor)), "")
    return hosts.described(f"{cores} cores {memory}")


def toolboxes(folder: Path) -> Iterator[Run]:
    for repository, card in _TOOLBOXES.items():
        for row in json.loads((folder / repository / "docs/results.json").read_bytes())["runs"]:
            test = re.fullmatch(r"(pp|tg)(\d+)(?: @ d(\d+))?", row["test"] or "")
            # Ollama has no SYCL backend.
            if not test or row["error"] or row["rpc"] or row["env"] == "sycl":
                continue
            tokens, depth = int(test[2]), int(test[3] or 0)
            gpus = f"{2 if row.get('gpu_config') == 'dual' else 1}x{card}"
            settings = Settings(depth + tokens, flash_attention=bool(row["fa"]))
            run = _run(repository, gpus, row["model_clean"], None, settings, _WHOLE)
            if run and test[1] == "tg":
                yield replace(run, phase="answer", tokens=depth + tokens / 2, rate=row["tps_mean"])
            elif run:
                yield replace(run, phase="prompt", tokens=tokens, depth=depth, rate=row["tps_mean"])


def spare_cores(folder: Path) -> Iterator[Run]:
    """Every machine with GPUs, and the first of each processor and number of cores."""
    seen = set()
    for path in sorted(folder.glob("sc-inspector-data/data/*/*/llm/stdout")):
        lines = path.read_text().splitlines()
        if not lines or not (processor := _processor(path.parents[1])):
            continue
        family, host, nodes = processor
        first = json.loads(lines[0])
        on_gpu = first["gpu_info"] and first["n_gpu_layers"] > 0
        key = first["cpu_info"], host.cores
        if not on_gpu and (key in seen or host.cores not in _CORE_COUNTS or nodes > 1):
            continue
        seen |= set() if on_gpu else {key}
        for row in map(json.loads, lines):
            if row["n_gen"] == 128 or row["n_prompt"] == 512:
                yield from _spare_cores_run(row, family, replace(host, cores=row["n_threads"]))


def _spare_cores_run(row: dict, family: str, host: Host) -> Iterator[Run]:
    names = row["gpu_info"].split(", ")
    if row["gpu_info"] and not row["n_gpu_layers"]:  # a fault of the machine or its driver
        return
    name = next(v for k, v in _SPARE_CORES_MODELS.items() if k in row["model_filename"])
    gpus = f"{len(names)}x{names[0]}" if row["gpu_info"] else "none"
    settings = Settings(1024, flash_attention=row["flash_attn"])
    request = PlacementRequest(row["n_gpu_layers"], spread=True)
    spelled = name.replace(":", "-")
    if run := _run("sc-inspector-data", gpus, spelled, "q4_K_M", settings, request, host, family):
        phase, tokens = ("answer", 64) if row["n_gen"] else ("prompt", 512)
        machine = run.machine if row["gpu_info"] else f"{row['cpu_info']}, {host.cores} cores"
        yield replace(run, machine=machine, phase=phase, tokens=tokens, rate=row["avg_ts"])


def _processor(machine: Path) -> tuple[str, Host, int] | None:
    """Its family, its cores and bandwidth, and its number of memory nodes."""
    try:
        listing = (machine / "lscpu/stdout").read_text()
        reads = re.findall(r"^rd 256\.00 ([\d.]+)", (machine / "bw_mem/stdout").read_text(), re.M)
    except FileNotFoundError:
        return None
    field = dict(re.findall(r'"field": "([^"]+):",\s*"data": "([^"]*)"', listing))
    if not reads or "Thread(s) per core" not in field:
        return None
    family = {
        "GenuineIntel": f"Intel {field.get('Model')}",
        "AuthenticAMD": f"AMD {field.get('CPU family')}",
    }.get(field.get("Vendor ID"), field.get("Model name", "other"))
    cores = int(field["CPU(s)"]) // int(field["Thread(s) per core"])
    newer = family in _WITH_DDR5 or (family == "AMD 25" and int(field["Model"]) >= _FIRST_ZEN_4)
    host = Host(cores, float(reads[0]) / 1000 / _ATTAINED, ddr=5 if newer else 4)
    return family, host, int(field.get("NUMA node(s)", 1))
