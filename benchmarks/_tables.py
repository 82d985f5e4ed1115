"""The results as Markdown."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks import _leads, _optimizers, jobs

Record = dict[str, Any]

# The summary's columns, each with one of ours and its rivals.
_MATCHES = {
    "`kfac` over AdamW": ("kfac", ["adam"]),
    "`kfac` over NorMuon or SOAP": ("kfac", _optimizers.MATRIX_PEERS),
    "`kfac_unmarked` over NorMuon": ("kfac_unmarked", ["normuon"]),
    "`kfac_swap` over NorMuon": ("kfac_swap", ["normuon"]),
}
_MARKS = (
    "A score marked * is that of the tuning seed. A count marked + is of a search that "
    "its budget cut short."
)


def figure(value: float) -> str:
    """Three digits, and no exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def league(records: Sequence[Record]) -> str:
    """The summary: one row a job, then geometric means."""
    found = [
        (record["race"], {k: _leads.over(record, *x) for k, x in _MATCHES.items()})
        for record in records
    ]
    columns = [x for x in _MATCHES if any(leads[x] for _, leads in found)]
    if not columns:
        return ""
    raced = [
        (name, [leads[x] for x in columns])
        for name, leads in found
        if any(leads.values())
    ]
    body = [[_code(name), *(lead or "" for lead in leads)] for name, leads in raced]
    groups = {
        "the tuning jobs but `autoencoder`": set(jobs.TUNING) - {"autoencoder"},
        "the check jobs": set(jobs.CHECK),
        "all": {name for name, _ in raced},
    }
    for title, names in groups.items():
        rows = [leads for name, leads in raced if name in names]
        if len(rows) > 1:
            means = (all(x) and _leads.geometric_mean(x) for x in zip(*rows))
            body.append([f"Geometric mean of {title}", *(x or "" for x in means)])
    return _section(
        "Times sooner",
        "A lead is the seconds that a peer needs to reach our mean score, over our "
        "seconds. Under 1, we lose. `kfac` is the defaults with only the rate tuned. "
        "`kfac_unmarked` takes Optax's loss, `kfac_swap` takes none, and "
        "`kfac_identity` has the identity for its factors.",
        _table(["job", *columns], body),
    )


def race(record: Record) -> str:
    """One job: our rows, each peer's curve, and what was tuned."""
    rows = record["optimizers"]
    peers = [name for name in rows if "step_seconds" in rows[name]]
    ours = []
    for name, row in rows.items():
        if row["runs"] and not _optimizers.CONTESTANTS[name].peer:
            scores = [_leads.score(run) for run in row["runs"]]
            seconds = statistics.median(run["seconds"] for run in row["runs"])
            cells = [_lead(record, name, peer, scores) for peer in peers]
            mean = f"{statistics.fmean(scores):.5g}"
            ours.append([_code(name), mean, len(scores), figure(seconds), *cells])
    head = ["ours", "score", "seeds", "seconds", *(f"over {_code(x)}" for x in peers)]
    return _section(
        f"{_code(record['race'])}, {record['size']} size",
        f"The score is the {_text(record['metric'])} after {record['steps']:,} steps, "
        f"on {_text(record['source'])}. Brackets hold the leads of our worst and our "
        "best seed.",
        _table(head, ours) if ours else "",
        _untuned(record),
        _named_table([_details(name, row) for name, row in rows.items()]),
        _MARKS,
        _provenance(record),
    )


def _lead(record: Record, ours: str, peer: str, scores: Sequence[float]) -> str:
    worst, best = (_leads.over(record, ours, [peer], f(scores)) for f in (max, min))
    lead = _leads.over(record, ours, [peer])
    rows = record["optimizers"]
    steps, bound = _leads.steps_needed(rows[peer], statistics.fmean(scores))
    in_steps = _leads.Lead(steps / rows[ours]["runs"][0]["steps"], bound)
    spread = f" ({worst} to {best})" * (str(worst) != str(best))
    return f"{lead}{spread}; {in_steps} in steps"


