"""Finding the study that these inputs belong to, or starting it with the baseline."""

from pathlib import Path

from tuner.core import config as configs
from tuner.core.config import Config
from tuner.core.errors import BadInput, TunerError
from tuner.core.progress import Progress
from tuner.export.folder import require_ours
from tuner.export.recipe import recipe_of
from tuner.jobs.checks import check_first
from tuner.jobs.hosting import caveats, place_of, searchable
from tuner.jobs.options import Options
from tuner.jobs.setup import ALWAYS_KNOWN, Setup, derive_space, gather_variants
from tuner.measure.bench import Bench
from tuner.measure.survey import baseline_failed, survey
from tuner.search.search import describe_trial
from tuner.space.spec import Spec
from tuner.study.identity import Identity, derived_name, differences, identity_of, slug
from tuner.study.records import Prompt, Record
from tuner.study.storage import Storage
from tuner.study.study import Study

EARLIER_STUDIES = 20  # that are searched for a winner to start from


def open_study(
    options: Options, setup: Setup, spec: Spec, storage: Storage, progress: Progress
) -> tuple[Study, Path]:
    """The study, and the folder for its winner."""
    rig = setup.rig
    quantizations = gather_variants(rig.variants, spec, options.pull)
    identity = identity_of(
        model_digest=rig.variants.model.digest,
        variants={choice: rig.variants.fingerprint(choice) for choice in quantizations},
        workload=rig.workload,
        spec=spec,
        min_context=options.min_context,
        server_changes=options.server_changes,
        ollama_version=rig.server.version,
        settings=rig.settings,
        machine=setup.machine,
    )
    identity |= place_of(options)
    name = options.study or derived_name(rig.variants.model.label, identity)
    out = Path(options.out or Path("tuned") / slug(name, 200)).expanduser().absolute()
    require_ours(out)
    study = storage.find(name)
    if study is None:
        return _start(options, setup, spec, storage, name, identity, progress), out
    if changed := differences(study.record.identity, identity):
        raise BadInput(
            f"The study {name} was made with other inputs, and trials are never mixed:\n  "
            + "\n  ".join(changed)
            + "\nGive --study a new name, or leave it out."
        )
    progress.note(f"Resuming {name}, which has {study.searched} trials.")
    return study, out


def earlier_winner(study: Study, storage: Storage) -> list[Config]:
    """The latest confirmed winner for this model, as a place to start from."""
    for name in storage.names()[:EARLIER_STUDIES]:
        try:
            other = storage.get(name)
        except TunerError:
            continue  # of a newer format
        ours, theirs = study.record, other.record
        same = ours.model == theirs.model or ours.identity["model"] == theirs.identity["model"]
        if same and name != study.name and (decision := other.decision) and decision.winner:
            changes = configs.changes(other.trial(decision.winner).config, theirs.space.baseline)
            return [{n: v for n, v in changes.items() if v in ours.space.parameters().get(n, [])}]
    return []


def _start(
    options: Options,
    setup: Setup,
    spec: Spec,
    storage: Storage,
    name: str,
    identity: Identity,
    progress: Progress,
) -> Study:
    rig, installation = setup.rig, setup.installation
    workload, model = rig.workload, rig.variants.model
    progress.note(f"Study {name}: {model.label} ({rig.variants.own}), Ollama {rig.server.version}.")
    if workload.bundled:
        progress.note("Using a bundled prompt. For figures that hold for you, give --prompt-file.")
    if rig.settings:
        listed = " ".join(f"{variable}={value}" for variable, value in rig.settings.items())
        progress.note(f"Server settings, from {installation.settings_from}: {listed}")
    asked, spec = spec, searchable(spec, setup)
    own = rig.own_config([*spec, *ALWAYS_KNOWN])
    check_first(setup, own, progress)
    for caveat in (left_alone := caveats(asked, setup)):
        progress.note(caveat)
    found = survey(rig, own, options.min_context, progress)
    if found.context_raised:
        progress.warn(found.context_raised)
    space, notes = derive_space(setup, spec, found, options.server_changes)
    for note in notes:
        progress.note(note)
    if not workload.answer_tokens and found.job.answer_tokens >= workload.answer_cap:
        progress.note(
            f"Tuning for answers of {workload.answer_cap} tokens, the most that is measured. "
            "Give --answer-tokens for another length."
        )
    progress.stage("Timing your current settings")
    outcome = Bench(rig, found.job, found.baseline, setup.machine.gpus)(found.baseline)
    if not outcome.sample:
        raise baseline_failed(outcome.status, outcome.reason)
    source = Path(options.model or "").expanduser()
    record = Record(
        identity=identity,
        model=model.label,
        layers=model.header.number("block_count") + 1,
        source=model.tag or (str(source.absolute()) if options.model else None),
        program=str(installation.program),
        store=str(installation.store),
        ollama_version=rig.server.version,
        machine=setup.machine,
        settings=rig.settings,
        own=own,
        prompts=[Prompt(r.source, r.sha256, len(r.prompt)) for r in workload.requests],
        client_options=workload.client_options,
        think=workload.think,
        job=found.job,
        space=space,
        context_raised=found.context_raised,
        caveats=left_alone,
    )
    study = Study.create(storage.database, name, record, outcome)
    study.save_recipe(rig.variants.own, recipe_of(model))
    progress.note(describe_trial(study.trials[0], space.baseline))
    return study
