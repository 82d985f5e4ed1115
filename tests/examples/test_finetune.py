import csv
import io

import numpy as np
import pytest
from commands import run

from benchmarks.jobs import finetune as job
from examples import finetune, labelled_text, minilm
from examples.errors import UserError

ROWS = [(f"{word}, café {i}", word) for i in range(20) for word in ("good", "awful")]
CLEAN = "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in ROWS)


def write(folder, content):
    path = folder / "texts.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def saved(delimiter):
    """The rows as Excel saves them, which quotes only where it must."""
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *ROWS])
    return file.getvalue()


FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "untidy": "\n" + CLEAN.replace("text,label", "Text , LABEL") + ",\n\n",
    "other columns": "label,id,text\n" + "".join(f'{y},1,"{x}"\n' for x, y in ROWS),
    "trailing commas": CLEAN.replace("good\n", "good,\n"),
    "semicolons": saved(";"),
    "tabs": saved("\t"),
    "unicode text": saved("\t").encode("utf-16"),
    "title": "My reviews\n\n" + CLEAN,
    "title like a header": 'Each text, with its label, "2024;\n;\n' + saved(";"),
    "separator line": "sep=;\r\n" + saved(";"),
    "joined files": CLEAN[: CLEAN.index('"good, café 9')]
    + "\ufeffLabel,Text\n"
    + "".join(f'{y},"{x}"\n' for x, y in ROWS[18:]),
    "quoted header": CLEAN.replace("text,label", '"text","label"'),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_csv_file_is_read_as_people_save_it(tmp_path, form):
    data = labelled_text.from_csv(write(tmp_path, FORMS[form]))
    assert list(zip(data.texts, (data.classes[i] for i in data.labels))) == ROWS


def test_numbers_and_hashtags_can_be_labels(tmp_path):
    labels = ["#NLP", "-1", "1", "1.5", "none"]
    rows = "".join(f"text {i},{label}\n" for i, label in enumerate(labels * 2))
    data = labelled_text.from_csv(write(tmp_path, "text,label\n" + rows))
    assert data.classes == labels and data.labels.tolist() == [0, 1, 2, 3, 4] * 2


NOTED = CLEAN.replace("\n", ",\n").replace("label,", "label,note")
NUMBERED = CLEAN.replace(",good", ",1").replace(",awful", ",0")
FAULTS = {
    "no header": (CLEAN.replace("label", "class"), 'no header .* one "label"'),
    "latin-1": (CLEAN.encode("latin-1"), "not UTF-8 .*on line 2"),
    "comma": (CLEAN + "one, two,good\n", "Line 42 .* more cells"),
    "comma before a note": (NOTED + "one, awful,good,\n", "Line 42 .* more cells"),
    "comma in a short row": (NOTED + "one, two,good\n", "Line 42 .*'two'.* quotes"),
    "no label": (CLEAN + "unlabelled,\n", "Line 42 .* no label"),
    "below a title": ("Title\n" + CLEAN + '"two\nlines",\n', "Line 43 .* no label"),
    "open quote": (CLEAN + '"unclosed,good\nx,good\n', "Line 42 .*Check its quotes"),
    "one label": (CLEAN.replace(",awful", ",good"), "1 different labels"),
    "case": (CLEAN + "fine,Good.\n", "Line 42 .*'Good.', and others have 'good'"),
    "odd one first": (
        CLEAN.replace(",good", ",GOOD", 1),
        "Line 2 .*others have 'good'",
    ),
    "decimal": (NUMBERED + "x,1.0\n" * 2, r"Line 42 .*'1\.0', and others have '1'"),
    "error": (CLEAN + "x,#N/A\n" * 2, "Line 42 .*'#N/A', which stands for a missing"),
    "division": (CLEAN + "x,#DIV/0!\n" * 2, "Line 42 .* a missing value"),
    "dash": (CLEAN + "x,-\n" * 2, "Line 42 .* a missing value"),
    "question mark": (CLEAN + "x,?\n" * 2, "Line 42 .* a missing value"),
    "None": (CLEAN + "x,None\n" * 2, "Line 42 .* a missing value"),
    "quote closed by an inch mark": (
        saved("\t") + '"Fine\tgood\nbad\tawful\nIt is 12"\tgood\n',
        "Line 42 .* runs on over the next rows",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_csv_file_gets_its_line_and_its_cause(tmp_path, fault):
    content, message = FAULTS[fault]
    with pytest.raises(UserError, match=message):
        labelled_text.from_csv(write(tmp_path, content))


def test_a_missing_model_says_where_to_get_it(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"needs model\.safetensors .*huggingface\.co"):
        minilm.load(tmp_path)

    def offline(*_):
        raise ConnectionError("No network.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(UserError, match=r"(?s)No network.*--model_dir"):
        minilm.load(None)


def test_other_weights_fail_the_check_against_the_original():
    weights, tokenize = job.untrained(384)
    with pytest.raises(UserError, match="do not give the outputs"):
        minilm.check(weights, tokenize)


@pytest.mark.parametrize("method", ["lora", "whole"])
def test_it_learns_the_users_labels(tmp_path, monkeypatch, method):
    monkeypatch.setattr(minilm, "load", lambda _: job.untrained(32))
    flags = [f"--text={write(tmp_path, CLEAN)}", f"--config.method={method}"]
    flags += ["--steps=40", "--config.learning_rate.kfac=0.1"]
    last = run(finetune, *flags)["kfac"].history[-1]
    assert last["test_error_percent"] == 0
    assert last["test_loss"] < np.log(2) / 2
