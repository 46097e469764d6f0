from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.made import BASELINE, DEFAULTS
from tuner.core.errors import BadInput
from tuner.core.sizing import LLAMA_SERVER
from tuner.knobs.facts import Capabilities, Facts
from tuner.space.candidates import derive
from tuner.space.space import Space
from tuner.space.spec import load_spec, presets

FACTS = Facts(
    baseline=BASELINE | {"num_gpu": None},
    defaults=DEFAULTS | {"num_ctx": 32768},
    prompt_tokens=1500,
    context_needed=1800,
    context_floor=1800,
    trained_context=131072,
    layers=33,
    cores=8,
    threads=16,
    quantizations=["f16", "q8_0"],
    capabilities=Capabilities(flash_attention_on_cpu=True),
)


def spec(text):
    Path("space.yaml").write_text(text, encoding="utf-8")
    return load_spec("space.yaml")


def test_every_form_of_a_knob():
    assert spec(
        "num_batch: {min: 32, max: 200, log: true}\nnum_ctx: [8k, null]\nnum_thread: auto\n"
        "Flash_Attention: [on, 'no']\nOLLAMA_KV_CACHE_TYPE: Q8_0\nenv:\n  SOME: [off, 010]\n"
    ) == {
        "num_batch": [32, 64, 128, 200],
        "num_ctx": [8192, None],
        "num_thread": "auto",
        "flash_attention": [True, False],
        "kv_cache_type": ["q8_0"],
        "env.SOME": ["0", "010"],
    }


def test_extending_a_preset():
    assert spec("extends: default\nnum_batch: 64") == load_spec("default") | {"num_batch": [64]}
    assert all(map(load_spec, presets()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_batch: 1\nnum_batch: 2", "line 2: num_batch is set twice"),
        ("num_batch: []", "from 1 to 256 choices"),
        ("num_batch: {min: 1, max: 999999999, step: 1}", "from 1 to 256 choices"),
        ("kv_cache_type: q5_0", "one of f16, q8_0, q4_0"),
        ("env: {OLLAMA_MODELS: elsewhere}", "the tuner sets OLLAMA_MODELS itself"),
        ("extends: space.yaml", "extends itself"),
        ("num_batch: [1", "not valid YAML"),
        ("", "is empty"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(BadInput, match=message):
        spec(text)


WORDS = ["num_batch", "env", "quantization", "min", "max", "auto", "7", "&a ", "*a", "!!set ", "é"]


@given(st.lists(st.sampled_from([*WORDS, ": ", "\n", "  ", "- ", *"[]{},'?"]), max_size=14))
def test_any_text_is_a_space_or_gets_a_message(parts):
    try:
        found = spec("".join(parts))
    except BadInput as error:
        assert "space.yaml" in str(error)
    else:
        assert all(found.values())


def test_candidates_follow_from_the_machine_and_the_workload():
    space, notes = derive(load_spec("default"), FACTS)
    assert "num_gpu" not in space.choices
    assert any("no GPU" in note for note in notes)
    assert min(filter(None, space.choices["num_ctx"])) >= 1.5 * FACTS.context_needed
    assert max(filter(None, space.choices["num_thread"])) == 16


def test_a_context_too_short_for_the_prompt_is_no_candidate():
    assert derive({"num_ctx": [512, 2048, 4096]}, FACTS)[0].choices == {"num_ctx": [2048, 4096]}
    with pytest.raises(BadInput, match="from 1800"):
        derive({"num_ctx": [512]}, FACTS)


def test_what_the_client_sends_and_forbidden_server_changes_are_not_searched():
    facts = replace(FACTS, held_by_client=frozenset({"num_ctx"}), server_changes=False)
    searched = derive(load_spec("default"), facts)[0].choices.keys()
    assert "num_batch" in searched
    assert not {"num_ctx", "flash_attention", "kv_cache_type"} & searched


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"num_gpu": 0}, {"main_gpu": 1}),
        ({"runner": "mlx"}, {"num_batch": 64}),
        ({"runner": "llamacpp"}, {"quantization": "q8_0"}),
    ],
)
def test_no_trial_pairs_a_knob_with_one_that_keeps_it_from_acting(one, other):
    space = Space({}, {}, dict.fromkeys(one | other), {})
    runs = [space.can_run(space.baseline | changes) for changes in (one, other, one | other)]
    assert runs == [True, True, False]


@pytest.mark.parametrize(
    ("has", "choices", "why"),
    [
        ({}, None, ""),
        ({"drops_history": True}, [None, 64], ""),
        ({"drops_history": True, "model_numbers": {"ssm.state_size": 16}}, None, "hybrid"),
        ({"drops_history": True, "model_parts": frozenset({"projector"})}, None, "can see"),
    ],
)
def test_cache_reuse_is_tried_only_where_it_can_act(has, choices, why):
    capabilities = Capabilities(engine=LLAMA_SERVER, conversations=True, **has)
    facts = replace(FACTS, baseline={"cache_reuse": None}, capabilities=capabilities)
    space, notes = derive({"cache_reuse": "auto"}, facts)
    assert space.choices.get("cache_reuse") == choices
    assert why in "".join(notes) and bool(notes) == bool(why)


@pytest.mark.parametrize(("tokens", "choices"), [(1500, [None, 0]), (200, [None])])
def test_long_unrelated_prompts_are_tried_without_a_prompt_cache(tokens, choices):
    capabilities = Capabilities(engine=LLAMA_SERVER, nothing_returns=True)
    facts = replace(FACTS, baseline={"cache_ram": None}, defaults={"cache_ram": 8192})
    facts = replace(facts, capabilities=capabilities, prompt_tokens=tokens)
    assert derive({"cache_ram": "auto"}, facts)[0].choices == {"cache_ram": choices}


@pytest.mark.parametrize(("own", "counts"), [(None, [None, 2, 4, 8]), (4, [4, 2, 3, 8])])
def test_a_batch_job_gets_as_many_slots_as_memory_allows(own, counts):
    facts = replace(FACTS, baseline={"num_parallel": own}, is_batch=True, clients=16)
    facts = replace(facts, free_bytes=20 * 2**30, slot_bytes=2**30)
    assert derive({"num_parallel": "auto"}, facts)[0].choices == {"num_parallel": counts}
