import numpy as np
import pytest
from commands import run

from examples import gpt, text_data
from examples.errors import UserError

TEXT = "Žluťoučký kůň 🐎\n<b>$5</b>\t東京\n" * 10


def decode(text):
    return "".join(text.alphabet[t] for t in np.append(text.train, text.validation))


def test_the_bundled_text_is_200_kb_of_shakespeare():
    text = text_data.load(None)
    assert decode(text).startswith("First Citizen:\n")
    assert len(text.train) == pytest.approx(180_000, abs=100)
    assert len(text.validation) == pytest.approx(20_000, abs=100)
    assert text.train.dtype == np.int32


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_unicode_text_comes_back_whole(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    assert decode(text_data.load(str(tmp_path / "a.txt"))) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*a.txt"),
        (b"", "a.txt is empty"),
        ("café au lait".encode("cp1252"), "a.txt is not UTF-8.*byte 3"),
        (b"a" * 80, "too short: .*a.txt has 80 characters.* needs 81"),
    ],
)
def test_an_unusable_text_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        run(gpt, f"--text={tmp_path / 'a.txt'}", "--config.context=8")


def test_a_sample_cannot_steer_the_terminal():
    assert gpt.printable("\x1b[2J\té\n") == "\\x1b[2J\té\n"


def test_a_decomposed_accent_is_one_character(tmp_path):
    (tmp_path / "text").write_text("e\u0301\u00e9", encoding="utf-8")
    assert text_data.load(str(tmp_path / "text")).alphabet == "\u00e9"
