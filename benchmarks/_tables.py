"""The results as Markdown."""

import re
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks import _leads, _optimizers, jobs

Record = dict[str, Any]

# The summary's columns, each with one of ours and its rivals.
MATCHES = {
    "kfac over AdamW": ("kfac", ["adam"]),
    "kfac over NorMuon or SOAP": ("kfac", _optimizers.MATRIX_PEERS),
    **{
        f"{name} over NorMuon or SOAP": (name, _optimizers.MATRIX_PEERS)
        for name in ("kfac_example", "kfac_unmarked", "kfac_one_line", "kfac_swap")
    },
}
_IN_STEPS = "kfac over NorMuon or SOAP, in steps"
_SEED = " (tuning seed)"
MARKS = (
    "A score in (round brackets) is that of the tuning seed. A count marked + is of a "
    "search that its budget cut short."
)


def name_of(record: Record) -> str:
    return record["race"] + _SEED * record.get("tuning_seed", False)


def league(records: Sequence[Record]) -> str:
    """The summary: one row a job, then geometric means."""
    rows = {record["race"]: _summary(record) for record in records}
    rows = {name: row for name, row in rows.items() if any(map(row.get, MATCHES))}
    groups: dict[str, Sequence[str]] = {
        "the quiet jobs": jobs.QUIET,
        "the quiet checks": jobs.QUIET_CHECK,
        "the noisy jobs": jobs.NOISY,
        "all": list(rows),
    }
    means = []
    for title, names in groups.items():
        if len(members := [rows[name] for name in names if name in rows]) > 1:
            columns = {k: [x[k] for x in members] for k in (*MATCHES, _IN_STEPS)}
            found = {k: _leads.geometric_mean(x) for k, x in columns.items() if all(x)}
            means.append({"job": f"Geometric mean of {title}", **found})
    about = (
        "A lead is the seconds that a peer needs to reach our mean score, over our "
        "seconds. Under 1, we lose. `kfac` is the defaults with only the rate tuned. "
        "`kfac_example` gathers its statistics on one fixed batch, `kfac_unmarked` "
        "takes Optax's loss, and `kfac_one_line` does both. `kfac_swap` takes no loss. "
        "The last columns say how long a peer's run must be for `kfac` to finish "
        "first with compilation counted, if its lead holds at that length."
    )
    table = _table([*rows.values(), *means])
    return _section("Times sooner", about, table) if rows else ""


def _summary(record: Record) -> Record:
    ours, peers = "kfac", _optimizers.MATRIX_PEERS
    return {
        "job": name_of(record),
        **{title: _leads.over(record, *match) for title, match in MATCHES.items()},
        _IN_STEPS: _leads.in_steps(record, ours, peers),
        "noise": record["optimizers"].get(ours, {}).get("noise"),
        "seconds to repay compiling, against AdamW": _repaid(record, ["adam"]),
        "against NorMuon or SOAP": _repaid(record, peers),
    }


def _repaid(record: Record, peers: Sequence[str]) -> Any:
    """Returns the seconds of a run from which `kfac` is ahead of all these peers."""
    rows, each = (
        record["optimizers"],
        {x: _leads.over(record, "kfac", [x]) for x in peers},
    )
    leads = {name: lead for name, lead in each.items() if lead is not None}
    if not leads or any("compile_seconds" not in rows[name] for name in leads):
        return None
    if behind := [lead for lead in leads.values() if lead.times <= 1]:
        return "unknown" if all(lead.undecided for lead in behind) else "never"
    ours = rows["kfac"]["compile_seconds"]
    seconds = (
        max(ours - rows[name]["compile_seconds"], 0) / (1 - 1 / lead.times)
        for name, lead in leads.items()
    )
    return f"{max(seconds):.0f}"


def race(record: Record) -> str:
    """One job: our rows, each peer's curve, and what was tuned."""
    rows, ours = record["optimizers"], []
    peers = [name for name in rows if "step_seconds" in rows[name]]
    for name, row in rows.items():
        if row["runs"] and not _optimizers.CONTESTANTS[name].peer:
            scores = [_leads.score(run) for run in row["runs"]]
            cells = {
                "ours": name,
                "score": f"{statistics.fmean(scores):.5g}",
                "seeds": len(scores),
                "seconds": statistics.median(run["seconds"] for run in row["runs"]),
            }
            ours.append(
                cells | {f"over {x}": _lead(record, name, x, scores) for x in peers}
            )
    return _section(
        f"{_cell(name_of(record))}, {record['size']} size",
        f"The score is the {_cell(record['metric'])} after {record['steps']:,} steps, "
        f"on {_cell(record['source'])}. Brackets hold the leads of our worst and our "
        "best seed.",
        _table(ours),
        _untuned(record),
        _table([details(name, row) for name, row in rows.items()]),
        MARKS,
        _provenance(record),
    )


def other(name: str, record: Record) -> str:
    """Any other record, which has its table as `rows` and explains it in `about`."""
    title = f"{_cell(name).capitalize()}, {record['size']} size"
    return _section(title, record["about"], _table(record["rows"]), _provenance(record))


def details(name: str, row: Record) -> dict[str, Any]:
    """Returns the cells that say how an optimizer was tuned, and what it scored."""
    fresh = {run["steps"] for run in row["runs"] if run["seed"]}
    best = _leads.tuned(row["tuning"] or row["runs"])
    settings = best["values"] | best.get("options", {})
    pace = row.get("step_seconds", _leads.pace(row["runs"] or row["tuning"]))
    return {
        "optimizer": name,
        "ms a step": 1000 * pace,
        "compile s": row.get("compile_seconds"),
        "MiB": row.get("memory_bytes") and row["memory_bytes"] / 2**20,
        "runs": f"{len(row['tuning'])}{'' if row['finished_tuning'] else '+'}",
        "best": ", ".join(f"{key} {value}" for key, value in settings.items()),
        "by steps": ", ".join(
            f"{steps}: {score:.5g}" if steps in fresh else f"{steps}: ({score:.5g})"
            for steps, score in _leads.curve(row).items()
        ),
    }


def _lead(record: Record, ours: str, peer: str, scores: Sequence[float]) -> str:
    worst, best = (_leads.over(record, ours, [peer], f(scores)) for f in (max, min))
    lead = _leads.over(record, ours, [peer])
    in_steps = _leads.in_steps(record, ours, [peer])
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


def _provenance(record: Record) -> str:
    machine = record["machine"]
    flags = machine["xla_flags"] and f"XLA_FLAGS='{machine['xla_flags']}' "
    cache = ", and a compilation cache" * machine["compilation_cache"]
    return (
        f"Measured on {machine['device']}, with jax {machine['jax']} and optax "
        f"{machine['optax']}{cache}:\n\n    {flags}{record['command']}"
    )


def _cell(value: Any) -> str:
    """Rounds a number, and keeps a user's words from being read as Markdown."""
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(str(value or "").split()))


def _table(rows: Sequence[dict[str, Any]]) -> str:
    """Lays out the columns that have a value in any row."""
    keys = dict.fromkeys(key for row in rows for key in row)
    head = [key for key in keys if any(row.get(key) is not None for row in rows)]
    lines: list[Any] = [head, ["---"] * len(head)]
    lines += ([row.get(key) for key in head] for row in rows)
    return "\n".join(f"| {' | '.join(map(_cell, x))} |" for x in lines) if rows else ""


def _section(title: str, *paragraphs: str) -> str:
    return "\n\n".join([f"## {title}", *filter(None, paragraphs)])
