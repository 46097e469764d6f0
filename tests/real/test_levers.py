"""Thinking, and the choice of a draft model, with real models."""

from pathlib import Path

import pytest

from tests.support import derived, real
from tests.support.real import cli, cli_json
from tuner.models.siblings import is_small_enough, siblings
from tuner.ollama.model import Layer, Model


def model_of(file):
    return Model("", {}, [Layer.of_file("model", Path(file))])


def test_only_another_model_with_the_same_vocabulary_can_draft(thin_gguf):
    whole = real.whole_gguf()
    target = model_of(derived.with_experts(whole, "experts.gguf"))
    others = {"whole": model_of(whole), "fewer words": model_of(thin_gguf())}
    assert list(siblings(target, others)) == ["whole"]
    # It is under 0.4 of the file, but a token reads only half of the experts.
    assert others["whole"].weights.size < 0.4 * target.weights.size
    assert not is_small_enough(others["whole"], target)


@pytest.mark.quiet
@pytest.mark.slow
def test_thinking_is_turned_off_only_if_the_check_passes(models, ollama):
    # Its template has it think of an essay, or else answer as briefly as in earlier turns.
    brief = "<|im_start|>user\nWhat is the capital of {}?<|im_end|>\n"
    brief += "<|im_start|>assistant\n{}<|im_end|>\n"
    examples = brief.format("Italy", "It is Rome.") + brief.format("Spain", "It is Madrid.")
    lines = [
        "FROM whole:f16",
        f'TEMPLATE """{{{{ if not .Think }}}}{examples}{{{{ end }}}}'
        "{{- range .Messages }}<|im_start|>{{ .Role }}\n"
        "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}"
        "{{ if $.Think }} Write a long essay on its history.{{ end }}<|im_end|>\n"
        '{{ end }}<|im_start|>assistant\n{{ if .Think }}<think>{{ end }}"""',
        "PARAMETER temperature 0",
        "PARAMETER num_predict 96",
    ]
    Path("Modelfile").write_text("\n".join(lines))
    Path("space.yaml").write_text("think: auto")
    call = ["--model", "Modelfile", "--ollama", ollama, "--think", "on", "--space", "space.yaml"]
    call += ["--prompt", "What is the capital of France?"]
    refused = cli_json(*call, "--check", "grep -q Lyon")
    assert [trial["outcome"] for trial in refused["trials"][:2]] == ["measured", "failed-check"]
    assert "of the wait is thinking" in " ".join(cli("show").stdout.split())
    result = cli_json(*call, "--check", "grep -q Paris")
    assert (result["verdict"], result["winner"]["config"]["think"]) == ("faster", False)
    assert "Without thinking an answer has" in " ".join(cli("show").stdout.split())
