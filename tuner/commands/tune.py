"""The main job: prepare, search, confirm and export."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from threadpoolctl import threadpool_limits

from tuner.commands.options import Options, parse_options
from tuner.commands.steps.choose_server import ollama_for
from tuner.commands.steps.job import Job
from tuner.commands.steps.open_study import StudyOpener
from tuner.commands.steps.set_up_guard import scorer_for
from tuner.commands.steps.spawn_workers import further_workers
from tuner.core.deadline import Deadline, OutOfTime
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.export.folder import require_ours
from tuner.storage.database import Storage
from tuner.study.result import Result
from tuner.workload.workload import Workload

CLOSING_SECONDS = 2  # of --timeout, for starting up, stopping the server and writing the files


class Interrupted(KeyboardInterrupt):
    """The run was stopped, after the best so far was written."""

    def __init__(self, result: Result) -> None:
        self.result = result


def tune(**options: Any) -> Result:
    """Search, confirm, write the winner's files, and return the result.

    The keywords are the options of `tune run`, and docs/reference.md lists them. Nothing is
    printed. Raises BadInput for what the caller can correct, and TunerError for the rest.
    """
    return run(parse_options(**options), Progress())


def run(options: Options, progress: Progress, workload: Workload | None = None) -> Result:
    workload = workload or options.read_workload()
    with _opener(options, workload, progress) as opener, ExitStack() as team:
        team.enter_context(further_workers(options, workload, progress))
        job = Job(opener)
        try:
            with team, suppress(OutOfTime):
                job.prepare()
                job.search()
                job.confirm()
        except KeyboardInterrupt:
            raise Interrupted(job.export()) from None
        return job.export()


def assist(options: Options, workload: Workload, place: int) -> None:
    """A further worker adds trials and rounds, and leaves the rest to the first."""
    with _opener(options, workload, Progress(), place) as opener, suppress(OutOfTime):
        job = Job(opener)
        job.prepare()
        job.search()
        job.decide()


@contextmanager
def _opener(
    options: Options, workload: Workload, progress: Progress, place: int = 0
) -> Iterator[StudyOpener]:
    deadline = Deadline(options.timeout and options.timeout - CLOSING_SECONDS)
    scorer = scorer_for(options, workload, deadline, progress)
    if options.out:
        require_ours(options.out)
    try:
        with (
            # numpy's threads gain nothing on small matrices, and spin on the cores being timed.
            threadpool_limits(1),
            Storage(options.storage).opened(writing=True, progress=progress) as storage,
            ollama_for(options, workload, progress, deadline, place) as setup,
        ):
            yield StudyOpener(options, setup, storage, scorer, progress)
    except OutOfTime:
        raise TunerError(
            "The time ran out before your own settings were timed. Give a longer --timeout."
        ) from None
    except OSError as error:
        raise TunerError(
            f"{error}. Finished trials are kept: fix it, and run this again."
        ) from error
