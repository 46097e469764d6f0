"""An option that takes one value never silently drops another."""

import click
import pytest
from click.testing import CliRunner

from tuner.cli import main

SINGLE = [
    (name, option.opts[-1])
    for name, command in main.commands.items()
    for option in command.params
    if isinstance(option, click.Option) and not option.multiple and not option.is_flag
]


def refusal(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    return result.stderr


@pytest.mark.parametrize(("command", "option"), SINGLE)
def test_two_values_are_refused_and_not_quoted(command, option):
    said = refusal(command, option, "hunter2", f"{option}=other")
    assert option in said and "Give it once" in said and "hunter2" not in said


@pytest.mark.parametrize(
    "arguments",
    [["--model", "a", "--model", "b"], ["--pull", "--no-pull"], ["report", "-oa", "--output=b"]],
)
def test_any_spelling_counts(arguments):
    assert "Give it once" in refusal(*arguments)


def test_the_same_value_or_flag_may_be_repeated():
    twice = ["--storage", "a.db", "--json"] * 2
    assert "no studies in a.db" in refusal("show", *twice)


def test_an_option_for_many_values_takes_them():
    assert "a.txt" in refusal("--prompt-file", "a.txt", "--prompt-file", "b.txt")
