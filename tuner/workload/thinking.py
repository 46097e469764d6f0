"""How each route's body says whether, and how hard, the model is to think."""

from dataclasses import replace

from tuner.core.route import Route
from tuner.workload.request import Request

Level = bool | str

_KEYS = ("think", "reasoning", "reasoning_effort", "thinking")


def names_level(request: Request) -> bool:
    return any(key in request.payload for key in _KEYS)


def at_level(request: Request, level: Level | None) -> Request:
    """Without a level it stays as it is."""
    if level is None:
        return request
    route = request.route
    body = {name: item for name, item in request.payload.items() if name not in _KEYS}
    effort = {False: "none", True: None}.get(level) if isinstance(level, bool) else level
    if route.is_native:
        body["think"] = level
    elif route is Route.ANTHROPIC and isinstance(level, bool):
        body["thinking"] = {"type": "enabled" if level else "disabled"}
    elif route is Route.ANTHROPIC:
        body["output_config"] = {**body.get("output_config", {}), "effort": level}
    elif effort and route is Route.OPENAI_RESPONSES:
        body["reasoning"] = {"effort": effort}
    elif effort:
        body["reasoning_effort"] = effort
    return replace(request, payload=body)
