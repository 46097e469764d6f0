"""What is tuned on each simulated machine."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.gpu.virtual import Scenario, World
from tests.standin import NEW, OLD
from tuner.commands.steps.derive_space import derive_space, gather_variants, names_in_a_config
from tuner.commands.steps.server_setup import private_ollama
from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.measure.calibration import calibrate
from tuner.measure.trial_runner import TrialRunner
from tuner.space.space import Space
from tuner.space.spec import Spec
from tuner.workload.reading import load_workload

SCENARIOS = {
    "8gb-context": Scenario("8gb", OLD, "llama3.1:8b", ("q4_K_M",), 9000, 300, {"num_ctx": 32768}),
    "8gb-spill": Scenario("8gb", OLD, "qwen2.5:14b", ("q4_K_M", "q3_K_M"), 2000, 300),
    "8gb-experts": Scenario("8gb", NEW, "qwen3:30b", ("q4_K_M",), 2000, 300),
    "24gb": Scenario("24gb", OLD, "qwen2.5:32b", ("q4_K_M",), 6000, 400),
    "24gb-new": Scenario("24gb", NEW, "qwen2.5:32b", ("q4_K_M",), 12000, 400),
    "pair": Scenario("pair", NEW, "qwen2.5:32b", ("q4_K_M",), 12000, 400),
    "pair-spill": Scenario("pair", OLD, "llama3.1:70b", ("q4_K_M",), 2000, 300),
    "4xh100": Scenario("4xh100", OLD, "llama3.1:405b", ("q4_K_M",), 8000, 500),
    "4xh100-new": Scenario("4xh100", NEW, "llama3.1:405b", ("q4_K_M",), 8000, 500),
    "8xh100": Scenario("8xh100", NEW, "llama3.1:405b", ("q4_K_M", "q8_0"), 8000, 500),
}


@contextmanager
def trial_runner_for(world: World, spec: Spec) -> Iterator[tuple[TrialRunner, Space]]:
    scenario = world.scenario
    workload = load_workload(scenario.prompt, [], {}, None, scenario.answer_tokens)
    with private_ollama(None, scenario.model, workload, Progress(), Deadline()) as setup:
        gather_variants(setup.server.variants, spec, pull=False)
        found = calibrate(
            setup.server, setup.server.own_config(names_in_a_config(spec)), 0, Progress()
        )
        space, _ = derive_space(setup, spec, found, server_changes=True)
        yield TrialRunner(setup.server, found.profile, found.baseline, []), space
