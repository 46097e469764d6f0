"""A loaded model: where Ollama's scheduler puts it, what it then takes, and how fast it runs."""

import math
import random
from dataclasses import dataclass, field
from functools import cache

from tests.standin.machines import Card
from tests.standin.models import HEAD, TYPES, tensor_bytes, tensors

MIB = 2**20
# How much of a card's bandwidth each type leaves, after unpacking.
_READ_RATE = {"f16": 1.0, "q8_0": 0.97, "q4_0": 0.95, "q4_K_M": 0.91, "q3_K_M": 0.68}


class LoadFailed(Exception):
    """The runner's last log line, and whether memory was the cause."""


@dataclass
class Device:
    card: Card
    index: int  # on the machine
    label: str
    free: int
    selector: str  # as the user named it, or its number in its library
    layers: list[int] = field(default_factory=list)
    part: float = 1.0  # of each of these layers


@cache
def _sizes(model, quantization):
    """Bytes by layer, the experts' among them, the embedding's, and the weights a token uses."""
    sizes, experts, parameters = [0] * (model.blocks + 1), [0] * (model.blocks + 1), 0
    embedding, *others = tensors(model, quantization)
    for name, dimensions, kind in others:
        layer = int(name.split(".")[1]) if name.startswith("blk") else model.blocks
        sizes[layer] += tensor_bytes(dimensions, kind)
        experts[layer] += tensor_bytes(dimensions, kind) * ("_exps" in name)
        parameters += math.prod(dimensions[:2]) * (model.active if "_exps" in name else 1)
    return sizes, experts, tensor_bytes(*embedding[1:]), parameters


