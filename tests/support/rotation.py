"""`--third` leaves out two thirds of the long scenarios, so that `make test` stays short."""

import random
import subprocess

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--third",
        choices=["0", "1", "2", "commit"],
        help="Run only this third of the faults and the rotated tests.",
    )


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.option.third = config.workerinput["third"]
    elif config.option.third == "commit":
        config.option.third = str(third_of_this_commit(config.rootpath))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """All of xdist's workers must collect the same tests."""
    node.workerinput["third"] = node.config.option.third


def third_of_this_commit(root):
    try:
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True)
    except (OSError, subprocess.CalledProcessError):
        return random.randrange(3)
    return int(commit, 16) % 3


def is_due(config, place):
    return config.option.third in (None, str(place % 3))


def pytest_generate_tests(metafunc):
    """In a third, each fault meets every third stage."""
    if mark := metafunc.definition.get_closest_marker("faults"):
        faults, stages = mark.args
        pairs = [
            (fault, stage)
            for row, fault in enumerate(faults)
            for column, stage in enumerate(stages)
            if is_due(metafunc.config, column - row)
        ]
        metafunc.parametrize(("fault", "stage"), pairs)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    rotated = [item for item in items if item.get_closest_marker("rotated")]
    waiting = [item for place, item in enumerate(rotated) if not is_due(config, place)]
    config.hook.pytest_deselected(items=waiting)
    items[:] = [item for item in items if item not in waiting]


def pytest_terminal_summary(terminalreporter, config):
    if third := config.option.third:
        terminalreporter.line(f"A third of the long scenarios ran. Repeat it with THIRD={third}")
