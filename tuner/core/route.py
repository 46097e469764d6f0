"""The routes on which Ollama takes work for a model."""

from enum import StrEnum

ROUTE = "_route"  # in a call's body, where that isn't /api/generate or /api/chat; never sent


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
    def answer_limit_key(self) -> str:
        """What stands for num_predict on a route that isn't native."""
        return "max_output_tokens" if self is Route.OPENAI_RESPONSES else "max_tokens"

    @property
    def embeds(self) -> bool:
        return self in (Route.EMBED, Route.OLD_EMBED, Route.OPENAI_EMBED)
