"""A study's workload again, of which it may have stored only paths and hashes."""

from collections.abc import Sequence
from pathlib import Path

from tuner.core.errors import BadInput
from tuner.study.study import Study
from tuner.workload.reading import load_workload
from tuner.workload.workload import BUNDLED, Workload


def recall_workload(study: Study, prompt: str | None, files: Sequence[str | Path]) -> Workload:
    record = study.record
    sources = [stored.source for stored in record.prompts]
    sent = record.client_options, record.think, record.profile.answer_tokens, record.profile.clients
    if study.texts and prompt is None and not files:
        return Workload(study.texts.requests, *sent)
    again = "Give --prompt and --prompt-file as the study's command had them."
    if not files:
        files = [source for source in sources if not source.startswith("(")]
        if gone := [file for file in files if not Path(file).exists()]:
            raise BadInput(f"The study's prompt file {gone[0]} is gone. {again}")
        if prompt is None and not files and sources != [BUNDLED]:
            raise BadInput(f"The study stores only a hash of its prompt {sources[0]}. {again}")
    workload = load_workload(prompt, files, *sent)
    if sorted(s.sha256 for s in workload.sources()) != sorted(p.sha256 for p in record.prompts):
        then = ", ".join(str(stored.characters) for stored in record.prompts)
        now = ", ".join(str(source.characters) for source in workload.sources())
        raise BadInput(
            f"This is not the study's prompt: that had {then} characters, and this has {now} and "
            f"another hash. {again} For another prompt, tune again."
        )
    return workload
