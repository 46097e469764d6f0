"""What makes two runs one study. Budgets and limits are no part of it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Identity:
    """It holds plain JSON values only. Like machines have the same one."""

    model: str  # the start of its digest
    quantizations: dict[str, str] = field(default_factory=dict)
    prompts: list[str] = field(default_factory=list)
    objective: str = "latency"
    concurrency: int = 1  # 0 stands for `auto`.
    answer_tokens: int | None = None
    client_options: dict[str, Any] = field(default_factory=dict)
    think: bool | None = None
    space: dict[str, Any] = field(default_factory=dict)
    min_context: int = 0
    no_server_changes: bool = False
    ollama_version: str = ""
    server_settings: dict[str, str] = field(default_factory=dict)
    system: str = ""
    processor: list[str] = field(default_factory=list)
    memory_gib: int = 0
    gpus: list[str] = field(default_factory=list)
    driver: str | None = None
    host: str | None = None
    serve_command: str | None = None  # its hash
    runner_config: str | None = None  # the hash of llama.cpp's config.ini