def _untuned(record: Record) -> str:
    ours, adam = (
        record["optimizers"].get(x, {}).get("tuning") for x in ("kfac", "adam")
    )
    scores = {run["values"]["learning_rate"]: _leads.score(run) for run in ours or ()}
    rates = _leads.untuned(adam or ())
    if not rates or not all(rate in scores for rate in rates):
        return ""
    # An AdamW that was tuned on a longer schedule than ours is judged on that one.
    steps, best = min(
        _leads.best_by_steps(adam).items(), key=lambda x: abs(x[0] - record["steps"])
    )
    return (
        f"With no tuning, at half, once and twice the advised rate of {rates[1]:g}, "
        f"the tuning seed scores {', '.join(f'{scores[x]:.5g}' for x in rates)}. "
        f"Tuned AdamW scores {_leads.score(best):.5g} in {steps:,} steps."
    )


def _details(name: str, row: Record, **first: str) -> dict[str, str]:
    """Returns an optimizer's cells by column. Those in `first` follow its name."""
    fresh = {run["steps"] for run in row["runs"]}
    best = _leads.tuned(row["tuning"])
    settings = best["values"] | best.get("options", {})
    pace = row.get("step_seconds", _leads.pace(row["runs"] or row["tuning"]))
    cells = {"optimizer": _code(name), **first, "ms a step": figure(1000 * pace)}
    cells["compile s"] = figure(row["compile_seconds"])
    if "memory_bytes" in row:
        cells["MiB"] = figure((row["memory_bytes"] or 0) / 2**20)
    return cells | {
        "runs": f"{len(row['tuning'])}{'' if row['finished_tuning'] else '+'}",
        "best": _text(", ".join(f"{key} {value}" for key, value in settings.items())),
        "by steps": ", ".join(
            f"{steps}: {score:.5g}{'' if steps in fresh else '*'}"
            for steps, score in _leads.curve(row).items()
        ),
    }


def breakdown(record: Record) -> str:
    parts = ("gradient", "preconditioning", "statistics", "inverses", "step", "adam")
    body = [
        [
            _code(row["race"]),
            f"`{row['optimizer']}`",
            f"`{row['step_rule']}`",
            *(figure(1000 * row[f"{part}_seconds"]) for part in parts),
            f"{row['statistics_period']}, {row['inverse_period']}",
            f"{row['step_seconds'] / row['adam_seconds']:.2f}",
        ]
        for row in record["rows"]
    ]
    head = ["race", "optimizer", "rule", "gradient", "preconditioning"]
    head += ["statistics, once", "inverses, once", "mean step", "Adam's step"]
    head += ["periods", "× Adam"]
    return _section(
        f"The parts of a step, {record['size']} size",
        "In milliseconds. The gradient is a step of plain SGD, and preconditioning is "
        "all that a step with no refresh adds to it. Statistics and inverses are "
        "differences between periods; the mean step pays for them once a period.",
        _table(head, body),
        _provenance(record),
    )


def ablation(record: Record) -> str:
    raced = record["jobs"]
    variants = dict.fromkeys(name for rows in raced.values() for name in rows)
    body = []
    for name in variants:
        # Where a variant changes nothing, it has the first row's lead, the default's.
        each = [rows.get(name, next(iter(rows.values()))) for rows in raced.values()]
        leads = [_leads.Lead(*row["lead"]) for row in each]
        cells = (x if name in rows else "" for x, rows in zip(leads, raced.values()))
        body.append([name, *cells, _leads.geometric_mean(leads)])
    return _section(
        f"Ablation, {record['size']} size",
        "NorMuon's steps over ours, with the rate tuned for each variant. A cell is "
        "empty where the variant is the same program as the default.",
        _table(["variant", *map(_code, raced), "geometric mean"], body),
        _provenance(record),
    )


