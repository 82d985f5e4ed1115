"""Times the compilation of one optimizer's step, in a process that has done no other.

    python -m benchmarks.compilation --optimizers=adam
    python -m benchmarks.compilation --optimizers=kfac

A process remembers the kernels that it has tuned, so a second optimizer in it would
seem to compile faster than it does. Each command adds its rows to the same table.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from benchmarks import _cli, _records, report
from benchmarks._runner import Runner
from benchmarks.jobs.job import Job
from examples._errors import UserError


def main(argv: Sequence[str]) -> None:
    values = _cli.parse(argv, __doc__, "DATA optimizers output", optimizers=["kfac"])
    if len(values.optimizers) != 1:
        raise UserError(
            "Give --optimizers one name, and run the command once for each."
        )
    (name,) = values.optimizers
    path = _cli.new_file(values, "output", "compilation.json")
    setting = {"size": values.size, "machine": _records.machine()}
    record: dict[str, Any] = {**setting, "commands": {}, "races": {}}
    if path.exists():
        record = _records.read(path)
        if any(record.get(key) != value for key, value in setting.items()):
            raise UserError(
                f"{path} is from another size or machine. Move it away, or give "
                "--output another folder."
            )
    record["commands"][name] = _cli.command("compilation", argv)
    for job in _cli.load_jobs(values):
        runner = Runner(job, name).compile()
        # Half the examples stand for a second bucket of lengths.
        halved = dataclasses.replace(job, sample=functools.partial(_half, job))
        record["races"].setdefault(job.name, {})[name] = {
            "tracing_seconds": _records.number(runner.tracing_seconds),
            "seconds": _records.number(runner.compile_seconds),
            "again_seconds": _records.number(
                Runner(halved, name).compile().compile_seconds
            ),
        }
        _records.write(path, record)
        _cli.say(f"Compiled {runner} in {runner.compile_seconds:.1f} s.")
    report.draw(path.parent)


def _half(job: Job, *arguments: Any) -> Any:
    batch = job.sample(*arguments)
    count = len(jax.tree.leaves(batch)[-1])
    return jax.tree.map(lambda x: x[: count // 2] if len(x) == count else x, batch)


if __name__ == "__main__":
    _cli.run(main)
