"""Measures how step time, compile time and memory grow, beside Adam's.

    python -m benchmarks.growth

A transformer is given ten times the layers, then ten times the batch. The last model
has GPT-2's 50,257 words and tied head, and at the full size it is GPT-2 small.
"""

from typing import Any

import jax
import numpy as np

from benchmarks import _cli, _optimizers, _records, report
from benchmarks._runner import Runner
from benchmarks.jobs import _data, _recipes
from benchmarks.jobs.job import Job
from examples import cli
from examples.gpt import GPT

ABOUT = "Transformers on random tokens. Steps include the refreshes."
# Past the frequent refreshes of the first steps, and then a whole default period.
_SKIP, _STEPS = 256, 64


def models(size: str) -> dict[str, tuple[GPT, int]]:
    """Returns each model with its batch size."""
    base, batch = GPT(65, 256, 2, 384, 6), 16
    gpt2 = GPT(50_257, 1024, 12, 768, 12, tied=True), 8
    if size == "small":
        base, batch = GPT(65, 32, 1, 32, 2), 8
        gpt2 = base.clone(vocab_size=50_257, tied=True), 2
    return {
        "base": (base, batch),
        "10x layers": (base.clone(layers=10 * base.layers), batch),
        "10x batch": (base, 10 * batch),
        "50,257 words": gpt2,
    }


def make_job(model: GPT, batch: int) -> Job:
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=2**20).astype("i")
    text = _data.Text(tokens, tokens, model.vocab_size, "random tokens")
    return _recipes.language(model, text, model.context, batch, steps=_STEPS, rate=1e-4)


def define_flags() -> None:
    _cli.define_flags("size", "output", "threads", optimizers="kfac")


def main() -> None:
    path, record = _cli.output("growth"), _cli.record("growth", about=ABOUT)
    jobs = {model: make_job(*x) for model, x in models(_cli.size()).items()}
    names = dict.fromkeys(["adam", *_cli.FLAGS.optimizers])
    runners = {(x, name): Runner(jobs[x], name) for x in jobs for name in names}
    failed = _cli.compile_all(list(runners.values()))
    rows: dict[tuple[str, str], Any] = {}
    for (model, name), runner in runners.items():
        if runner in failed:
            continue
        skip = 2 if _optimizers.CONTESTANTS[name].peer else _SKIP
        row = rows[model, name] = {
            "model": model,
            "parameters": sum(x.size for x in jax.tree.leaves(runner.job.param_shapes)),
            "batch": " × ".join(map(str, runner.job.example_batch[0].shape)),
            "optimizer": name,
            "ms a step": 1000 * runner.step_seconds(_STEPS, skip),
            "compile s": runner.compile_seconds,
            "MiB": runner.memory_bytes / 2**20,
        }
        for title, key in {"Adam": (model, "adam"), "base": ("base", name)}.items():
            if key in rows:
                row[f"step × {title}"] = row["ms a step"] / rows[key]["ms a step"]
        _records.write(path, record | {"rows": list(rows.values())})
        print(f"{model}, {name}: {row['ms a step']:.3g} ms a step")
    if rows:
        report.draw(path.parent)
    _cli.check_compiled(failed)


if __name__ == "__main__":
    cli.run(define_flags, main)
