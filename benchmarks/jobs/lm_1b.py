"""`lm` with a billion parameters, to show what a step costs at that size."""

from benchmarks.jobs import lm
from benchmarks.jobs.job import Job, Paths


def load(size: str, paths: Paths) -> Job:
    job = lm.variant(size, paths, batches=0.25, length=0.4, shape=(12, 2560, 20))
    job.rate = 3e-4
    return job
