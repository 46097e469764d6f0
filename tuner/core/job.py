"""The work that every trial must do, as the first call revealed it."""

from dataclasses import dataclass

NONCE_TOKENS = 16  # the most that the nonce before each prompt takes
SHORT_ANSWER_TOKENS = 24  # what a trial decodes; its pace stands for the whole answer


@dataclass(frozen=True)
class Job:
    prompt_tokens: list[int]
    answer_tokens: int
    context_floor: int
    call_seconds: float  # the slowest request with the user's own settings

    @property
    def context_needed(self) -> int:
        return max(self.prompt_tokens) + self.answer_tokens + NONCE_TOKENS