def compilation(record: Record) -> str:
    def over_adam(rows: Record, name: str, field: str) -> str:
        own, adam = (rows.get(x, {}).get(field) for x in (name, "adam"))
        return f"{own / adam:.2f}" if own and adam else ""

    head = ["race", "optimizer", "seconds", "of which tracing", "× Adam"]
    body = [
        [
            _code(race),
            f"`{name}`",
            figure(row["seconds"]),
            figure(row["tracing_seconds"]),
            *(over_adam(rows, name, x) for x in ("seconds", "again_seconds")),
        ]
        for race, rows in record["races"].items()
        for name, row in rows.items()
    ]
    return _section(
        f"Compilation, {record['size']} size",
        "Seconds for `init` and the training step, in a new process for each "
        "optimizer. Tracing is the part that JAX's compilation cache cannot save.",
        _table([*head, "for a new batch shape"], body),
        _provenance(record | {"command": "; ".join(record["commands"].values())}),
    )


def growth(record: Record) -> str:
    rows = {(row["model"], row["optimizer"]): row for row in record["rows"]}

    def cell(row: Record, field: str, unit: float) -> str:
        if row[field] is None:
            return ""
        text = figure(row[field] / unit)
        others = {"Adam": rows.get((row["model"], "adam"))}
        if row["model"].startswith("10x"):
            others["base"] = rows.get(("base", row["optimizer"]))
        ratios = [
            f"{row[field] / other[field]:.2f}× {name}"
            for name, other in others.items()
            if other and other is not row
        ]
        return f"{text} ({', '.join(ratios)})" if ratios else text

    body = [
        [
            row["model"],
            f"{row['parameters']:,}",
            f"{row['shape']['batch']} × {row['shape']['context']}",
            f"`{row['optimizer']}`",
            cell(row, "step_seconds", 1e-3),
            cell(row, "compile_seconds", 1),
            cell(row, "memory_bytes", 2**20),
        ]
        for row in rows.values()
    ]
    head = [
        "model",
        "parameters",
        "batch",
        "optimizer",
        "ms a step",
        "compile s",
        "MiB",
    ]
    return _section(
        f"Growth, {record['size']} size",
        "Transformers on random tokens. Steps include the refreshes.",
        _table(head, body),
        _provenance(record),
    )


def science(record: Record) -> str:
    def cells(name: str, row: Record, target: float) -> dict[str, str]:
        steps, bound = _leads.steps_needed(row, target)
        pace = _leads.pace(row["tuning"])
        seconds = {"seconds to the target": f"{bound}{figure(steps * pace)}"}
        return _details(name, row | {"step_seconds": pace}, **seconds)

    parts = []
    for name, problem in record["problems"].items():
        target, rows = problem["target"], problem["optimizers"].items()
        parts += [
            f"{_code(name)} scores the {_text(problem['metric'])}, and its target is "
            f"{target:.3g}.",
            _named_table([cells(k, x, target) for k, x in rows]),
        ]
    title = f"Science, {record['size']} size"
    return _section(title, *parts, _MARKS, _provenance(record))


def _provenance(record: Record) -> str:
    machine = record["machine"]
    text = (
        f"{_code(record['command'])} on {machine['device']}, with jax "
        f"{machine['jax']} and optax {machine['optax']}."
    )
    if machine["xla_flags"]:
        text += f" `XLA_FLAGS={machine['xla_flags']}`."
    if "threads" in record:
        at_once = record["threads"]
        text += f" Programs were compiled in one process, {at_once} at a time."
    if machine["compilation_cache"]:
        text += " JAX's compilation cache was on."
    return text


def _code(name: str) -> str:
    """A name may come from a user's file, and must not end the span or the cell."""
    return "`" + name.replace("`", "'").replace("|", "\\|") + "`"


def _text(words: str) -> str:
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(words.split()))


def _table(head: Sequence[str], body: Iterable[Sequence[Any]]) -> str:
    rows = [head, ["---"] * len(head), *body]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _named_table(rows: Sequence[dict[str, str]]) -> str:
    """Lays out rows that all have the same columns. With no rows there is no table."""
    return _table([*rows[0]], [[*row.values()] for row in rows]) if rows else ""


def _section(title: str, *paragraphs: str) -> str:
    return "\n\n".join([f"## {title}", *(p.strip() for p in paragraphs if p)])
