"""Which devices and hosts take part in a run."""

import os
from typing import Any

import jax

from examples.errors import UserError


def join_hosts() -> None:
    """Starts `jax.distributed` if the environment describes several processes."""
    if "JAX_NUM_PROCESSES" in os.environ or "JAX_PROCESS_ID" in os.environ:
        try:
            address = os.environ["JAX_COORDINATOR_ADDRESS"]
            count = int(os.environ["JAX_NUM_PROCESSES"])
            index = int(os.environ["JAX_PROCESS_ID"])
            jax.distributed.initialize(
                address, count, index, cluster_detection_method="deactivate"
            )
        except (KeyError, ValueError) as error:
            raise UserError(
                f"Cannot join the other hosts ({error!r}). On each, set "
                "JAX_COORDINATOR_ADDRESS=HOST:PORT, JAX_NUM_PROCESSES=N and "
                "JAX_PROCESS_ID to its own number from 0 to N-1."
            ) from error
    elif _under_launcher():
        jax.distributed.initialize()


def _under_launcher() -> bool:
    """Whether this is a cluster that JAX can work out by itself."""
    counts = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
    return (
        "JAX_COORDINATOR_ADDRESS" in os.environ
        or "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
        or any(os.environ.get(name, "1") != "1" for name in counts)
    )


def choose(all_devices: bool) -> list[Any]:
    """Returns the devices among which each batch is split."""
    if not all_devices and jax.process_count() > 1:
        raise UserError("A run on several hosts needs --all_devices.")
    return jax.devices() if all_devices else jax.devices()[:1]


def check_batch(batch_size: int, accumulation: int, devices: int) -> None:
    """Refuses a batch that does not split evenly."""
    parts = accumulation * devices
    if batch_size % parts:
        among = [f"{accumulation} micro-batches"] if accumulation > 1 else []
        among += [f"{devices} devices"] if devices > 1 else []
        raise UserError(
            f"A batch of {batch_size} does not divide among {' on '.join(among)}. "
            f"Use a multiple of {parts}, such as "
            f"--config.batch_size={batch_size + -batch_size % parts}."
        )


def is_primary() -> bool:
    """Whether this is the one process that prints and writes reports."""
    return jax.process_index() == 0


def say(text: str) -> None:
    """Prints once, however many hosts there are."""
    if is_primary():
        print(text)
