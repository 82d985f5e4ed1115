"""Measures what each ingredient of the default step rule is worth, in steps.

    python -m benchmarks.ablation --size=small --output=runs/benchmarks

Each variant has its rate tuned, and then runs on fresh seeds. Its lead is the number of
steps that NorMuon needs to reach its score, by the curve in --settings, over its own.
"""

import statistics
from typing import Any
from unittest import mock

from benchmarks import _cli, _leads, _records, _settings, report, tune
from benchmarks._cli import FLAGS
from benchmarks._optimizers import IDENTITY_DAMPING, RATE_MULTIPLE
from benchmarks._runner import Runner
from benchmarks.jobs.job import Job
from examples import cli
from examples.errors import UserError
from kfac_lite._kfac import default

DEFAULT = "The default"
# What each variant replaces among the constants of the default rule.
VARIANTS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "No curvature": {"DAMPING_MULTIPLE": IDENTITY_DAMPING},
    "The noise taken to be 1": {"QUIETEST": 1.0},
    "No drift": {"MOST_DRIFT": 0},
    "A drift of half the span": {"DRIFT_SPAN": 1 / 16},
    "A third of the damping": {"DAMPING_MULTIPLE": 3},
    "No floor under the inverses": {"FLOOR": 0.0},
    "No floor and no projection": {"QUIET": 1.0, "NOISY": 2.0},
    "The floor and the projection, always": {"QUIET": -1.0, "NOISY": 0.0},
    "Five iterations": {"ITERATIONS": 5},
    "No limit on a layer's effect": {"MOST_EFFECT": 1e6},
}
ABOUT = (
    "NorMuon's steps over ours, with the rate tuned for each variant. A cell is empty "
    "where the variant is the same program as the default."
)


def define_flags() -> None:
    _cli.define_flags(*_cli.JOBS, "settings", "output", "seeds")
    FLAGS.set_default("races", "tuning")


def main() -> None:
    settings, jobs = _settings.read(_cli.settings_path()), _cli.load_jobs()
    rivals = {job.name: _rival(settings, job) for job in jobs}
    path, raced = _cli.output("ablation"), {}
    for job in jobs:
        raced[job.name] = ablate(job, rivals[job.name], FLAGS.seeds)
        record = _cli.record("ablation", about=ABOUT, rows=_rows(raced), jobs=raced)
        _records.write(path, record)
    report.draw(path.parent)


def _rows(raced: dict[str, Any]) -> list[dict[str, str]]:
    rows = []
    for name in dict.fromkeys(name for each in raced.values() for name in each):
        # Where a variant changes nothing, it has the default's lead.
        leads = {k: x.get(name, x[DEFAULT])["lead"] for k, x in raced.items()}
        cells = {k: str(lead) if name in raced[k] else "" for k, lead in leads.items()}
        mean = _leads.geometric_mean(list(leads.values()))
        rows.append({"variant": name, **cells, "geometric mean": mean})
    return rows


def ablate(job: Job, rival: dict[str, Any], seeds: int) -> dict[str, Any]:
    """Returns the runs and the lead of each variant that differs on this job."""
    rows: dict[str, Any] = {}
    programs, start = set(), {"learning_rate": RATE_MULTIPLE * job.rate}
    for name, replaced in VARIANTS.items():
        runner = Runner(job, "kfac")
        with mock.patch.dict(vars(default), replaced):
            lowered = runner.lower()
        if (program := lowered[1].as_text()) in programs:
            continue
        programs.add(program)
        runner.compile(lowered)
        print(name)
        tuning = tune.search_rate(runner, job.steps, start)
        best = min(tuning, key=_leads.score)["values"]
        start = best if name == DEFAULT else start
        runs = [tune.run(runner, job.steps, seed + 1, best) for seed in range(seeds)]
        score = statistics.fmean(map(_leads.score, runs))
        steps, bound = _leads.steps_needed(rival, score)
        lead = _leads.Lead(steps / job.steps, bound)
        rows[name] = {"tuning": tuning, "runs": runs, "lead": lead}
    return rows


def _rival(settings: dict[str, Any], job: Job) -> dict[str, Any]:
    """Returns NorMuon's tuning runs, as a row of a race's record."""
    (entry,) = _settings.entries(settings, job, ["normuon"])
    if not entry.runs or entry.section.get("source") != job.source:
        raise UserError(
            f"The settings have no runs of NorMuon on {job.name} with {job.source}. "
            "Make them with `python -m benchmarks.tune`."
        )
    return entry.row()


if __name__ == "__main__":
    cli.run(define_flags, main)
