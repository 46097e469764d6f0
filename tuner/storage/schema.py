"""Format 1: every key that a study stores in Optuna's database.

Types and their fields may be renamed freely, as long as the strings here stay. A new field needs
a default and a place in `_ONLY_WHEN_SET`. Any other change needs a new format and a migration.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from enum import Enum, StrEnum
from typing import Any, Self, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter, with_config

from tuner.core.comparison import Comparison, Difference
from tuner.core.decision import Decision, Offer, OtherModel, Speedup
from tuner.core.outcome import Drift, Fill, GpuShare, GpuUse, Memory, Outcome, Sample, Timing, Trial
from tuner.core.profile import WorkloadProfile
from tuner.core.requirement import Requirement
from tuner.core.route import Route
from tuner.core.sizing import Card, Shape, Sizing, Weights
from tuner.hardware.gpu import Gpu
from tuner.hardware.machine import Machine
from tuner.ollama.modelfile import Instruction
from tuner.space.space import Space
from tuner.space.spec import Spec
from tuner.study.evidence import Evidence, Limits
from tuner.study.identity import Identity
from tuner.study.records import (
    Fault,
    ModelSource,
    Record,
    Repeat,
    Texts,
    UsersModelfile,
    WeightsFile,
)
from tuner.workload.messages import Turn
from tuner.workload.request import Request, texts_of
from tuner.workload.workload import Source

T = TypeVar("T")

FORMAT = 1
PREFIX = "tuner:"  # of all the tuner's attributes, on a study or on a trial


class Attribute(StrEnum):
    FORMAT = "format"
    RECORD = "record"
    EVIDENCE = "evidence"
    DECISION = "decision"
    TEXTS = "texts"
    UPDATED = "updated"
    OUT = "out"
    EXHAUSTED_WITHIN = "spent within"
    LEADER = "leader"
    CONCLUSIONS = "conclusions"
    # Each of these is a group, with a row `name:member` for each member.
    MODEL_SOURCE = "recipe"
    REPEAT = "repeat"
    WORKER = "worker"  # on a trial, the one that asked for it
    # On a trial.
    TRIAL = "trial"


@dataclass(frozen=True)
class _StoredRequest:
    """A body with its texts apart from its other fields, or else whole and with its route."""

    prompt: str  # the user's last turn
    source: str
    before: tuple[tuple[str, str], ...] = ()  # system text, and a chat's history
    chat: bool = False
    fields: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    route: str = ""

    @classmethod
    def of(cls, request: Request) -> Self:
        *before, last = request.turns
        texts = texts_of(request.route, request.turns)
        fields = {name: item for name, item in request.payload.items() if name not in texts}
        chat = request.route is Route.CHAT
        apart = cls(last.text, request.source, tuple(before), chat, fields, request.weight)
        if apart.request().sha256 == request.sha256:
            return apart
        return cls("", request.source, (), chat, request.payload, request.weight, request.route)

    def request(self) -> Request:
        if self.route:
            return Request(self.fields, self.source, Route(self.route), self.weight)
        route = Route.CHAT if self.chat else Route.GENERATE
        turns = [*map(Turn._make, self.before), Turn("user", self.prompt)]
        return Request(self.fields | texts_of(route, turns), self.source, route, self.weight)


@dataclass(frozen=True)
class _StoredTexts:
    requests: list[_StoredRequest]
    answers: dict[int, list[str]] = field(default_factory=dict)


def _keys(same: str, **renamed: str) -> dict[str, str]:
    """The stored key of each field. Those in `same` are called alike in the code."""
    return {key: key for key in same.split()} | renamed


_LATER_IN_SHAPE = (
    "mixers feeds layer_heads layer_kv_heads layer_feed_forward state recurrent_parameters "
    "gated_attention feed_forward_matrices expert_width dense_counts routed_counts "
    "layer_embedding draft_layers projector index_length"
)
KEYS: dict[type, dict[str, str]] = {
    # The record.
    Record: _keys(
        "identity model layers source program store ollama_version machine settings own prompts "
        "client_options think space context_raised caveats objective gpu_ids diagnosed "
        "without_thinking draft_names",
        profile="job",
    ),
    # A study's name is a hash of these, and users see them where two runs differ.
    Identity: _keys(
        "model quantizations system processor driver",
        prompts="prompt",
        objective="--objective",
        concurrency="--concurrency",
        answer_tokens="--answer-tokens",
        client_options="--client-option",
        think="--think",
        space="search space",
        min_context="--min-context",
        no_server_changes="--no-server-changes",
        ollama_version="Ollama version",
        server_settings="server settings",
        memory_gib="GiB of memory",
        gpus="GPUs",
        host="--host",
        serve_command="--serve-command",
        runner_config="llama.cpp's config.ini",
    ),
    Fault: _keys("cause evidence fix cure"),
    Machine: _keys("system cpu cores threads memory_gib gpus driver"),
    Gpu: _keys("uuid name memory_bytes"),
    Source: _keys("source sha256 characters requests"),
    WorkloadProfile: _keys(
        "prompt_tokens answer_tokens context_floor call_seconds answer_lengths clients embeds "
        "thinking_tokens"
    ),
    Space: _keys("choices fixed baseline defaults sizing placed slow_gpu cures"),
    Sizing: _keys(
        "shape weights cards engine prompt_tokens answer_tokens cache_scale compute_scale "
        "draft_models"
    ),
    Shape: _keys(
        "architecture layers embedding heads kv_heads key_length value_length feed_forward "
        "vocabulary trained_context tied window full_every window_head_length "
        "shared_cache_layers experts experts_used expert_feed_forward shared_feed_forward "
        "dense_layers latent_rank query_rank rope_length caches_latent " + _LATER_IN_SHAPE
    ),
    Weights: _keys("layers experts output embedding total exact projector draft"),
    Card: _keys("name memory_bytes bandwidth tflops hbm id make plain_tflops shared_bytes"),
    # Trials and repeats.
    Trial: _keys("number config outcome searched", machine_id="seat"),
    Repeat: _keys("after of sample", machine_id="seat"),
    Outcome: _keys(
        "status reason sample retaken effective unverified ignored memory load_seconds "
        "restart_seconds gave_up_after answer_limit probe"
    ),
    Memory: _keys("model_bytes gpu_bytes resident_bytes shares spilled_experts"),
    GpuShare: _keys("id name weight_bytes bytes free_bytes spare_bytes"),
    Sample: _keys(
        "timings answer_tokens other_cpu_load other_gpu_load interference gpus fill clients "
        "memory_bytes probed cut_off drafted_tokens accepted_tokens"
    ),
    Timing: _keys(
        "first_token_seconds total_seconds prompt_tokens answer_tokens server_prompt_seconds "
        "server_answer_seconds marks weight answer_length number turn read_tokens"
    ),
    GpuUse: _keys(
        "uuid peak_memory_bytes mean_utilisation mean_watts throttled other_processes "
        "other_memory_bytes phases"
    ),
    Fill: _keys("tokens spare_bytes"),
    # The evidence.
    Evidence: _keys(
        "baseline limits reference drifts unmeasurable checks failures sanity harms drift_formula",
        drift_unavailable="blind",
    ),
    Limits: _keys("max_drift check requirements min_context"),
    Requirement: _keys("name bound"),
    Drift: _keys("divergences same_top_token exhausted"),
    # The decision.
    Decision: _keys(
        "verdict winner speedup note rounds worth modelfile_only searched raced gain_left answers "
        "other_models offers"
    ),
    Offer: _keys("limit decision longest_call"),
    OtherModel: _keys("name exposed_to was_tried failure"),
    Comparison: _keys("requests differences token_limit cures"),
    Difference: _keys("request same_characters changed_fields fields before after"),
    Speedup: _keys("ratio low high"),
    # Model sources and texts.
    ModelSource: _keys("digest tag files instructions parameters modelfile"),
    WeightsFile: _keys("keyword path digest size cached shard"),
    Instruction: _keys("keyword value name"),
    UsersModelfile: _keys("path text stamps other_weights parent parent_digest"),
    _StoredTexts: _keys("requests answers"),
    _StoredRequest: _keys("prompt source before chat fields weight route"),
}

# Left out where empty or as by default, so that a study with no use for them keeps its bytes and
# its name.
_ONLY_WHEN_SET = {
    (Identity, "--host"),
    (Identity, "--serve-command"),
    (Identity, "llama.cpp's config.ini"),
    *((Record, key) for key in ("diagnosed", "without_thinking", "draft_names")),
    *((Sizing, key) for key in ("cache_scale", "compute_scale", "draft_models")),
    *((Space, key) for key in ("slow_gpu", "cures")),
    (Outcome, "probe"),
    (WeightsFile, "shard"),
    *((Sample, key) for key in ("probed", "cut_off", "drafted_tokens", "accepted_tokens")),
    (Memory, "spilled_experts"),
    *((Decision, key) for key in ("raced", "gain_left", "answers", "other_models", "offers")),
    *((Evidence, key) for key in ("sanity", "harms", "drift_formula")),
    (Limits, "min_context"),
    *((WorkloadProfile, key) for key in ("embeds", "thinking_tokens")),
    *((Timing, key) for key in ("number", "turn", "read_tokens")),
    (_StoredRequest, "route"),
    *((Shape, key) for key in _LATER_IN_SHAPE.split()),
    *((Weights, key) for key in ("projector", "draft")),
    *((Card, key) for key in ("make", "plain_tflops", "shared_bytes")),
}


def _auto(names: str) -> Spec:
    return dict.fromkeys(names.split(), "auto")


# What stands for each preset in an identity. Its file can then gain a knob, and rename no study.
PRESETS_IN_IDENTITY: dict[str, Spec] = {
    "default": _auto(
        "num_ctx num_batch num_gpu num_thread quantization flash_attention kv_cache_type gpus "
        "rocm_gpus sched_spread split_mode tensor_split cpu_moe_layers draft_num_predict "
        "speculation"
    ),
    "cpu": {
        "num_gpu": [0],
        **_auto(
            "num_ctx num_batch num_thread use_mmap quantization flash_attention kv_cache_type "
            "draft_num_predict speculation"
        ),
    },
    "long-context": _auto(
        "num_batch num_gpu quantization flash_attention kv_cache_type num_parallel sched_spread "
        "cpu_moe_layers"
    ),
    "multi-gpu": {
        "num_batch": [512, 1024, 2048],
        **_auto(
            "num_ctx num_gpu flash_attention gpus rocm_gpus sched_spread main_gpu split_mode "
            "tensor_split cpu_moe_layers"
        ),
    },
    "quick": {"num_batch": [64, 256, 1024], **_auto("num_ctx num_gpu num_thread flash_attention")},
    "single-gpu": _auto(
        "num_ctx num_batch num_gpu num_thread use_mmap quantization flash_attention "
        "kv_cache_type cpu_moe_layers draft_num_predict speculation"
    ),
}


for _kind, _stored in KEYS.items():
    with_config(ConfigDict(alias_generator=_stored.__getitem__))(_kind)


def dump(value: object) -> Any:
    """As plain JSON values."""
    if isinstance(value, Texts):
        value = _StoredTexts(list(map(_StoredRequest.of, value.requests)), value.answers)
    if is_dataclass(value):
        kind = type(value)
        fields = [(name, key, getattr(value, name)) for name, key in KEYS[kind].items()]
        return {
            key: dump(item)
            for name, key, item in fields
            if (kind, key) not in _ONLY_WHEN_SET or (item and item != getattr(kind, name, None))
        }
    if isinstance(value, Mapping):
        return {str(key): dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def load(kind: type[T], stored: object) -> T:
    if kind is Texts:
        texts = load(_StoredTexts, stored)
        return cast(T, Texts([kept.request() for kept in texts.requests], texts.answers))
    value: T = _adapter(kind).validate_python(stored)  # type: ignore[arg-type]
    return value


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
