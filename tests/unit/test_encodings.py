"""Bytes become the text that was saved, or a message."""

import gzip
import struct

import pytest

from tuner.system.files import NotText, decode

WESTERN = [
    "“IRMÃ” … AMANHÃ…",
    "a",
    "é",
    "Hi\r\n",
    "£5",
    "naïve",
    "perché è così",
    "The ä and ì end",
    "¡Gracias por usar nuestro sitio!",
    "Résumez l\u2019œuvre à côté, s\u2019il vous plaît.",
    "\x1b[31mdéjà vu\x1b[0m",
]
ANY_SCRIPT = ["", "要約", "😀", "%PDF-1.4 starts what?", "# coding: latin-1\né", "a+b +AGE- ~{c~}"]


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read(text):
    assert decode(text.encode("cp1252"), "It") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_whatever_it_says(encoding):
    for text in WESTERN + ANY_SCRIPT:
        assert decode(text.encode(encoding), "It") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_is_read_without_its_mark(encoding):
    for text in ["a", "Hi\r\n", "café", "Say: " + "请总结下面的文章" * 30]:
        assert decode(text.encode(encoding), "It") == text


def test_an_accent_far_into_a_file_is_read():
    text = "plain words\n" * 50_000 + "café crème"
    assert decode(text.encode("cp1252"), "It") == decode(text.encode(), "It") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела?", "cp1251"),
        ("Кратко перескажи текст.", "koi8-r"),
        ("Proszę streścić poniższy tekst, używając prostych słów.", "cp1250"),
        ("Shrňte následující text ve třech větách.", "cp1250"),
        ("请总结下面的文章。", "gbk"),
        ("다음 글을 요약해 주세요.", "euc-kr"),
    ],
)
def test_another_code_page_is_refused_with_its_line(text, encoding):
    with pytest.raises(NotText, match="It, line 2: neither"):
        decode(f"a\n{text}".encode(encoding), "It")


@pytest.mark.parametrize(
    "data",
    [
        b"\0" * 100,
        b"\0\1\2\3",
        b"text and then \0",
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj",
        gzip.compress(b"hello", mtime=0),
        struct.pack("<50H", *range(1, 51)),
        bytes(range(256)),
        "cut short".encode("utf-16")[:-1],
    ],
    ids=lambda data: data[:6].hex(),
)
def test_binary_is_refused(data):
    with pytest.raises(NotText):
        decode(data, "It")
