"""Llama 3.1 405B on four H100s, simulated: python -m examples.405b

It shows where the call's time goes, and then tunes it. benchmarks/README.md explains the output.
"""

from pathlib import Path

from benchmarks.gpu.scenarios import SCENARIOS, trial_runner_for
from benchmarks.gpu.virtual import Scenario, simulated
from tuner.cli import main as tune

SPACE = Path(__file__).with_name("405b.yaml")
FITTING_CONTEXT = 13312


def break_down(scenario: Scenario, **changes: int) -> None:
    with simulated(scenario) as world, trial_runner_for(world, {}) as (trial_runner, space):
        world.noise = 0
        outcome = trial_runner(space.baseline | changes)
        runner, sample = trial_runner.server.process.ollama.runner, outcome.sample
        depth = trial_runner.profile.context_needed
        seconds, busy = runner.token_seconds(depth)
        used = sum(runner.taken(device, depth) for device in runner.devices)
        memory = used / sum(card.mib << 20 for card in runner.machine.cards)
        print(
            f"{scenario.version:8}{runner.context:8}{runner.offloaded:7}{memory:8.0%}"
            f"{sum(busy) / len(busy) / seconds:6.0%}{outcome.load_seconds:6.0f}"
            f"{sample.prompt_seconds:7.0f}{sample.answer_seconds:7.0f}"
        )


def search(scenario: Scenario) -> None:
    with simulated(scenario) as world:
        options = {
            "--model": scenario.model,
            "--prompt": scenario.prompt,
            "--answer-tokens": scenario.answer_tokens,
            "--space": SPACE,
            "--trials": 12,
            "--storage": world.folder / "studies.db",
            "--out": world.folder / "tuned",
        }
        words = [str(word) for pair in options.items() for word in pair]
        tune([*words, "--no-pull"], standalone_mode=False)
        print(f"\nThat took {world.now / 3600:.1f} simulated hours.")


if __name__ == "__main__":
    old, new = SCENARIOS["4xh100"], SCENARIOS["4xh100-new"]
    print("All figures are simulated. Memory and busy are the GPUs'; the rest are seconds.\n")
    print("Ollama   context layers  memory  busy  load prompt answer")
    break_down(old)
    break_down(old, num_ctx=FITTING_CONTEXT)
    break_down(new)
    for scenario in (old, new):
        print(f"\n== Tuning on Ollama {scenario.version} ==", flush=True)
        search(scenario)
