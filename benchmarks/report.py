"""Redraws results.md and races.png from the JSON files in a folder, running nothing.

    python -m benchmarks.report --output=runs/benchmarks
    python -m benchmarks.report --settings=benchmarks/settings/full.json

To merge separate runs, put their JSON files in one folder. With --settings, a job that
the folder lacks gets its leads from its tuning runs, and is marked so.
"""

import importlib.util
import shlex
import sys
import types
from pathlib import Path
from typing import Any

from absl import flags

from benchmarks import _cli, _leads, _records, _settings, _tables, jobs
from examples import cli, files, reports
from examples.errors import UserError


def draw(folder: Path, tuned: dict[str, Any] | None = None) -> None:
    """Reports the records in `folder`, and those in `tuned` that it lacks."""
    found = {path.stem: _records.read(path) for path in sorted(folder.glob("*.json"))}
    found = (tuned or {}) | found
    records = {name: found[name] for name in jobs.NAMES if name in found}
    records |= {name: x for name, x in found.items() if {"race", "command"} & x.keys()}
    if not records:
        raise UserError(
            f"{folder} holds no results. Run `python -m benchmarks.race` first, or "
            "give --output another folder."
        )
    sections = []
    for name, x in records.items():
        try:
            sections.append(_tables.race(x) if "race" in x else _tables.other(name, x))
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{folder / name}.json is not a result of these benchmarks ({error!r})."
                " Move it away, or run that benchmark again."
            ) from error
    races = [record for record in records.values() if "race" in record]
    text = "\n\n".join(filter(None, ["# Results", _tables.league(races), *sections]))
    files.write_whole(folder / "results.md", f"{text}\n".encode())
    print(f"\n{text}\n\nWrote {folder / 'results.md'}")
    if races := [x for x in races if x["optimizers"].get("kfac", {}).get("runs")]:
        plot(races, folder / "races.png")


def plot(races: list[dict[str, Any]], path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError(
            "The plot needs matplotlib. Run `pip install -e '.[examples]'`, then "
            f"`python -m benchmarks.report --output={path.parent}`."
        )
    with reports.drawing(path, (7.5, 1.4 + 0.5 * len(races))) as figure:
        draw_leads(figure.subplots(), {_tables.name_of(x): x for x in races})
        figure.legend(loc="outside upper center", ncols=2, frameon=False)


def draw_leads(panel: Any, races: dict[str, Any]) -> None:
    """Draws our leads on each named race, as bars that start from a tie."""
    for label, shift in zip(_tables.MATCHES, (-0.22, 0.22)):
        leads = (_leads.over(x, *_tables.MATCHES[label]) for x in races.values())
        bars = {i + shift: lead for i, lead in enumerate(leads) if lead}
        widths = []
        for y, lead in bars.items():
            widths.append(0 if lead.undecided else lead.times - 1)
            text = "not reached" if lead.undecided else lead
            panel.text(max(lead.times, 1), y, f" {text}", va="center", size=8)
        panel.barh(list(bars), widths, 0.42, left=1, label=label if bars else None)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xscale("log", base=2)
    panel.set_xlim(min(0.9 * panel.get_xlim()[0], 0.7), 1.5 * panel.get_xlim()[1])
    panel.xaxis.set_major_formatter("{x:g}")
    panel.set_yticks(range(len(races)), races, parse_math=False)
    panel.set(xlabel="times as fast (under 1, we lose)", ylim=(len(races) - 0.4, -0.6))


def from_settings(path: Path) -> dict[str, Any]:
    """Returns a record for each job on which `kfac` has tuning runs."""
    settings, records = _settings.read(path), {}
    for name, section in settings.items():
        if not (own := section["optimizers"].get("kfac", {}).get("runs")):
            continue
        # Of a job, the searches need only its schedule and a rough rate.
        steps, rate = own[-1]["steps"], own[-1]["values"]["learning_rate"]
        job: Any = types.SimpleNamespace(name=name, steps=steps, rate=rate)
        rows = {}
        for entry in _settings.entries(settings, job, []):
            if best := entry.best:
                pace = _leads.pace(entry.runs, best)
                row = rows[entry.name] = entry.row()
                if entry.contestant.peer:
                    row["step_seconds"] = pace
                else:
                    row["runs"] = [best | {"seed": 0, "seconds": steps * pace}]
        devices = " and ".join(dict.fromkeys(x["device"] for x in section["machines"]))
        records[name] = {
            "race": name,
            "tuning_seed": True,
            "size": path.stem,
            "metric": "job's own metric",
            "source": section["source"],
            "steps": steps,
            "command": shlex.join(["python", "-m", "benchmarks.report", *sys.argv[1:]]),
            "machine": section["machines"][-1] | {"device": devices},
            "optimizers": rows,
        }
    return records


def define_flags() -> None:
    _cli.define_flags("output")
    flags.DEFINE_string("settings", None, "A file of tuning runs, to report those too.")


def main() -> None:
    path = _cli.FLAGS.settings
    draw(Path(_cli.FLAGS.output).expanduser(), path and from_settings(Path(path)))


if __name__ == "__main__":
    cli.run(define_flags, main)
