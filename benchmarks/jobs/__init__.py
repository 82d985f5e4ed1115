"""The jobs. A job's file has a function `load(size, paths) -> Job`.

To race on a job of your own, copy `vae.py`, and give its path to `--races`.
"""

import importlib
import runpy
from pathlib import Path

from benchmarks.jobs.job import Job, Paths
from examples.errors import UserError

# On a quiet job, the gradient hardly depends on which examples are in the batch.
QUIET = ("autoencoder", "field", "operator", "forces", "surrogate", "pinn")
NOISY = (
    *("lm", "lm-batch", "lm-long", "experts", "vit", "resnet-bn", "diffusion", "vae"),
    *("finetune", "graph", "recommender", "translation", "speech"),
)
# The defaults are chosen on those, and these are raced only afterwards.
QUIET_CHECK, NOISY_CHECK = ("rollout", "particles"), ("contrastive",)
TUNING, CHECK = QUIET + NOISY, QUIET_CHECK + NOISY_CHECK
SMALL_BATCH = ("mlp", "convnet", "mixer", "gru", "ngram", "regression")
# These measure what an optimizer costs, and are in no race by default.
COSTS = ("lm-1b", "widths")
GROUPS = {
    "league": TUNING + CHECK,
    "tuning": TUNING,
    "quiet": QUIET,
    "noisy": NOISY,
    "check": CHECK,
    "small-batch": SMALL_BATCH,
}
NAMES = TUNING + CHECK + SMALL_BATCH + COSTS
SIZES = ("full", "small")
# These jobs share a file, in which each has a function of its own name.
_FILES = dict.fromkeys(SMALL_BATCH, "small_batch")
_FILES |= dict.fromkeys(("lm-batch", "lm-long", "lm-1b"), "lm")


def load(race: str, size: str, paths: Paths) -> Job:
    """Builds a job from its name, or from the path of its file."""
    if race in NAMES:
        name = race.replace("-", "_")
        module = importlib.import_module(f"{__name__}.{_FILES.get(race, name)}")
        function = getattr(module, name if race in _FILES else "load")
    else:
        function = runpy.run_path(race).get("load")
    job = function(size, paths) if callable(function) else None
    if not isinstance(job, Job):
        raise UserError(
            f"{race} must define `load(size, paths)`, which returns a `Job`. "
            "benchmarks/jobs/vae.py is a short example."
        )
    job.name = Path(race).stem
    return job
