"""The names in a request's body, and the routes that each is a sign of."""

from collections.abc import Collection
from typing import Any

from tuner.core.errors import did_you_mean
from tuner.core.route import Route
from tuner.workload.json_values import without_repeats

NATIVE = frozenset(route for route in Route if route.is_native)
EMBEDDING = frozenset(route for route in Route if route.embeds)
GENERATING = frozenset(Route) - EMBEDDING
OPENAI = frozenset(Route) - NATIVE - {Route.ANTHROPIC}
ANTHROPIC = frozenset({Route.ANTHROPIC})
RESPONSES = frozenset({Route.OPENAI_RESPONSES})

LIST_KEYS = ("prompt", "messages", "input")
EXPECTED_KEYS = (
    "expected",
    *(f"expected_{what}" for what in ("answer", "output", "response", "result", "label")),
    *("correct_answer", "ground_truth", "ideal"),
)
NOT_SENT = ("model", "stream", "stream_options", "keep_alive", "weight", "id", *EXPECTED_KEYS)
SIGNS = {
    name: routes
    for names, routes in (
        ("options think format images keep_alive truncate shift raw template context", NATIVE),
        ("system", NATIVE | ANTHROPIC),
        ("temperature top_p max_tokens tool_choice", GENERATING - NATIVE),
        ("max_completion_tokens response_format stream_options logit_bias", OPENAI & GENERATING),
        ("seed stop frequency_penalty presence_penalty", OPENAI & GENERATING),
        ("reasoning reasoning_effort parallel_tool_calls store", RESPONSES | {Route.OPENAI_CHAT}),
        ("stop_sequences top_k thinking output_config anthropic_version", ANTHROPIC),
        ("instructions max_output_tokens previous_response_id truncation include text", RESPONSES),
        ("tools tool_calls suffix", GENERATING),
        ("dimensions", EMBEDDING),
        ("encoding_format", EMBEDDING & OPENAI),
    )
    for name in names.split()
}
BODY_KEYS = frozenset({*LIST_KEYS, *NOT_SENT, *SIGNS})
MESSAGE_KEYS = frozenset(
    {"role", "content", "type", "thinking", "name", "tool_name", "tool_calls", "images"}
)


def spelled(holder: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """With the known names in lower case, as Ollama reads them in any. Others stay as they are."""
    if all(name in known for name in holder):
        return holder
    plain = ((name.strip().lower(), name, value) for name, value in holder.items())
    return without_repeats([(low if low in known else name, value) for low, name, value in plain])


def misspelling(holder: dict[str, Any], wanted: Collection[str]) -> str:
    """Sentences to append to a message, if an unknown name is close to a wanted one."""
    for name in holder:
        is_known = name in BODY_KEYS or name in MESSAGE_KEYS
        if not is_known and (guess := did_you_mean(name.lower(), wanted)):
            return f" It has {name!r}.{guess}"
    return ""


def objects(listed: Any) -> list[dict[str, Any]]:
    """Those in a list, of a body that is yet to be checked."""
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []
