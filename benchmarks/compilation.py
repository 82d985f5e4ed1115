"""Times the compilation of one optimizer's step, in a process that has done no other.

    python -m benchmarks.compilation --optimizers=adam
    python -m benchmarks.compilation --optimizers=kfac

A process remembers the kernels that it has tuned, so a second optimizer in it would
seem to compile faster than it does. Each command adds its rows to the same table.
"""

import dataclasses
import functools
from typing import Any

import jax

from benchmarks import _cli, _records, report
from benchmarks._runner import Runner
from benchmarks.jobs.job import Job
from examples import cli
from examples.errors import UserError

ABOUT = (
    "Seconds for `init` and the training step, in a new process for each optimizer. "
    "Tracing is the part that JAX's compilation cache cannot save."
)


def define_flags() -> None:
    _cli.define_flags(*_cli.JOBS, "output", optimizers="kfac")


def main() -> None:
    if len(_cli.FLAGS.optimizers) != 1:
        raise UserError("Give --optimizers one name, and run this once for each.")
    (name,), path = _cli.FLAGS.optimizers, _cli.output("compilation")
    record, rows = _cli.record("compilation", about=ABOUT), {}
    if path.exists():
        before = _records.read(path)
        if any(before.get(key) != record[key] for key in ("size", "machine", "about")):
            raise UserError(
                f"{path} is from another size, machine or release. Move it away, or "
                "give --output another folder."
            )
        rows = {(row["job"], row["optimizer"]): row for row in before["rows"]}
        record["command"] = f"{before['command']}; {record['command']}"
    for job in _cli.load_jobs():
        runner = Runner(job, name).compile()
        # Half the examples stand for a second bucket of lengths.
        halved = dataclasses.replace(job, sample=functools.partial(_half, job))
        rows[job.name, name] = {
            "job": job.name,
            "optimizer": name,
            "seconds": runner.compile_seconds,
            "of which tracing": runner.tracing_seconds,
            "for a new batch shape": Runner(halved, name).compile().compile_seconds,
        }
        for row in rows.values():
            if adam := rows.get((row["job"], "adam")):
                row["× Adam"] = row["seconds"] / adam["seconds"]
        _records.write(path, record | {"rows": [rows[key] for key in sorted(rows)]})
        print(f"Compiled {runner} in {runner.compile_seconds:.1f} s.")
    report.draw(path.parent)


def _half(job: Job, *arguments: Any) -> Any:
    batch = job.sample(*arguments)
    count = len(jax.tree.leaves(batch)[-1])
    return jax.tree.map(lambda x: x[: count // 2] if len(x) == count else x, batch)


if __name__ == "__main__":
    cli.run(define_flags, main)
