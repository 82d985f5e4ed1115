"""Lets code written for one device pass JAX's checks of sharding types."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def mesh_of(tree: Any) -> AbstractMesh | None:
    """Returns the mesh over which the compiler partitions these arrays, if any."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    for mesh in (*meshes, jax.sharding.get_abstract_mesh()):
        if not mesh.empty and not mesh.are_all_axes_manual:
            return mesh
    return None


def automatic(function: Callable[..., Any], *args: Any, like: Any = None) -> Any:
    """Calls `function`, leaving shardings to the compiler even on an explicit mesh.

    Results are sharded as the arrays in `like` are, or else replicated. `function`
    may not close over sharded arrays.
    """
    mesh = mesh_of(args)
    if mesh is None or not mesh.explicit_axes:
        return function(*args)
    specs: Any = PartitionSpec()
    if like is not None:
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=specs
        )(*args)


def explicit_again(first: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that undoes `automatic`, for a function that is called in it.

    That function's first argument is sharded as `first` is now. Its other arguments and
    its results are replicated.
    """
    mesh = mesh_of(first)
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, first)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if mesh is None or not mesh.explicit_axes:
            return function
        return lambda *args: jax.sharding.explicit_axes(
            function,
            axes=mesh.explicit_axes,
            in_sharding=(specs, *jax.tree.map(lambda _: PartitionSpec(), args[1:])),
        )(*args)

    return decorate


def move(tree: Any, shardings: Any) -> Any:
    """Gives arrays these shardings, on an explicit mesh or an automatic one."""
    explicit = jax.tree.leaves(shardings)[0].mesh.are_all_axes_explicit
    how = jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint
    return how(tree, shardings)


def cut_over(tree: Any) -> frozenset[Hashable] | None:
    """Returns the mesh axes over which any array is cut up, or None if that is hidden.

    On an automatic mesh, a tracer's type does not say how it is sharded.
    """
    shardings = set()
    for x in jax.tree.leaves(tree):
        if isinstance(x, jax.core.Tracer):
            sharding = jax.typeof(x).sharding
            if sharding.mesh.auto_axes or sharding.mesh.empty:
                return None
        elif not isinstance(sharding := getattr(x, "sharding", None), NamedSharding):
            if not isinstance(x, jax.Array):
                return None
            continue
        shardings.add(sharding)
    return frozenset(
        axis
        for x in shardings
        for axis in jax.tree.leaves(tuple(x.spec))
        if x.mesh.shape[axis] > 1
    )


def placement(tree: Any) -> tuple[Any, bool]:
    """Returns these arrays' mesh, if any, and whether they may be sharded."""
    for x in jax.tree.leaves(tree):
        traced = isinstance(x, jax.core.Tracer)
        sharding = getattr(jax.typeof(x) if traced else x, "sharding", None)
        mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
        if mesh is not None and (mesh.are_all_axes_auto or mesh.are_all_axes_explicit):
            return mesh, cut_over(tree) != frozenset()
    return None, False


def reshard_like(x: Any, like: Any) -> Any:
    """On an explicit mesh, gives `x` the sharding in the type of `like`."""
    own, wanted = jax.typeof(x).sharding, jax.typeof(like).sharding
    if own.spec == wanted.spec or not wanted.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, wanted)


def cast_like(tree: Any, like: Any) -> Any:
    """Gives each array its partner's type, and on an explicit mesh its sharding."""
    return jax.tree.map(lambda x, y: reshard_like(x.astype(y.dtype), y), tree, like)


def replicated(tree: Any) -> Any:
    """On an explicit mesh, gives every device all of each array."""

    def one(x: Any) -> Any:
        sharding = jax.typeof(x).sharding
        if not sharding.mesh.explicit_axes:
            return x
        return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))

    return jax.tree.map(one, tree)


def shard_like(tree: Any, like: Any) -> Any:
    """Has the compiler shard `tree` as it does `like`, whose values must be finite."""
    mesh = mesh_of(like)
    if mesh is None or not mesh.auto_axes:
        return tree
    # Shardings flow through an elementwise operation; JAX has no call that links two.
    # Where the operands disagree, the first one wins.
    return jax.tree.map(lambda x, y: 0 * y + x, tree, like)


def varying(x: Any) -> frozenset[Hashable]:
    """Returns the mapped axes along which `shard_map` knows that `x` varies."""
    return jax.typeof(x).manual_axis_type.varying


def varying_in(tree: Any) -> frozenset[Hashable]:
    return frozenset().union(*map(varying, jax.tree.leaves(tree)))


def checked(axes: Sequence[Hashable]) -> frozenset[Hashable]:
    """Returns those of the mapped axes for which `check_vma` is on."""
    return frozenset(axis for axis in axes if varying(jax.lax.axis_index(axis)))


def vary(tree: Any, axes: frozenset[Hashable]) -> Any:
    """Marks arrays as varying, so that their gradients are not summed over devices."""

    def one(x: Any) -> Any:
        missing = tuple(axes - varying(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(one, tree) if axes else tree
