"""The routes on which Ollama takes work for a model."""

from enum import StrEnum


class Route(StrEnum):
    GENERATE = "/api/generate"
    CHAT = "/api/chat"
    EMBED = "/api/embed"
    OLD_EMBED = "/api/embeddings"
    OPENAI_CHAT = "/v1/chat/completions"
    OPENAI_COMPLETIONS = "/v1/completions"
    OPENAI_RESPONSES = "/v1/responses"
    OPENAI_EMBED = "/v1/embeddings"
    ANTHROPIC = "/v1/messages"

    @property
    def is_native(self) -> bool:
        """Only these take `options`, such as num_ctx."""
        return self.startswith("/api/")

    @property
    def embeds(self) -> bool:
        return self in (Route.EMBED, Route.OLD_EMBED, Route.OPENAI_EMBED)
