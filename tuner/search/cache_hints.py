"""The first trials for a conversation that is read again at each turn."""

from tuner.core.values import Config
from tuner.knobs import knob
from tuner.study.study import Study

REREAD_SHARE = 0.5


def cache_hints(study: Study) -> list[Config]:
    """One for each knob that can keep the cache, unless Ollama's counts show that it is kept."""
    sample = study.trials[0].outcome.sample
    later = [timing for timing in sample.timings if timing.turn > 1] if sample else []
    read = sum(timing.read_tokens or timing.prompt_tokens for timing in later)
    if read <= REREAD_SHARE * sum(timing.prompt_tokens for timing in later):
        return []
    hints: list[Config] = []
    # Those that take no memory at the load come first.
    for name in sorted(study.space.choices, key=lambda name: bool(knob(name).takes_memory)):
        numbers = [value for value in study.space.choices[name] if isinstance(value, int)]
        if knob(name).keeps_cache and numbers:
            hints.append({name: max(numbers)})
    return hints
