"""Measures what each ingredient of the default step rule is worth, in steps.

    python -m benchmarks.ablation --size=small --output=runs/benchmarks

Each variant has its rate tuned, and then runs on fresh seeds. Its lead is the number of
steps that NorMuon needs to reach its score, by the curve in --settings, over its own.
With --swap, the optimizer is given no loss.
"""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import _cli, _leads, _records, _search, _settings, report, tune
from benchmarks._optimizers import IDENTITY_DAMPING, RATE_MULTIPLE
from benchmarks._runner import Runner
from benchmarks.jobs import TUNING
from benchmarks.jobs.job import Job
from examples._errors import UserError
from kfac_lite._optimizer.rules import auto
from kfac_lite._optimizer.rules.rms import Rms

DEFAULT, IDENTITY = "The default", "Identity factors"
# What each variant replaces in the default rule's module.
VARIANTS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    IDENTITY: {},
    "No orthogonalising": {"Orthogonal": Rms},
    "Orthogonalising with many outputs too": {"_MANY_OUTPUTS": math.inf},
    "No heavy damping": {"_HEAVY_DAMPING": 1},
    "No damping for few rows": {"_SCARCE_DAMPING": 0},
    "No annealing": {"_ANNEALING": [(auto._HEAVY_DAMPING,) * 2] * 2},
    "No narrowing": {"_NARROWEST": 1},
    "No longer step for a convolution with few inputs": {"_LONGEST": 1},
    "Adam's own rate for embeddings": {"_TABLE_MULTIPLE": 1},
    "K-FAC for a vocabulary's head": {"_VOCABULARY": math.inf},
}
SWAP_VARIANTS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    IDENTITY: {},
    "A factor for each axis": {"_FOLDED_AXES": math.inf},
}


def main(argv: Sequence[str]) -> None:
    values = _cli.parse(
        argv, __doc__, "DATA settings output seeds swap", races=list(TUNING)
    )
    settings = _settings.read(Path(values.settings))
    jobs = _cli.load_jobs(values)
    rivals = {job.name: _rival(settings, job) for job in jobs}
    path = _cli.new_file(values, "output", "ablation.json")
    record: dict[str, Any] = {
        "size": values.size,
        "command": _cli.command("ablation", argv),
        "machine": _records.machine(),
        "jobs": {},
    }
    for job in jobs:
        record["jobs"][job.name] = ablate(
            job, rivals[job.name], values.seeds, values.swap
        )
        _records.write(path, record)
    report.draw(Path(values.output))


def ablate(job: Job, rival: dict[str, Any], seeds: int, swap: bool) -> dict[str, Any]:
    """Returns the runs and the lead of each variant that differs on this job."""
    rows: dict[str, Any] = {}
    programs, start = set(), {"learning_rate": RATE_MULTIPLE * job.rate}
    for name, replaced in (SWAP_VARIANTS if swap else VARIANTS).items():
        options = {"damping": IDENTITY_DAMPING} if name == IDENTITY else {}
        runner = Runner(job, "kfac_swap" if swap else "kfac", options)
        with mock.patch.dict(vars(auto), replaced):
            lowered = runner.lower()
        if (program := lowered[1][0].as_text()) in programs:
            continue
        programs.add(program)
        runner.compile(lowered)
        _cli.say(name)
        tuning: list[_leads.Run] = []
        while trial := _search.Search(job.steps, start, {}).next_trial(tuning):
            tuning.append(tune.run(runner, job.steps, tune.SEED, trial.values))
        best = min(tuning, key=_leads.score)["values"]
        start = best if name == DEFAULT else start
        runs = [tune.run(runner, job.steps, seed + 1, best) for seed in range(seeds)]
        score = statistics.fmean(map(_leads.score, runs))
        steps, bound = _leads.steps_needed(rival, score)
        lead = _records.number(steps / job.steps), bound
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
    return {"tuning": entry.runs, "runs": []}


if __name__ == "__main__":
    _cli.run(main)
