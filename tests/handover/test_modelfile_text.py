"""The parser and the writer, against what real `ollama create` makes of the same bytes."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.handover.made import contents, created
from tuner.core.errors import BadInput
from tuner.ollama.modelfile import Instruction, parse, write

PIECES = [
    *('"', '"', '"""', "\n", "\n", "\r\n", "\r", " ", "\t", "#", "\\", "'", "%", "$", "`"),
    *("a", "é", "안", "😀", "\u00a0", "\u200d", "\x1b", "FROM x", "\nPARAMETER top_k 7\n"),
]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
quotes = st.sampled_from(["", '"', '"""'])
heads = st.sampled_from(["SYSTEM", "system", "LICENSE", "PARAMETER stop", "Message user"])
lines = st.one_of(
    st.builds("{0} {1}{2}{1}".format, heads, quotes, texts),
    st.builds("{} {}{}{} ".format, heads, quotes, texts, quotes),
    st.sampled_from(["# note", "", "  parameter num_ctx 512", "PARAMETER top_p .5", "SYSTEM"]),
)
on_the_server = settings(
    max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture]
)

SAMPLES = {
    "case and order": b"parameter num_ctx 6144\nFrom smol:f16",
    "value styles": b'FROM smol:f16\nTEMPLATE Q: {{ .Prompt }}\nSYSTEM "Brief.\nSay "no" now."\n'
    b'LICENSE """Terms of "use".""" \n',
    "keywords in a value": b'FROM smol:f16\nSYSTEM """\n# Rules\nPARAMETER num_ctx 1\n"""\n',
    "repeats": b'FROM smol:f16\nPARAMETER stop <a>\nPARAMETER stop "B: "\nPARAMETER stop ###\n'
    b'PARAMETER num_ctx 1024\nPARAMETER num_ctx 3072\nSYSTEM first\nSYSTEM ""\n',
    "no escapes": b"FROM smol:f16\nPARAMETER stop \"\\n\"\nPARAMETER stop 'done'\n",
    "messages": b'FROM smol:f16\nMESSAGE user Grass: a word\nMESSAGE assistant """Green.\nYes."""',
    "sentinels": b"FROM smol:f16\nPARAMETER num_predict -1\nPARAMETER num_gpu 500\n"
    b'PARAMETER temperature 0\nPARAMETER use_mmap false\nSYSTEM """\n"""\n',
    "crlf": b'FROM smol:f16\r\nSYSTEM """one\r\ntwo"""\r\n',
    "bom": b"\xef\xbb\xbfFROM smol:f16\nPARAMETER num_ctx 2048",
    "utf-16": "FROM smol:f16\r\nSYSTEM 안녕\r\n".encode("utf-16"),
    "new emoji": "FROM smol:f16\nSYSTEM \U0001fae8\n".encode(),
    "retired": b"FROM smol:f16\nPARAMETER mirostat 2\nPARAMETER top_k 3\n",
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_modelfile_is_read_as_ollama_reads_it(server, read, sample):
    Path("Modelfile").write_bytes(SAMPLES[sample])
    assert contents(read("Modelfile")) == contents(created(server, "Modelfile"))


@on_the_server
@given(st.lists(lines, min_size=1, max_size=3), st.sampled_from(["\n", "\r\n"]))
def test_generated_modelfiles_are_read_or_refused_as_ollama_does(server, read, body, newline):
    Path("Modelfile").write_bytes(newline.join(["FROM smol:f16", *body]).encode())
    try:
        ours = contents(read("Modelfile"))
    except BadInput as error:
        assert ", line " in str(error)
        if "neither a file nor a model" in str(error):
            return  # Ollama would try to pull it
        ours = None
    theirs = created(server, "Modelfile")
    assert ours == (theirs and contents(theirs))


@settings(on_the_server, max_examples=15)
@given(st.lists(texts, min_size=30, max_size=30))
def test_ollama_reads_back_what_is_written_and_nothing_becomes_an_instruction(server, values):
    written = [write(Instruction("MESSAGE", value, "user")) for value in values]
    text = "\n".join(["FROM smol:f16", *(line for line, _ in written)])
    Path("Modelfile").write_bytes(text.encode())
    model = created(server, "Modelfile")
    messages = server.post("/api/show", model="made")["messages"]
    assert "top_k" not in model.parameters
    for value, (_, exact), message in zip(values, written, messages, strict=True):
        assert (message["content"] == value) == exact


@settings(max_examples=1500)
@given(texts)
def test_any_text_is_written_as_one_instruction(value):
    text, exact = write(Instruction("SYSTEM", value))
    found = [item.instruction for item in parse(f"{text}\nFROM a", "test")]
    assert [line.keyword for line in found] == ["SYSTEM", "FROM"]
    assert (found[0].value == value) == exact


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"FROM E:\\nets\\tiny.gguf" \n', "line 1: a line starts with"),
        ('FROM smol:f16\nSYSTEM"""Hello"""\n', "line 2: a line starts with"),
        ("FROM smol:f16\r\r\nPARAMETR top_k 1", "line 3: .* Did you mean PARAMETER"),
        ("FROM \nPARAMETER top_k 5\n", "line 1: '' is neither"),
        ("FROM ~no-such-user/x.gguf\n", "line 1: .* is neither"),
        (f"FROM {'x' * 5000}\n", "line 1: .* is neither"),
        ('FROM smol:f16\nSYSTEM """a\nb"""\nSYSTEM "open\n', "line 4: the quote"),
        ("FROM smol:f16\n\nPARAMETER max_tokens 90\n", "line 3: Ollama has no parameter"),
        ("FROM smol:f16\nPARAMETER num_ctx 4_096\n", "line 2: num_ctx takes a whole number"),
        ("FROM smol:f16\nPARAMETER top_p nan\n", "line 2: top_p takes a number"),
        ("FROM smol:f16\nMESSAGE Tom hello\n", "line 2: a message's role"),
        ("FROM smol:f16\nPARAMETER OLLAMA_KV_CACHE_TYPE q8_0", "line 2: .* setting of the server"),
        ("SYSTEM hello\n", "has no FROM line"),
    ],
)
def test_an_error_names_its_line(read, text, words):
    Path("Modelfile").write_bytes(text.encode())
    with pytest.raises(BadInput, match=words):
        read("Modelfile")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("PARAMETER num_ctx 6144 # roomy", "no comment after a value"),
        ('PARAMETER stop "<a>" # ends\nPARAMETER stop "<b>"', "keeps the quote open"),
        ("SYSTEM Be kind # tone", "part of its text"),
        ('MESSAGE assistant "One.\nTwo."""', "closes with three"),
        ("PARAMETER mirostat 2", "no longer has mirostat"),
    ],
)
def test_a_suspect_line_gets_a_warning(read, heard, line, words):
    Path("Modelfile").write_text(f"FROM smol:f16\n{line}\n")
    read("Modelfile")
    (warning,) = heard.warnings
    assert "line 2" in warning and words in warning


def test_a_hash_in_quoted_text_is_no_comment(read, heard):
    Path("Modelfile").write_text('FROM smol:f16\nSYSTEM """Say "a" # or "b"\n# Rules\n"""\n')
    assert read("Modelfile").of_kind("system")[0].text() == 'Say "a" # or "b"\n# Rules\n'
    assert heard.warnings == []
