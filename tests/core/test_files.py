"""Bytes become text in the encodings that editors use."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp import InputError
from shellcamp.core.files import decode, read_text, without_bom

quick = settings(max_examples=150, derandomize=True, deadline=None)


@quick
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_unicode_is_never_taken_for_another_encoding(text, encoding, ending):
    text = f"# coding: cp1252\n{text}"
    assert decode(text.replace("\n", ending).encode(encoding)) == text
    assert without_bom(text.encode(encoding)) == text.encode()


@pytest.mark.parametrize("text", ["", "é", "año", "5 €", "„Fuß“ … größer", "a" * 9000 + "½", "\x1b[1m÷±\x07"])
def test_windows_1252_is_read_however_short_or_odd(text):
    assert decode(text.encode("cp1252")) == decode(text.encode()) == decode(text.encode("utf-16")) == text
    assert without_bom(text.encode("cp1252")) == text.encode("cp1252")


def test_bytes_that_are_no_text_are_refused_with_their_place():
    Path("a").write_bytes(b"abc\x81")
    with pytest.raises(InputError, match="a: byte 3 is not UTF-8"):
        read_text(Path("a"))


@pytest.mark.parametrize(
    "text",
    ["Größe für Übermaß", "São João, ação", "5 € – “quoted” …", "hääyö", "« café\xa0»", "½ × 3 m²"],  # noqa: RUF001
)
def test_western_text_is_read_as_windows_1252(text):
    assert decode(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    "data",
    [
        "Москва".encode("cp1251"),
        "Αθήνα".encode("cp1253"),
        "東京".encode("shift_jis"),
        "テスト".encode("shift_jis"),
        "中国的首都".encode("gbk"),
        "café".encode() + b" \xff",
        "Привет".encode()[:-1],
    ],
)
def test_other_encodings_and_damaged_utf_8_are_refused_and_not_misread(data):
    Path("file").write_bytes(b"question,answer\nWhere?," + data + b"\n")
    with pytest.raises(InputError, match="save the file as UTF-8"):
        read_text(Path("file"))
