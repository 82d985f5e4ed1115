"""Trains beside another process, and saves the results.

Each has two devices. If their hosts are to be unequal, the first has only one.
"""

import functools
import gc
import sys
from pathlib import Path

import jax
import numpy as np


def main():
    gc.disable()  # A fifth of the time to trace would go to it.
    address, index, folder, hosts = sys.argv[1:]
    sys.path.append(str(Path(__file__).parents[1]))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if hosts == "equal" else 1 + int(index))
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)

    import arrangements
    import toys
    from jax.experimental import multihost_utils
    from jax.sharding import AxisType

    from kfac_lite import parallel

    if hosts == "unequal":
        factors = arrangements.on_an_example(int(index), "jit")
        return np.savez(Path(folder) / f"{index}.npz", factors=factors)
    results = {"host_mean": parallel.host_mean(float(index))}
    results["3 pmap"] = toys.flat(arrangements.with_pmap(3)[0])
    runs = {"3 shard_map": arrangements.with_shard_map(3, check_vma=True)}
    for level in (1, 2, 3, "adaptive"):
        run = arrangements.with_jit(level, AxisType.Auto, arrangements.FSDP)
        runs[f"{level} jit"] = run
    for name, (params, _) in runs.items():
        results[name] = toys.flat(multihost_utils.process_allgather(params, tiled=True))
    example = functools.partial(arrangements.on_an_example, int(index))
    for way in ("jit", "pmap"):
        results[f"example {way}"] = example(way)
    for way in ("jit", "explicit", "eager"):
        results[f"example {way}, one device of each"] = example(way, jax.devices()[::2])
    if index == "1":  # It must not wait for the other.
        results["example alone"] = example("jit", jax.local_devices())
    np.savez(Path(folder) / f"{index}.npz", **results)


if __name__ == "__main__":
    main()
