"""Redraws results.md and races.png from the JSON files in a folder, running nothing.

    python -m benchmarks.report --output=runs/benchmarks

To merge separate runs, put their JSON files in one folder.
"""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from benchmarks import _cli, _plot, _records, _tables
from benchmarks._workloads import RACES
from examples import _files
from examples._errors import UserError

_TABLES = {
    **dict.fromkeys(RACES, _tables.race),
    "breakdown": _tables.breakdown,
    "compilation": _tables.compilation,
    "growth": _tables.growth,
}


def draw(folder: Path) -> None:
    paths = {name: folder / f"{name}.json" for name in _TABLES}
    records = {
        name: _records.read(path) for name, path in paths.items() if path.exists()
    }
    if not records:
        raise UserError(
            f"{folder} holds none of {', '.join(p.name for p in paths.values())}. "
            "Run `python -m benchmarks.race` first, or give --output another folder."
        )
    races = [records[name] for name in RACES if name in records]
    sections = ["# Results", *([_tables.LEGEND] if races else [])]
    for name, record in records.items():
        try:
            sections.append(_TABLES[name](record))
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{paths[name]} is not a result of these benchmarks ({error!r}). "
                "Move it away, or run that benchmark again."
            ) from error
    text = "\n\n".join(sections) + "\n"
    _files.write_whole(folder / "results.md", text.encode())
    _cli.say(f"\n{text}\nWrote {folder / 'results.md'}")
    if races:
        if importlib.util.find_spec("matplotlib") is None:
            raise UserError(
                "The plot needs matplotlib. Run `pip install -e '.[examples]'`, then "
                f"`python -m benchmarks.report --output={folder}`."
            )
        _plot.races(races, folder / "races.png")


def main(argv: Sequence[str]) -> None:
    draw(Path(_cli.parse(argv, __doc__, "output").output))


if __name__ == "__main__":
    _cli.run(main)