class Runner:
    def __init__(self, machine, devices, model, quantization, options, variables, new):
        self.machine, self.model, self.quantization = machine, model, quantization
        self.options, self.new = options, new
        self.own_engine = not new and model.family == "qwen3moe"
        self.slots = int(variables.get("OLLAMA_NUM_PARALLEL") or 1)
        self.context = min(options["num_ctx"], model.context)
        self.cells = math.ceil(self.context / 256) * 256 * self.slots
        asked = variables.get("OLLAMA_FLASH_ATTENTION")
        self.flash_asked = None if not asked else asked not in ("0", "false", "False")
        self.flash = self.flash_asked is not False
        self.cache_asked = variables.get("OLLAMA_KV_CACHE_TYPE", "")
        honoured = new or self.flash_asked or (self.own_engine and self.flash)
        self.cache_type = self.cache_asked if self.cache_asked and honoured else "f16"
        self.mmap = options.get("use_mmap", bool(devices)) and not self.own_engine
        self.spread = variables.get("OLLAMA_SCHED_SPREAD", "0") not in ("", "0", "false")
        passed = {k[10:]: v for k, v in variables.items() if new and k.startswith("LLAMA_ARG_")}
        self.split = passed.get("SPLIT_MODE", "layer")
        self.proportions = [float(n) for n in passed.get("TENSOR_SPLIT", "").split(",") if n]
        self.cpu_experts = int(passed.get("N_CPU_MOE", 0)) if model.experts else 0
        self.experts_by_hand = bool(self.cpu_experts)
        self.drafted = options.get("draft_num_predict", 0) if new and model.drafts else 0
        self.ngram = passed.get("SPEC_TYPE", "none") if not self.drafted else "none"
        self.draft_file = passed.get("SPEC_DRAFT_MODEL") if self.ngram == "draft-simple" else None
        self.draft_depth = self.drafted or int(passed.get("SPEC_DRAFT_N_MAX", 3))
        self.draft_cutoff = float(passed.get("SPEC_DRAFT_P_MIN", 0))
        self.margin, self.projected = int(passed.get("FIT_TARGET", 1024)) * MIB, []
        self.samples_on_gpu = passed.get("BACKEND_SAMPLING") == "1"
        self.sizes, self.expert_sizes, self.embedding, self.parameters = _sizes(model, quantization)
        self.batch = min(options.get("num_batch") or self._automatic_batch(devices), self.context)
        self.alone, self.devices = False, []
        if devices and options.get("num_gpu") != 0:
            (self._place_new if new else self._place_old)(devices)
        self.devices = [device for device in self.devices if device.layers]
        self.offloaded = len({layer for device in self.devices for layer in device.layers})

    # Memory

    def layer_cache(self, kind=None):
        _, count, size = TYPES[kind or self.cache_type]
        return self.cells * self.model.kv_heads * 2 * HEAD * size // count

    def weights(self, device):
        out = sum(self.expert_sizes[n] for n in device.layers if n < self.cpu_experts)
        return round((sum(self.sizes[n] for n in device.layers) - out) * device.part)

    def cache(self, device):
        layers = sum(n < self.model.blocks for n in device.layers)
        return round(self.layer_cache() * layers * device.part)

    def compute(self, device=None):
        model = self.model
        scores = self.cells * (5 if self.flash else 4.2 * model.heads)
        token = scores + 15 * model.hidden * (model.active or 1) + 20 * model.width
        last = device is None or model.blocks in device.layers or device is self.devices[-1]
        if last and not self.own_engine and not self.new:
            token = max(token, 4.4 * model.words + 9 * model.width)
        return round(self.batch * (token + 9 * self.cells * (len(self.devices) > 1)))

    def buffers(self, device):
        return self.weights(device) + self.cache(device) + self.compute(device)

    def taken(self, device, tokens):
        """With what no log shows: the driver's context, and a pool that grows with the work."""
        pool = min(tokens, self.batch) * self.model.hidden * 2.5
        if self.cache_type != "f16":
            pool += self.layer_cache("f16") * tokens / self.cells
        return self.buffers(device) + device.card.context_mib * MIB + round(pool)

    def host_weights(self):
        return sum(self.sizes) + self.embedding - sum(map(self.weights, self.devices))

    def host_cache(self):
        return max(self.layer_cache() * self.model.blocks - sum(map(self.cache, self.devices)), 0)

    def overflowing(self, tokens):
        return next((d for d in self.devices if self.taken(d, tokens) > d.free), None)

    def check(self):
        if self.new and self.cache_type != "f16" and not self.flash:
            words = "quantized V cache requires flash_attn to be enabled"
            raise LoadFailed(f"llama_init_from_model: {words}", False)
        if self.split == "tensor" and not self.flash:
            words = "SPLIT_MODE_TENSOR requires flash_attn to be enabled"
            raise LoadFailed(f"llama_init_from_model: {words}", False)
        if self.split == "row" and self.devices:
            words = f"device {self.devices[0].label} does not support split buffers"
            raise LoadFailed(f"llama_model_load: error loading model: {words}", False)
        if device := self.overflowing(0):
            raise LoadFailed(
                f"ggml_backend_cuda_buffer_type_alloc_buffer: allocating "
                f"{self.compute(device) / MIB:.2f} MiB on device {device.label[-1]}: "
                "cudaMalloc failed: out of memory",
                True,
            )

    def predicted(self):
        """By the scheduler from 0.30."""
        return sum(self.sizes) + self.embedding + self.layer_cache("f16") * self.model.blocks

    def _automatic_batch(self, devices):
        if not self.new or not self.flash:
            return 512
        batch = 2048 if self.cells > 32768 else 1024 if self.cells > 4096 else 512
        roomy = not devices or self.predicted() < 0.75 * sum(device.free for device in devices)
        return batch if roomy else 512

    def _place_old(self, devices):
        model, wanted = self.model, self.options.get("num_gpu", -1)
        devices = sorted(devices, key=lambda device: -device.free)
        graph = 4 * self.batch * max(1 + 4 * model.width + self.cells * (1 + model.heads), 0)
        graph = max(graph, 4 * self.batch * (model.width + model.words))
        for partial in (False, True):
            reserve = graph + self.sizes[0] + self.layer_cache()
            reserve += partial * model.width * model.words * 105 // 128
            reserve = 457 * MIB + (self.compute() if self.own_engine else reserve)
            partial = partial and not wanted > model.blocks
            layers = list(range(model.blocks + 1 - partial))
            if 0 < wanted <= model.blocks:
                layers = list(range(model.blocks - wanted, model.blocks))
            for count in range(len(devices) if self.spread else 1, len(devices) + 1):
                if self._fill(devices[:count], layers, reserve, balance=1.0):
                    return
        self._fill(devices, layers, reserve, balance=1000.0 if wanted > 0 else None)

    def _fill(self, devices, layers, reserve, balance):
        """From the last layer back, as evenly as whole layers allow. True if all are placed."""
        self.devices, floor = devices, 1 if balance and balance > 1 else 0

        def greedy(scale):
            left = list(layers)
            for device in reversed(devices):
                room = max(device.free - reserve, floor * device.free / 50) * scale
                device.layers = []
                while left and (size := self._layer_bytes(left[-1])) <= room:
                    room -= size
                    device.layers.insert(0, left.pop())
            return not left

        low, high = 0.0, balance or 1.0
        if not greedy(high) or not balance:
            return False
        for _ in range(22):
            low, high = (low, mid) if greedy(mid := (low + high) / 2) else (mid, high)
        return greedy(high)

    def _layer_bytes(self, layer):
        out = self.expert_sizes[layer] * (layer < self.cpu_experts)
        return self.sizes[layer] - out + self.layer_cache() * (layer < self.model.blocks)

    def _place_new(self, devices):
        everything, wanted = self.model.blocks + 1, self.options.get("num_gpu", -1)
        roomiest = max(devices, key=lambda device: device.free)
        if len(devices) > 1 and self.options.get("main_gpu", 99) < len(devices):
            devices, self.alone = [devices[self.options["main_gpu"]]], True
        elif len(devices) > 1 and not self.spread and self.predicted() <= 0.8 * roomiest.free:
            devices, self.alone = [roomiest], True
        self.devices, self.split = devices, "layer" if len(devices) == 1 else self.split
        parts = [*self.proportions, *[0] * 8] if self.proportions and len(devices) > 1 else []
        even = self.split == "tensor"
        parts = parts[: len(devices)] or [1 if even else device.free for device in devices]
        count = min(wanted, everything) if wanted > 0 else everything
        edge = 0.0
        for device, part in zip(devices, parts, strict=True):
            share = part / sum(parts)
            own = [n for n in range(count) if edge <= n / count < edge + share]
            if self.split != "layer":
                own, device.part = range(count), share
            device.layers, edge = [everything - count + n for n in own], edge + share
        self.projected = [(device, self.buffers(device)) for device in devices]
        # Whatever the user sets turns llama-server's own fitting off.
        fixed = wanted > 0 or self.proportions or self.cpu_experts or self.split != "layer"
        if fixed or all(self.buffers(d) + self.margin <= d.free for d in devices):
            return
        reserve, layers = self.margin + self.compute(), list(range(everything))
        while not self._fill(devices, layers, reserve, balance=None) and self.model.experts:
            if self.cpu_experts == self.model.blocks or all(
                any(n in d.layers for d in devices) for n in layers
            ):
                return
            self.cpu_experts += 1

    # Speed

    def load_seconds(self):
        size = sum(self.sizes) + self.embedding
        return 0.9 + size / (self.machine.load_gb_s * 1e9) * (1 if self.mmap else 1.15)

    def saving_seconds(self, tokens):
        size = self.layer_cache() * self.model.blocks * tokens / self.cells
        return size / (self.machine.bus_gb_s * 1e9)

    def drafting(self):
        """How many times faster speculation makes an answer that is new to this load."""
        if self.drafted:
            return (1 - 0.7 ** (self.drafted + 1)) / 0.3 / (1 + 0.17 * self.drafted)
        return {"none": 1, "ngram-mod": 1.12, "draft-simple": 0.8}.get(self.ngram, 1.05)

    def accepted_share(self):
        """Of an answer's tokens."""
        return 0.1 if self.draft_file else 0.6 if self.drafted or self.ngram != "none" else 0

    def _quirk(self, phase):
        """Kernels suit some sizes better than others, in ways that no formula knows."""
        key = f"{phase} {self.batch} {self.quantization} {self.flash} {self.cache_type}"
        return math.exp(random.Random(key).gauss(0, 0.03 if phase == "prompt" else 0.002))

    def _threads(self):
        threads = self.options.get("num_thread") or self.machine.cores
        return min(threads / self.machine.cores, 1) * (0.8 if threads > self.machine.cores else 1)

    def _together(self, seconds):
        return max(seconds, default=0) if self.split != "layer" else sum(seconds)

    def token_seconds(self, depth):
        """The whole, and each device's part."""
        model, used = self.model, self.model.active / (self.model.experts or 1)
        cache = self.layer_cache("f16") * depth / self.cells
        cache *= 2.6 if not self.flash else 1.0 if self.cache_type == "f16" else 1.5

        def read(layer, with_experts):
            experts = self.expert_sizes[layer]
            own = self.sizes[layer] - experts + experts * used * with_experts
            return own / _READ_RATE[self.quantization] + cache * (layer < model.blocks)

        busy = [
            sum(read(n, n >= self.cpu_experts) for n in d.layers) * d.part / (d.card.gb_s * 1e9)
            + len(d.layers) * (95e-6 if model.experts else 42e-6)
            for d in self.devices
        ]
        on_gpu = {layer for device in self.devices for layer in device.layers}
        host = sum(
            self.expert_sizes[n] * used * (n < self.cpu_experts) if n in on_gpu else read(n, True)
            for n in range(model.blocks + 1)
        )
        seconds = self._together(busy) + 2e-4 * len(self.devices)
        seconds += host / (self.machine.memory_gb_s * 1e9 * self._threads() ** 0.5)
        if self.split != "layer":
            seconds += self.machine.exchange_seconds * len(on_gpu)
        return seconds * self._quirk("answer"), busy

    def prompt_seconds(self, tokens, depth):
        model, batches = self.model, math.ceil(tokens / self.batch)
        attention = model.heads * HEAD * model.blocks * (depth - tokens / 2)
        flops = tokens * (2 * self.parameters + attention * (4.5 if self.flash else 17))
        if not self.devices:
            return flops / (self.machine.cores * 55e9 * self._threads()), []
        size = tokens / batches * (4 * model.active / model.experts if model.experts else 1)
        flops *= 1 + 70 / size
        layer = flops / (model.blocks + 1) / 1e12
        busy = [layer * len(d.layers) * d.part / d.card.tflops for d in self.devices]
        busy[0] += layer * (model.blocks + 1 - self.offloaded) / self.devices[0].card.tflops
        seconds, sent = self._together(busy), self.host_weights() - self.embedding
        if self.split != "layer":
            exchanged = tokens * model.width * model.blocks * 5
            seconds += exchanged / (self.machine.bus_gb_s * 1e9)
        elif sent < MIB and not self.own_engine:
            seconds -= 0.55 * (seconds - max(busy)) * (1 - 1 / batches)
        seconds += batches * sent / (self.machine.bus_gb_s * 1e9) * (1.25 if self.mmap else 1)
        return seconds * self._quirk("prompt"), busy
