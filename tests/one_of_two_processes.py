"""Trains on two devices, beside another process that does, and saves the parameters."""

import sys
from pathlib import Path

import jax
import numpy as np

address, index, folder = sys.argv[1:]
sys.path.append(str(Path(__file__).parents[1]))
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)


def main():
    import arrangements
    import toys
    from jax.experimental import multihost_utils
    from jax.sharding import AxisType

    from kfac_lite import parallel

    results = {"host_mean": parallel.host_mean(float(index))}
    for level in (1, 2, 3, "adaptive"):
        results[f"{level} pmap"] = toys.flat(arrangements.with_pmap(level)[0])
        runs = {
            "shard_map": arrangements.with_shard_map(level, check_vma=True),
            "jit": arrangements.with_jit(level, AxisType.Auto, arrangements.FSDP),
        }
        for name, (params, _) in runs.items():
            whole = multihost_utils.process_allgather(params, tiled=True)
            results[f"{level} {name}"] = toys.flat(whole)
    np.savez(Path(folder) / f"{index}.npz", **results)


main()
