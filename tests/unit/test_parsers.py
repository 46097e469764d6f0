"""Whatever a parser is given, it gives a value or a message; and limits hold at little cost."""

import re
import resource
import struct
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import recorded
from tests.standin.models import MODELS, gguf_of
from tests.support.forked import Run
from tuner.core.errors import BadInput
from tuner.core.requirement import Requirement
from tuner.core.units import parse_count, parse_duration
from tuner.estimate.cards import described
from tuner.models.modelfile_layers import PARAMETER_TYPES, parameter_value, shown_parameters
from tuner.ollama import gguf, modelfile
from tuner.ollama.address import Address
from tuner.ollama.log.history import read_history
from tuner.ollama.model import Name
from tuner.space.spec import load_spec
from tuner.storage.database import Storage
from tuner.system.files import decode

pytestmark = pytest.mark.slow

LOG = recorded.log("0.32.15/two-devices")
NUMBER = re.compile(r"(?<=[ =])\d+(?:\.\d+)?(?=\s)")
NUMBERS = sorted(set(NUMBER.findall(LOG)))
NO_NUMBERS = [".", "..", "x", "-", "\N{SUPERSCRIPT TWO}", "\N{REPLACEMENT CHARACTER}"]


def made_of(*words):
    return st.lists(st.sampled_from(words) | st.text(max_size=1), max_size=8).map("".join)


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (parse_duration, made_of("1", "9" * 400, ".", "h", "M", " ")),
        (Requirement.parse, made_of("p95", "memory", "<=", ">", "8", ".", "s", "GiB")),
        (described, made_of("4", "x", "H100", "RTX 3060", ",", "+", " ", "0", "GB", "9" * 5000)),
        (Address.of, made_of("http://", "box", ":", "80", "@", "[", "]", "/", "%")),
        (Storage, made_of("postgresql", "sqlite", "://", "/", ":", "@", "a", "?", "=", "~")),
        (lambda text: modelfile.parse(text, "f"), made_of("FROM ", "PARAMETER ", '"', "\n", "#")),
    ],
)
@given(data=st.data())
def test_users_text_gives_a_value_or_a_message(parse, texts, data):
    try:
        assert parse(data.draw(texts)) is not None
    except BadInput as error:
        assert str(error).endswith((".", "?"))


@given(st.text(st.characters(codec="cp1252", min_codepoint=32), max_size=2), st.data())
def test_text_reads_the_same_in_each_encoding(word, data):
    text = "The " + " and ".join(word) + " end"
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]))
    assert decode(text.encode(encoding), "It") == text


@pytest.mark.parametrize("data", ["é\n".encode() + b"\xe9", "a\nこんにちは".encode("shift_jis")])
def test_an_encoding_that_would_be_misread_is_refused_with_its_line(data):
    with pytest.raises(BadInput, match="It, line 2: neither"):
        decode(data, "It")


@given(st.integers(0, 10**6), st.sampled_from(["{}k", " {}K", "+{}k"]))
def test_a_count_in_k_is_the_same_everywhere(number, form):
    text = form.format(number)
    assert parse_count(text) == parameter_value("num_ctx", text) == 1024 * number


@given(st.sampled_from([*PARAMETER_TYPES]), made_of("1", "e", "+", "9", ".", "k", "on", '"', "inf"))
def test_a_parameter_has_its_type_or_is_refused(name, text):
    with suppress(ValueError):
        assert type(parameter_value(name, text)) is PARAMETER_TYPES[name]
    assert shown_parameters(f"{name}  {text}".replace("\n", " ")).keys() <= {name}


@given(made_of("hf.co", "/", "a", ":", "5", ".", "..", "https://"))
def test_a_models_name_reads_back_and_stays_inside_the_store(text):
    if name := Name.parse(text):
        assert Name.parse(str(name)) == name
        assert not any(part.startswith(".") or "/" in part for part in vars(name).values())


@given(st.dictionaries(st.sampled_from(NUMBERS), st.sampled_from(NO_NUMBERS), max_size=30))
def test_a_log_with_garbled_numbers_gives_less_and_nothing_else(damage):
    whole = read_history(LOG)
    garbled = read_history(re.sub(NUMBER, lambda found: damage.get(found[0], found[0]), LOG))
    (load,) = garbled.loads
    assert load.settings.items() <= whole.last_load.settings.items()
    held = sum(share.bytes for share in load.shares(garbled.gpus or []))
    assert held <= sum(share.bytes for share in whole.last_load.shares(whole.gpus))


@given(st.lists(st.tuples(st.integers(4, 900), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_gguf_file_is_read_or_refused(tmp_path_factory, damage):
    data, path = bytearray(gguf_of(MODELS["tiny:1b"], "f16")), tmp_path_factory.mktemp("g") / "g"
    for place, byte in damage:
        struct.pack_into("B", data, place, byte)
    path.write_bytes(data)
    try:
        header = gguf.read_header(path)
        assert header.quantization and header.number("block_count") >= 0
    except BadInput as error:
        assert "not a whole GGUF" in str(error)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_space_reads_the_same_however_it_was_typed(encoding):
    Path("a.yaml").write_text(
        "num_ctx: [8192]\nkv_cache_type: q8_0\nflash_attention: [true, false]"
    )
    typed = "# é\r\n\r\nNum_Ctx: [8k]\r\nOLLAMA_KV_CACHE_TYPE: Q8_0\r\nflash_attention: [Yes, off]"
    Path("my é.yaml").write_bytes(typed.encode(encoding))
    assert load_spec("my é.yaml") == load_spec("a.yaml")


def cap_memory_and_time():
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 500 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("option", "name", "text", "words"),
    [
        ("--prompt-file", "/dev/zero", None, "over 32 MB"),
        ("--space", "/dev/zero", None, "over 32 MB"),
        ("--space", "deep.yaml", "num_ctx: " + "[" * 90_000, "nests 16 deep"),
        ("--space", "laughs.yaml", LAUGHS, "100 aliases"),
        ("--space", "wide.yaml", "num_ctx: {min: 1, max: 999999999, step: 1}", "256 choices"),
        ("--space", "many.yaml", "env:\n" + "".join(f" A{n}: a\n" for n in range(99)), "64 knobs"),
        ("--prompt-file", "many.jsonl", '{"prompt": "a"}\n' * 60_000, "50,000 requests"),
    ],
    ids=lambda text: str(text)[:12],
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(option, name, text, words):
    if text:
        Path(name).write_text(text)
    assert words in Run(option, name, prepare=cap_memory_and_time).ended(2).said
