"""Kills, resuming, and two tuners at once."""

import random
import time

from tests.systems.user import command_of, ended, files_in, read_until, wait_until

KILLS = 20


def has_runner(user):
    return any("time.sleep" in command_of(process) for process in user.processes())


def test_no_process_outlives_a_kill_and_the_study_resumes(user):
    dice, before = random.Random(0), files_in(user.store)
    user.tune(*user.study("--trials", 2))
    first = user.json("show")["trials"]
    for kill in range(KILLS):
        started = user.start(*user.study("--trials", 500))
        wait_until(lambda: has_runner(user))
        time.sleep(dice.uniform(0, 3))
        # As Task Manager would, either the launcher or the process behind it.
        (started if kill % 2 else user.python_of(started)).kill()
        started.communicate()
        user.require_none_left()
    printed, said = user.tune(*user.study("--trials", 2))
    assert "Resuming" in said and "Study" in printed
    kept = user.json("show")["trials"]
    assert [trial["config"] for trial in kept[: len(first)]] == [t["config"] for t in first]
    assert files_in(user.store) == before and not files_in(
        user.folder / "cache" / "tuner-cache" / "scratch"
    )


def test_a_second_tuner_waits_and_gets_the_lock_of_a_killed_one(user):
    first = user.start(*user.study("--trials", 500))
    read_until(first, "Timing your current settings")
    (frozen := user.python_of(first)).suspend()
    second = user.start(*user.study("--trials", 1, "--storage", "other.db"))
    read_until(second, "Waiting for it to end")
    assert "is running" in user.tune("clean", status=1)[1]
    frozen.kill()
    assert "Study" in ended(second)[0]
