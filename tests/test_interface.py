"""Programs written against a release, and the manual's commands, keep working."""

import importlib
import json
import re
import shlex
from pathlib import Path

import commands
import pytest
import released_interface
from absl import flags

RELEASED = json.loads((Path(__file__).parent / "released_interface.json").read_text())
TODAY = dict([*released_interface.names(), *released_interface.results()])
# `describe` takes `kfac`'s options by name.
TODAY["kfac_lite.describe"] += [x for x in TODAY["kfac_lite.kfac"] if x[0] == "*"]


def test_released_names_take_their_arguments():
    for name, text in RELEASED.items():
        old, new = text.split(), TODAY[name]
        positional = [x.rstrip("=") for x in old if not x.startswith("*")]
        assert [x.rstrip("=") for x in new[: len(positional)]] == positional, name
        assert {x.strip("*=") for x in old} <= {x.strip("*=") for x in new}, name
        required = [{x for x in each if not x.endswith("=")} for each in (old, new)]
        assert required[1] <= required[0], name


def documented_commands():
    root = Path(__file__).parents[1]
    pages = ["README.md", "docs/*.md", "examples/*.py", "benchmarks/*.py"]
    text = "\n".join(x.read_text("utf-8") for each in pages for x in root.glob(each))
    pattern = r"python -m ((?:examples|benchmarks)\.\w+(?: --[^\s`{]+(?=[\s`]))*)"
    return sorted(set(re.findall(pattern, text)) - {"examples.NAME"})


@pytest.mark.parametrize("command", documented_commands())
def test_a_documented_command_takes_its_flags(command, request):
    name, *arguments = shlex.split(command)
    if name == "examples.nnx":
        request.getfixturevalue("nnx")
    module = importlib.import_module(name)
    given = []
    if hasattr(module, "define_flags"):
        given = commands.run(module, *arguments, main=lambda: list(flags.FLAGS))
    assert {x[2:].split("=")[0] for x in arguments} <= set(given)
