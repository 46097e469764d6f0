import click

from tuner.cli.shared import json_option, print_json, storage_option, study_argument
from tuner.core.files import DEFAULT_STORAGE


@click.command("show")
@study_argument
@storage_option
@click.option("--trials", is_flag=True, help="List every trial first.")
@json_option
def command(study: str | None, storage: str, trials: bool, as_json: bool) -> None:
    """Print a study's result; by default the latest's.

    \b
    Example:
      tune show --trials
    """
    print_result(storage, study, as_json, with_trials=trials)


def print_result(place: str, name: str | None, as_json: bool, *, with_trials: bool = False) -> None:
    from tuner.export.handover import Handover
    from tuner.report import screen
    from tuner.study.result import result_of
    from tuner.study.storage import Storage

    with Storage(place).opened() as storage:
        study = storage.get(name)
        result = result_of(study)
        if as_json:
            print_json(result.as_json())
            return
        handover = Handover.of(study)
        where = "" if place == DEFAULT_STORAGE else str(storage)
        parts = screen.result_screen(
            study, result, handover.model_name, handover.new_variables, where
        )
        screen.show([screen.trials_table(study), *parts] if with_trials else parts)
