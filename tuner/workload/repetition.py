"""How much of an answer could be guessed from the text before it."""

RUN_CHARACTERS = 40  # about the dozen tokens that n-gram drafting must match first
_STEP = 8


def repeated_share(prompt: str, answer: str) -> float:
    """The share of the answer's runs of characters that have occurred before."""
    starts = range(0, len(answer) - RUN_CHARACTERS + 1, _STEP)
    whole = prompt + answer
    repeated = sum(
        whole.find(answer[start : start + RUN_CHARACTERS]) < len(prompt) + start for start in starts
    )
    return repeated / max(len(starts), 1)
