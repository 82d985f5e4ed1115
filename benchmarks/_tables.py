"""The results as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks import _optimizers, _standings
from benchmarks._standings import Standing, Time, figure

Record = dict[str, Any]


def race(record: Record) -> str:
    rows, standings = record["optimizers"], _standings.of_race(record)
    ours = [
        n for n in _optimizers.HEADLINE if n in standings and standings[n].median.met
    ]
    head = ["optimizer", "seconds", "range", "seeds", *(f"× `{name}`" for name in ours)]
    # Programs that compile side by side mostly wait for each other.
    alone = record["threads"] == 1
    head += ["steps", "ms a step", "score", *["compile s"] * alone, "MiB"]
    body = [
        [
            f"`{name}`",
            _time(standing.median, rows[name]),
            f"{standing.fastest} to {standing.slowest}" if standing.seeds > 1 else "",
            standing.seeds,
            *(_time(_ratio(standing, standings[other]), rows[name]) for other in ours),
            f"{standing.steps:,.0f}",
            figure(1000 * standing.step_seconds),
            f"{standing.score:.4g}",
            *[figure(rows[name]["compile_seconds"])] * alone,
            _mebibytes(rows[name]["memory_bytes"]),
        ]
        for name, standing in standings.items()
    ]
    absent = [
        f"`{name}` did not race: {row.get('not_raced', 'no time was left')}."
        for name, row in rows.items()
        if name not in standings
    ]
    other_data = record["tuned_on"] != record["source"]
    return _section(
        f"`{record['race']}`, {record['size']} size",
        f"Target: {record['metric']} ≤ {record['target']}, on {record['source']}. "
        + " ".join(_verdict(name, standings, rows) for name in _optimizers.HEADLINE),
        _table(head, body),
        " ".join(absent),
        f"Tuned on {record['tuned_on']}{', not on these data' if other_data else ''}:",
        _table(
            ["optimizer", "settings", "score", "runs", "grid", "search"],
            (_tuning(name, row) for name, row in rows.items() if "tuned" in row),
        ),
        _provenance(record),
    )


LEGEND = (
    "Seconds are those of the shortest whole schedule that meets the target: the "
    "median over seeds that tuning did not use, without compiling or evaluating. "
    "`> N` missed the target in N seconds, and shows its best score. `≤ N` met it, but "
    "tuning had not found its shortest schedule. MiB is the compiler's count for one "
    "step, without the data set. Programs in one process share tuned kernels, so later "
    "ones compile faster. `kfac` is the defaults with only the learning rate "
    "tuned, `kfac_best` has chosen options, `kfac_unmarked` takes Optax's loss and "
    "`kfac_swap` takes none."
)


def breakdown(record: Record) -> str:
    parts = ("gradient", "preconditioning", "statistics", "inverses", "step", "adam")
    body = [
        [
            f"`{row['race']}`",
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


def compilation(record: Record) -> str:
    body = [
        [
            f"`{race}`",
            f"`{name}`",
            figure(row["seconds"]),
            figure(row["tracing_seconds"]),
            f"{row['seconds'] / rows['adam']['seconds']:.2f}" if "adam" in rows else "",
        ]
        for race, rows in record["races"].items()
        for name, row in rows.items()
    ]
    return _section(
        f"Compilation, {record['size']} size",
        "Seconds for the training step, in a new process for each optimizer. Tracing "
        "is the part that JAX's compilation cache cannot save.",
        _table(["race", "optimizer", "seconds", "of which tracing", "× Adam"], body),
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


def _verdict(name: str, standings: dict[str, Standing], rows: Record) -> str:
    peers = {
        n: s.median for n, s in standings.items() if _optimizers.CONTESTANTS[n].peer
    }
    if name not in standings or not peers:
        return ""
    own = standings[name].median
    if not own.met:
        lost = any(time.met for time in peers.values())
        return f"**`{name}` {'loses: it ' if lost else ''}misses the target.**"
    if ahead := [n for n, t in peers.items() if t.met and t.seconds <= own.seconds]:
        return f"**`{name}` loses** to {', '.join(f'`{n}`' for n in ahead)}."
    unsettled = [
        f"`{n}`"
        for n, t in peers.items()
        if t.seconds < own.seconds or (t.met and not rows[n]["tuned"]["met"])
    ]
    if unsettled:
        return (
            f"`{name}` leads, but against {', '.join(unsettled)} that is not settled."
        )
    # A lead of under 3% is within the difference between two timings of one run.
    if level := [f"`{n}`" for n, t in peers.items() if t.seconds < 1.03 * own.seconds]:
        return f"**`{name}` ties** with {', '.join(level)}."
    return f"**`{name}` wins.**"


def _ratio(standing: Standing, ours: Standing) -> Time:
    return Time(standing.median.seconds / ours.median.seconds, standing.median.met)


def _time(time: Time, row: Record) -> str:
    return f"≤ {time}" if time.met and _standings.may_be_shorter(row) else str(time)


def _tuning(name: str, row: Record) -> list[Any]:
    tuned, tuning = row["tuned"], row["tuning"]
    settings = {"steps": tuned["steps"], **tuned["values"], **tuned["options"]}
    return [
        f"`{name}`",
        ", ".join(f"{key} {value}" for key, value in settings.items()),
        "diverged" if tuned["score"] is None else f"{tuned['score']:.4g}",
        tuning["runs"],
        "; ".join(
            f"{key} {', '.join(map(str, tried))}"
            for key, tried in tuning["grid"].items()
        ),
        tuning["status"],
    ]


def _provenance(record: Record) -> str:
    machine = record["machine"]
    text = (
        f"`{record['command']}` on {machine['device']}, with jax {machine['jax']} and "
        f"optax {machine['optax']}."
    )
    if machine["xla_flags"]:
        text += f" `XLA_FLAGS={machine['xla_flags']}`."
    if "threads" in record:
        at_once = record["threads"]
        text += f" Programs were compiled in one process, {at_once} at a time."
    if machine["compilation_cache"]:
        text += " JAX's compilation cache was on."
    return text


def _mebibytes(count: int | None) -> str:
    return "" if count is None else figure(count / 2**20)


def _table(head: Sequence[str], body: Iterable[Sequence[Any]]) -> str:
    rows = [head, ["---"] * len(head), *body]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _section(title: str, *paragraphs: str) -> str:
    return "\n\n".join([f"## {title}", *(p.strip() for p in paragraphs if p)])
