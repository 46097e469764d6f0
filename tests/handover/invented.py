"""Studies with invented timings, for all that needs no model to run."""

from dataclasses import replace

from tuner.core.decision import Decision, Round, Speedup, Verdict
from tuner.core.outcome import Memory, Outcome, Sample, Status, Timing
from tuner.core.profile import WorkloadProfile
from tuner.hardware.machine import Machine
from tuner.space.space import Space
from tuner.storage.database import Storage
from tuner.storage.repository import Repository
from tuner.study.evidence import Limits
from tuner.study.identity import Identity
from tuner.study.records import ModelSource, Record
from tuner.workload.workload import Source

BASELINE = {"num_ctx": None, "num_batch": None, "quantization": "f16", "flash_attention": None}
MACHINE = Machine("Linux x86_64", "Some CPU", 2, 2, 16, [], None)
TAGGED = ModelSource("digest", "smol:f16", [], [], {})
# Every character that means something in one of the formats.
AWKWARD = """a "b" 'c' \\ %h $HOME ${X:-y} $(touch ran) `touch ran`; # <!-- --> & é \u2019 😀 \\"""


def sample(seconds, **more):
    return Sample([Timing(seconds * 0.75, seconds, 100, 32)], 32, **more)


def outcome(seconds, **more):
    return Outcome(Status.MEASURED, sample=sample(seconds, **more), memory=Memory(4 * 10**8, 0))


def invent(changes, model_sources=None, name="invented", others=(), **fields):
    """Writes studies.db: a baseline, a winner with these changes, and other trials."""
    trials = [(changes, outcome(2)), *others]
    choices = {}
    for changed, _ in trials:
        for knob, value in changed.items():
            choices.setdefault(knob, []).append(value)
    baseline = dict.fromkeys(choices) | BASELINE | fields.pop("baseline", {})
    record = Record(
        identity=Identity(model="digest"),
        model="smol:f16",
        layers=31,
        source="smol:f16",
        program="ollama",
        store="no-store",
        ollama_version="0.24.0",
        machine=MACHINE,
        settings={},
        own=baseline,
        prompts=[Source("(argument)", "0" * 64, 10)],
        client_options={},
        think=None,
        profile=WorkloadProfile([100], 32, 148, 3.0),
        space=Space(choices, {}, baseline, {"num_ctx": 4096, "num_batch": 512}),
    )
    with Storage("studies.db").opened(writing=True) as storage:
        repository = Repository.create(
            storage.database, name, replace(record, **fields), outcome(3)
        )
        repository.join(Limits(None))
        for changed, result in trials:
            repository.run_trial(baseline | changed, lambda result=result: result)
        for quantization, model_source in (model_sources or {"f16": TAGGED}).items():
            repository.add_variant(quantization, model_source)
        worth = dict.fromkeys(changes, Speedup(1.2, 1.1, 1.3))
        rounds = [Round(1, sample(3 + n / 50), sample(2 + n / 40)) for n in range(5)]
        gain = Speedup(1.5, 1.4, 1.6)
        repository.add(Decision(Verdict.FASTER, 1, gain, None, rounds, worth=worth))
    return repository.study
