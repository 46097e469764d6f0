"""The search benchmark's own workings. Its figures are no business of the tests."""

import itertools
import random
from pathlib import Path

import pytest

from benchmarks.search import landscape, race, unbudgeted
from benchmarks.search.pace import paces


def test_a_slow_spell_is_told_apart_from_slow_settings():
    settings = [dict(zip("abc", v, strict=True)) for v in itertools.product(range(4), repeat=3)]
    random.Random(0).shuffle(settings)
    spell = [0.5 * (place >= 40) for place in range(len(settings))]
    found = paces(settings, [0.3 * s["a"] + slow for s, slow in zip(settings, spell, strict=True)])
    assert found[:30] == pytest.approx([0] * 30, abs=0.1)
    assert found[50:] == pytest.approx([0.5] * 14, abs=0.1)


@pytest.mark.parametrize("name", landscape.names())
def test_every_landscape_is_exhaustive_and_plays_back(name, monkeypatch):
    monkeypatch.setattr(race, "TRIALS", 4)
    found = race.read(name)
    assert len(found.points) == len(landscape.distinct(found.record.space))
    own = found.seconds(found.record.space.baseline)
    best = found.seconds(found.best())
    for runner in race.RUNNERS:
        clocks, regrets = zip(*race.race(name, runner, seed=0).steps, strict=True)
        assert len(clocks) >= 4, runner
        assert all(sooner <= later for sooner, later in itertools.pairwise(clocks)), runner
        assert regrets[0] == pytest.approx(own / best - 1), runner


def test_a_table_plays_back_with_its_gaps_its_failures_and_its_drift():
    Path("table.csv").write_text(
        "quantization,num_batch,flash_attention,weights_gib,drift,prompt_tps,answer_tps\n"
        "own,512,on,20,0.02,400,40\nown,2048,on,20,0.02,800,40\nown,4096,on,20,0.02,,\n"
        "own,2048,off,20,0.02,600,30\nsmall,2048,on,10,0.05,1600,80\n"
    )
    source = Path("table.csv").absolute(), 4000, 101
    found = race.read(source)
    assert found.best() == {"quantization": "own", "num_batch": 2048, "flash_attention": True}
    assert found.seconds(found.best()) == pytest.approx(7.5)
    run = unbudgeted.run(source, seed=0)
    assert (run.verdict, run.regret) == ("faster", 0)
