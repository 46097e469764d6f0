"""Reads a study of format 1 as today's record and observations. Its rows are never changed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tuner.core.decision import Decision, Reason, Speedup, Verdict
from tuner.core.outcome import Drift, Status, Trial
from tuner.core.route import Route
from tuner.knobs.config import from_key
from tuner.storage.schema import load
from tuner.study.evidence import Drifted, Failure, Finding, Limits, Reference, Run, Test, Tested
from tuner.study.observations import Exported, Observation, Variant
from tuner.study.records import ModelSource, Record, Repeat, Texts
from tuner.workload.messages import Turn
from tuner.workload.request import Request, texts_of

Row = Mapping[str, Any]

_IDENTITY_KEYS = {
    "prompt": "prompts",
    "search space": "space",
    "Ollama version": "ollama_version",
    "server settings": "server_settings",
    "GiB of memory": "memory_gib",
    "GPUs": "gpus",
    "llama.cpp's config.ini": "runner_config",
}
_FAIR_TRIALS = 9  # With fewer, format 1 showed a stored `no-gain` as unconfirmed.
_FEW_ALIKE = 0.4


def migrated(shown: Row, hidden: Row, trials: Sequence[Row]) -> tuple[Record, list[Observation]]:
    """Takes the study's user and system attributes, and what its trials stored."""
    # A user attribute with this mark has its text in the system attribute of the same name.
    rows = {n: row for n, row in shown.items() if "tuner:withheld" not in json.dumps(row)}
    rows |= hidden
    record = _record(rows["record"])
    timed = [_trial(row) for row in trials]
    observations: list[Observation] = [*timed]
    if evidence := rows.get("evidence"):
        observations += _findings(evidence, record)
    for name, row in sorted(rows.items()):
        group, _, member = name.partition(":")
        if group == "repeat":
            observations.append(load(Repeat, row | {"machine_id": row.get("seat", "")}))
        elif group == "recipe":
            observations.append(Variant(member, load(ModelSource, row)))
        elif group == "texts":
            answers = {int(number): texts for number, texts in row.get("answers", {}).items()}
            observations.append(Texts(list(map(_request, row["requests"])), answers))
        elif group == "out":
            observations.append(Exported(row))
    if row := rows.get("decision"):
        decision = load(Decision, _decision(row))
        is_short = len(timed) <= record.space.count_changes(_FAIR_TRIALS)
        if decision.verdict is not Verdict.NO_GAIN:
            observations.append(decision)
        elif is_short and not rows.get("spent within"):
            unknown = Decision(Verdict.UNCONFIRMED, 0, Speedup(1), Reason.UNTRIED, decision.rounds)
            observations.append(unknown)
        elif row.get("searched") == sum(trial.searched for trial in timed):
            observations.append(decision)
    return record, observations


def _record(row: Row) -> Record:
    identity = {
        _IDENTITY_KEYS.get(name, name.removeprefix("--").replace("-", "_")): value
        for name, value in row["identity"].items()
    }
    return load(Record, {**row, "identity": identity, "profile": row["job"]})


def _trial(row: Row) -> Trial:
    trial = load(Trial, {**row, "machine_id": row.get("seat", "")})
    outcome = trial.outcome
    if outcome.status is Status.OUT_OF_MEMORY and "signal: killed" in outcome.reason:
        return replace(trial, outcome=replace(outcome, status=Status.INTERRUPTED))
    return trial


def _findings(row: Row, record: Record) -> Iterator[Finding]:
    yield Run(load(Limits, row["limits"]), row.get("blind", ""))
    if reference := row.get("reference"):
        yield Reference(reference)
    for name, stored in row["drifts"].items():
        yield Drifted(from_key(name), reference, drift := load(Drift, stored))
        # The first formula for drift hid nonsense, but its count of equal top tokens shows it.
        is_hidden = "drift_formula" not in row and not record.profile.embeds
        if is_hidden and drift.same_top_token < _FEW_ALIKE:
            why = "it writes nonsense: it hardly ever predicts the same token"
            yield Tested(Test.SANITY, from_key(name), why)
    for name, (status, reason) in row["failures"].items():
        yield Failure(from_key(name), Status(status), reason)
    tests = {
        "unmeasurable": Test.MEASURABLE,
        "checks": Test.CHECK,
        "sanity": Test.SANITY,
        "harms": Test.OTHER_MODELS,
    }
    for stored_as, test in tests.items():
        for name, why in row.get(stored_as, {}).items():
            if why.startswith("it gave no answer to check"):
                yield Failure(from_key(name), Status.INTERRUPTED, why)
            else:
                yield Tested(test, from_key(name), why)


def _decision(row: Row) -> Row:
    """Its rounds name no challenger, so those of a `no-gain` get the baseline's number."""
    pairs = [*row["rounds"], *((None, after) for after in row.get("raced", []))]
    rounds = [{"challenger": row["winner"], "before": a, "after": b} for a, b in pairs]
    offers = {
        price: offer and offer | {"decision": _decision(offer["decision"])}
        for price, offer in row.get("offers", {}).items()
    }
    # Without rounds, the ratio was that of the best single timing.
    speedup = row["speedup"] if rounds or not row["winner"] else {"ratio": 1}
    return {**row, "rounds": rounds, "offers": offers, "speedup": speedup}


def _request(row: Row) -> Request:
    """A body was stored with its texts apart from its other fields, unless it has a route."""
    fields, weight = row.get("fields", {}), row.get("weight", 1.0)
    if row.get("route"):
        return Request(fields, row["source"], Route(row["route"]), weight)
    route = Route.CHAT if row.get("chat") else Route.GENERATE
    turns = [*map(Turn._make, row.get("before", ())), Turn("user", row["prompt"])]
    return Request(fields | texts_of(route, turns), row["source"], route, weight)
