"""Redraws results.md and races.png from the JSON files in a folder, running nothing.

    python -m benchmarks.report --output=runs/benchmarks

To merge separate runs, put their JSON files in one folder.
"""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from benchmarks import _cli, _plot, _records, _tables, jobs
from examples import _files
from examples._errors import UserError

_TABLES = {
    "ablation": _tables.ablation,
    "breakdown": _tables.breakdown,
    "compilation": _tables.compilation,
    "growth": _tables.growth,
    "science": _tables.science,
}


def draw(folder: Path) -> None:
    paths = {name: folder / f"{name}.json" for name in jobs.NAMES}
    paths |= {path.stem: path for path in sorted(folder.glob("*.json"))}
    records = {name: _records.read(x) for name, x in paths.items() if x.exists()}
    races = {
        name: x for name, x in records.items() if name in jobs.NAMES or "race" in x
    }
    others = {name: records[name] for name in _TABLES if name in records}
    if not races and not others:
        raise UserError(
            f"{folder} holds no results. Run `python -m benchmarks.race` first, or "
            "give --output another folder."
        )
    sections = []
    for name, record in (races | others).items():
        try:
            sections.append(_TABLES.get(name, _tables.race)(record))
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{paths[name]} is not a result of these benchmarks ({error!r}). "
                "Move it away, or run that benchmark again."
            ) from error
    summary = _tables.league(list(races.values()))
    text = "\n\n".join(filter(None, ["# Results", summary, *sections])) + "\n"
    _files.write_whole(folder / "results.md", text.encode())
    _cli.say(f"\n{text}\nWrote {folder / 'results.md'}")
    raced = [x for x in races.values() if x["optimizers"].get("kfac", {}).get("runs")]
    if raced:
        if importlib.util.find_spec("matplotlib") is None:
            raise UserError(
                "The plot needs matplotlib. Run `pip install -e '.[examples]'`, then "
                f"`python -m benchmarks.report --output={folder}`."
            )
        _plot.races(raced, folder / "races.png")


def main(argv: Sequence[str]) -> None:
    draw(Path(_cli.parse(argv, __doc__, "output").output))


if __name__ == "__main__":
    _cli.run(main)
