"""What GGUF files and configs both imply about a model's layers. The rules are llama.cpp's."""

from collections.abc import Sequence

from tuner.core.sizing import FULL, WINDOW

MOST_LAYERS = 4096
# By GGUF's name, where a file doesn't list them. The runner ignores other models' windows.
_WINDOWS = {
    **dict.fromkeys(("gemma2", "gptoss", "gpt-oss"), "WA"),
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "exaone-moe", "llama4"), "WWWA"),
    **dict.fromkeys(("mellum", "olmo2", "olmo3"), "WWWA"),
    **dict.fromkeys(("cohere2moe", "laguna", "smallthinker"), "AWWW"),
    "gemma3": "WWWWWA",
    "gemma3n": "WWWWA",
    "gemma4": "WWWWWA",
    **dict.fromkeys(("lfm2", "lfm2moe"), "W"),
    "plamo3": "WWWWWWWA",
}


def window_pattern(architecture: str, period: int = 0) -> str:
    """The run of windowed and full layers that repeats. `period` changes its length."""
    usual = _WINDOWS.get(architecture, FULL)
    if usual == FULL or not 0 < period <= MOST_LAYERS:
        return usual
    windows = WINDOW * (period - 1)
    return FULL + windows if usual.startswith(FULL) else windows + FULL


def repeating_letters(letters: Sequence[str], usual: str) -> str:
    """The shortest run that repeats. Empty where every layer is the usual one."""
    run = "".join(letters[: _period(letters)])
    return "" if run == usual else run


def repeating_numbers(numbers: Sequence[int]) -> tuple[int, ...]:
    """The shortest run that repeats. Empty where the layers that have a number all agree."""
    return tuple(numbers[: _period(numbers)]) if len(set(numbers) - {0}) > 1 else ()


def state_space(width: int, inner: int, state: int, groups: int, kernel: int) -> tuple[int, int]:
    """The state and parameters of a Mamba or gated delta layer. Mamba 1 has no groups."""
    convolved = inner + 2 * groups * state
    time_steps = 0 if groups else inner * (width // 8 + 3 * state)
    parameters = width * (convolved + 2 * inner) + time_steps
    return max(kernel - 1, 0) * convolved + state * inner, parameters


def short_convolution(width: int, kernel: int) -> tuple[int, int]:
    return width * (kernel - 1), 4 * width * width


def rwkv(width: int, head: int, shifts: int = 2) -> tuple[int, int]:
    """Four square matrices, and small ones that come to about half of a fifth."""
    return width * (shifts + head), 9 * width * width // 2


def _period(values: Sequence[object]) -> int:
    lengths = range(1, len(values))
    return next((n for n in lengths if values[n:] == values[:-n]), len(values))
