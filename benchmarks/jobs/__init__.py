"""The jobs, one a file. Each has a function `load(size, paths) -> Job`.

To race on a job of your own, copy `vae.py`, and give its path to `--races`.
"""

import importlib
import runpy
from pathlib import Path

from benchmarks.jobs.job import Job, Paths
from examples._errors import UserError

# The defaults are chosen on these.
TUNING = (
    *("lm", "lm-batch", "lm-long", "experts", "vit", "resnet-bn", "diffusion", "vae"),
    *("autoencoder", "finetune", "graph", "recommender", "field", "operator"),
)
# These are raced only once the defaults are chosen.
CHECK: tuple[str, ...] = ()
# Small float32 races on MNIST and Shakespeare, which the commands run by default.
CLASSIC = ("autoencoder", "resnet", "gpt")
# Small models of other kinds, at batches of 8 to 64. Only their data has two sizes.
SMALL_BATCH = ("mlp", "convnet", "mixer", "gru", "ngram", "regression")
# These measure what an optimizer costs, and are in no race by default.
COSTS = ("lm-1b", "widths")
GROUPS = {
    "league": TUNING + CHECK,
    "tuning": TUNING,
    "check": CHECK,
    "small-batch": SMALL_BATCH,
}
NAMES = tuple(dict.fromkeys(TUNING + CHECK + CLASSIC + SMALL_BATCH + COSTS))
SIZES = ("full", "small")


def name_of(race: str) -> str:
    return Path(race).stem


def load(race: str, size: str, paths: Paths) -> Job:
    """Builds a job from its name, or from the path of its file."""
    if race in NAMES:
        function = importlib.import_module(f"{__name__}.{race.replace('-', '_')}").load
    else:
        function = runpy.run_path(race).get("load")
    job = function(size, paths) if callable(function) else None
    if not isinstance(job, Job):
        raise UserError(
            f"{race} must define `load(size, paths)`, which returns a `Job`. "
            "benchmarks/jobs/vae.py is a short example."
        )
    job.name = name_of(race)
    return job
