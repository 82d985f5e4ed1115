"""A block-diagonal, Kronecker-factored curvature matrix as a value."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from kfac_lite import _blocks, _sharding, linalg, tree
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block, Factors
from kfac_lite._curvature import joint, mapped
from kfac_lite._curvature.joint import Joint
from kfac_lite._tracing import parameters
from kfac_lite.linalg._common import (
    abs_square,
    adjoint,
    drop_rounding_noise,
    matmul,
    nan_unless,
    pseudo_power,
    usual_promotion,
)

MAX_DENSE_SIZE = 8192


class Spectrum(NamedTuple):
    """A block's eigendecomposition.

    Attributes:
        bases: The eigenvectors of each factor that is not diagonal, or those of the
            "whole" block if its kernel is mapped.
        values: The eigenvalues, shaped like the block's matrices.
        significant: Whether rounding can tell each of them from zero.
    """

    bases: Factors
    values: Array
    significant: Array


@dataclasses.dataclass(frozen=True)
class Space:
    """The parameters that a curvature acts on.

    Attributes:
        positions: Where each leaf is among the model's, which is how blocks know it.
    """

    blocks: tuple[Block, ...]
    treedef: Any
    names: tuple[str, ...]
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    positions: tuple[int, ...]

    def map_blocks(self, function: Callable[[Block, Array], Array], v: Any) -> Any:
        shapes = [leaf.shape for leaf in self.leaves]
        given = parameters.leaves_like(v, self.names, shapes, "v")
        leaves = dict(zip(self.positions, given))
        by_position = dict(zip(self.positions, shapes))
        found: dict[int, Array] = {}
        for block in self.blocks:
            block.put(function(block, block.take(leaves)), found, by_position)
        results = {
            name: found.get(i, x).astype(jnp.result_type(x, float))
            for name, (i, x) in zip(self.names, leaves.items())
        }
        return jax.tree.unflatten(
            jax.tree.structure(v), map(results.get, parameters.names(v))
        )

    def dampings(self, damping: Any) -> dict[str, Any]:
        """Returns each block's, from a number or a prefix of the parameters."""
        numbers = jax.tree.leaves(damping)
        if damping is None or not numbers or any(map(np.ndim, numbers)):
            raise ValueError(
                "`damping` must be a scalar, or a tree with a scalar for each layer; "
                f"got {damping!r}."
            )
        if any(not isinstance(x, jax.core.Tracer) and not x >= 0 for x in numbers):
            raise ValueError(f"`damping` must be at least 0; got {damping}.")
        if numbers[0] is damping:
            return {block.name: damping for block in self.blocks}
        given = dict(zip(parameters.names(damping), numbers))
        owners = [_longest_prefix(name, given) for name in self.names]
        if unused := given.keys() - set(owners):
            raise ValueError(
                f"`damping` has an entry '{min(unused)}', and the parameters have "
                "none. It must be a prefix of their tree."
            )
        if None in owners:
            raise ValueError(
                f"`damping` has no entry for '{self.names[owners.index(None)]}'. It "
                "must be a prefix of the parameters' tree."
            )
        owner = dict(zip(self.positions, owners))
        return {
            block.name: block.spread([given[str(owner[i])] for i in block.leaves])
            if isinstance(block, Joint)
            else _agreed({owner[i]: given[str(owner[i])] for i in block.leaves})
            for block in self.blocks
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Curvature:
    r"""The matrix $C$ that `estimate_curvature` returns. It is a pytree.

    Vectors are pytrees shaped like the parameters. `damping` is absolute: methods
    act on $C + \lambda I$ exactly, in the factors' eigenbases. At zero damping,
    eigenvalues that rounding cannot tell from zero count as zero and stay zero, so a
    singular block, such as any softmax head, gets its pseudo-inverse.

    `damping` is a number, or a prefix of the parameters' tree with a number for each
    layer. A kernel and its bias are one layer and must get the same: otherwise that is
    an error, or NaN under `jit`. Every method can be differentiated in it.

    A kernel that is rescaled or masked before use has an exact block that is no
    Kronecker product. Up to 4,096 numbers it is written out. Past that, `multiply` and
    `solve` work, and the other methods raise an error.

    A complex parameter has a Hermitian block, which acts on the conjugate of what
    `jax.grad` returns.

    ``c * C`` scales the matrix, for example from a mean loss to a sum.

    The eigendecomposition is computed when it is first needed, and then kept by this
    object. It is no part of the pytree, so a jitted function that is called many times
    should close over the curvature, and not take it as an argument.
    """

    _factors: dict[str, Factors]
    # For EKFAC, each block's bases and its measured eigenvalues.
    _eigenbases: dict[str, tuple[Factors, Array]]
    # For each mapped kernel, the map's `jax.vjp`.
    _maps: dict[str, Any]
    _examples: Array
    _space: Space = dataclasses.field(metadata={"static": True})

    # NumPy's scalars would otherwise try to make an array of this.
    __array_ufunc__ = None

    def __repr__(self) -> str:
        blocks = self._space.blocks
        size = sum(block.size for block in blocks)
        return f"Curvature({size:,} parameters in {len(blocks)} blocks)"

    def __mul__(self, scale: ArrayLike) -> "Curvature":
        if isinstance(scale, Curvature) or np.ndim(scale):
            raise TypeError(
                "A `Curvature` can be multiplied by a scalar. Use `multiply`."
            )
        if not isinstance(scale, jax.core.Tracer) and not 0 <= scale < math.inf:  # type: ignore[operator]
            raise ValueError(f"A curvature's scale must be at least 0; got {scale}.")

        def times(x: Array) -> Array:
            return x * jnp.asarray(scale, x.dtype)

        scaled = dataclasses.replace(
            self,
            _factors={
                name: each | {min(each): times(each[min(each)])}
                for name, each in self._factors.items()
            },
            _eigenbases={k: (x[0], times(x[1])) for k, x in self._eigenbases.items()},
        )
        # Both have the same eigenvectors, so only one of them ever computes those.
        vars(scaled)["_source"] = self, times
        return scaled

    __rmul__ = __mul__

    def multiply(self, v: Any) -> Any:
        """Returns $C v$."""
        return _multiply(self, v)

    def solve(self, v: Any, damping: Any) -> Any:
        r"""Returns $(C + \lambda I)^{-1} v$."""
        dampings = self._space.dampings(damping)
        return _power(self, self._spectra(), v, None, dampings)

    def power(self, v: Any, exponent: ArrayLike, damping: Any) -> Any:
        r"""Returns $(C + \lambda I)^p v$."""
        dampings = self._space.dampings(damping)
        return _power(self, self._spectra(), v, exponent, dampings)

    def eigenvalues(self) -> Array:
        """Returns all the eigenvalues in one flat array, ascending."""
        return _eigenvalues(self, self._spectra())

    def diagonal(self) -> Any:
        """Returns the diagonal of $C$, shaped like the parameters."""
        return _diagonal(self)

    def trace(self) -> Array:
        r"""Returns $\operatorname{tr} C$."""
        return _trace(self)

    def logdet(self, damping: Any) -> Array:
        r"""Returns $\log\det(C + \lambda I)$, which is −inf if it is singular."""
        return _logdet(self, self._spectra(), self._space.dampings(damping))

    def sample(self, key: Array, damping: Any) -> Any:
        r"""Draws from $\mathcal N(0, (C + \lambda I)^{-1})$."""
        leaves = self._space.leaves
        noise = [
            jax.random.normal(own_key, leaf.shape, leaf.dtype)
            for own_key, leaf in zip(jax.random.split(key, len(leaves)), leaves)
        ]
        v, dampings = (
            self._space.treedef.unflatten(noise),
            self._space.dampings(damping),
        )
        return _power(self, self._spectra(), v, -0.5, dampings, symmetric=False)

    def to_dense(self) -> Array:
        """Returns $C$ in the order of `ravel_pytree`, up to 8,192 parameters."""
        size = sum(leaf.size for leaf in self._space.leaves)
        if size > MAX_DENSE_SIZE:
            raise ValueError(
                f"`to_dense` is limited to {MAX_DENSE_SIZE:,} parameters, and this "
                f"model has {size:,}. Use `multiply`, `solve` or `eigenvalues`, which "
                "never form the matrix."
            )
        return _to_dense(self)

    def average(self, other: "Curvature") -> "Curvature":
        """Returns the estimate over the batches of both, weighted by their sizes.

        Factors are averaged, so the scale stays that of one batch's loss. A batch's
        size is the leading axis of its largest array. Under EKFAC, both matrices are
        projected onto the eigenvectors of the averaged factors.
        """
        if not (
            isinstance(other, Curvature)
            and other._space == self._space
            and other._eigenbases.keys() == self._eigenbases.keys()
        ):
            raise ValueError(
                "`other` must be a `Curvature` of the same model, estimated with the "
                "same `max_factor_size` and `ekfac`."
            )
        return _average(self, other)

    def _operator(self, block: Block) -> mapped.Operator:
        """Returns the product with one block."""

        def multiply(x: Array) -> Array:
            if block.name in self._eigenbases:
                bases, values = self._eigenbases[block.name]
                return linalg.kron_eigen_multiply(_bases(block, bases), values, x)
            return kronecker.multiply(_bases(block, self._factors[block.name]), x)

        pull = self._maps.get(block.name)
        return multiply if pull is None else mapped.around(pull, multiply)

    def _diagonal(self, block: Block) -> Array:
        """Returns one block's diagonal, as the entries that `Block.put` takes."""
        if block.name in self._maps:
            matrices = mapped.dense(block, self._operator(block))
            found = mapped.unflatten(block, kronecker.diagonal(matrices))
            return (
                found
                if _counting(block) == 2
                else (found.real + found.imag) * block.share
            )
        if block.name in self._eigenbases:
            bases, values = self._eigenbases[block.name]
            squares = _bases(block, jax.tree.map(abs_square, bases))
            found = linalg.kron_multiply(squares, values)
        else:
            factors = self._factors[block.name]
            found = kronecker.outer(
                [kronecker.diagonal(factors[x.name]) for x in block.factors]
            )
        return found * (1 + 1j) if _counting(block) == 2 else found

    def _spectra(self) -> dict[str, Spectrum]:
        kept = vars(self)
        if "_source" in kept:
            source, times = kept["_source"]
            spectra = source._spectra().items()
            return {name: x._replace(values=times(x.values)) for name, x in spectra}
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self)):
            if "_concrete" not in kept:
                with jax.core.eval_context():
                    kept["_concrete"] = _all_spectra(self)
            return kept["_concrete"]
        # Tracers belong to the trace that made them.
        trace = get_opaque_trace_state()
        if "_traced" not in kept or kept["_traced"][0] != trace:
            kept["_traced"] = trace, _all_spectra(self)
        return kept["_traced"][1]


def decompose(factors: dict[str, Factors]) -> dict[str, Spectrum]:
    full = {
        name: {key: x for key, x in each.items() if kronecker.is_full(x)}
        for name, each in factors.items()
    }
    spectra = {}
    for name, pairs in linalg.map_stacked(linalg.eigh, full).items():
        # The names of a block's factors sort in the order of its axes.
        keys = sorted(factors[name], key=lambda key: (len(key), key))
        values = [pairs[k][0] if k in pairs else factors[name][k].real for k in keys]
        clean = [
            drop_rounding_noise(x) if k in pairs else x for k, x in zip(keys, values)
        ]
        bases = {key: basis for key, (_, basis) in pairs.items()}
        spectra[name] = Spectrum(
            bases, kronecker.outer(values), kronecker.outer(clean) > 0
        )
    return spectra


def _longest_prefix(name: str, given: dict[str, Any]) -> str | None:
    prefixes = (x for x in given if name == x or name.startswith(x + "/"))
    return max(prefixes, key=len, default=None)


def _agreed(numbers: dict[Any, Any]) -> Any:
    """Returns the damping that a kernel and its bias share."""
    if len(numbers) == 1:
        return next(iter(numbers.values()))
    (kernel, a), (bias, b) = numbers.items()
    if not isinstance(a, jax.core.Tracer) and not isinstance(b, jax.core.Tracer):
        if float(a) != float(b):
            raise ValueError(
                f"`damping` is {a} for '{kernel}' and {b} for '{bias}', but a kernel "
                "and its bias are one block. Give them the same."
            )
        return a
    # With the mean, both get the same gradient, so tuning them keeps them equal.
    return nan_unless(jnp.asarray(a == b), (a + b) / 2)


def _bases(block: Block, bases: Factors) -> list[Array | None]:
    return [bases.get(factor.name) for factor in block.factors]


def _damped(spectrum: Spectrum, damping: Array) -> Array:
    damping = jnp.asarray(damping, spectrum.values.dtype)
    return (
        jnp.where((damping == 0) & ~spectrum.significant, 0, spectrum.values) + damping
    )


def _counting(block: Block) -> int:
    """Returns 2 if the block's complex entries are each a pair of real parameters."""
    return len(block.kernel.parts) if block.kernel else 1


@jax.jit
@usual_promotion
def _all_spectra(curvature: Curvature) -> dict[str, Spectrum]:
    """Leaves out the mapped blocks that are too large."""
    eigenbases = dict(curvature._eigenbases)
    own = eigenbases.keys() | curvature._maps.keys()
    spectra = decompose({k: x for k, x in curvature._factors.items() if k not in own})
    for block in (x for x in curvature._space.blocks if x.name in curvature._maps):
        eigenbases.pop(block.name, None)
        if mapped.is_small(block):
            values, basis = linalg.eigh(mapped.dense(block, curvature._operator(block)))
            eigenbases[block.name] = {"whole": basis}, values
    for name, (bases, values) in eigenbases.items():
        significant = drop_rounding_noise(values.real.reshape(len(values), -1)) > 0
        spectra[name] = Spectrum(bases, values.real, significant.reshape(values.shape))
    return spectra


def _spectrum_of(curvature: Curvature, block: Block, spectra: Any) -> Spectrum:
    if block.name not in spectra:
        mapped.dense(block, curvature._operator(block))  # This says why.
    return spectra[block.name]


def _counted(curvature: Curvature, spectra: Any) -> dict[str, Spectrum]:
    """Returns each block's eigenvalues, as often as the matrix has them."""
    found = {}
    for block in curvature._space.blocks:
        count = 1 if block.name in curvature._maps else _counting(block)
        _, *arrays = _spectrum_of(curvature, block, spectra)
        found[block.name] = Spectrum({}, *(x.repeat(count, 0) for x in arrays))
    return found


@jax.jit
def _eigenvalues(curvature: Curvature, spectra: Any) -> Array:
    values = [x.values.ravel() for x in _counted(curvature, spectra).values()]
    return jnp.sort(jnp.concatenate(values))


@jax.jit
def _logdet(curvature: Curvature, spectra: Any, dampings: dict[str, Array]) -> Array:
    counted = _counted(curvature, spectra)

    def one(block: Block) -> Array:
        damping = dampings[block.name]
        if isinstance(block, Joint):
            return joint.logdet(curvature._factors[block.name]["joint"], damping)
        return jnp.log(_damped(counted[block.name], damping)).sum()

    return sum(map(one, curvature._space.blocks), jnp.asarray(0.0))


@jax.jit
@usual_promotion
def _trace(curvature: Curvature) -> Array:
    total = jnp.zeros(())
    for block in curvature._space.blocks:
        if block.name in curvature._maps or block.name in curvature._eigenbases:
            diagonal = curvature._diagonal(block)
            total += (diagonal.real + diagonal.imag).sum()
        else:
            traces = map(kronecker.trace, curvature._factors[block.name].values())
            total += _counting(block) * jnp.sum(math.prod(traces))
    return total


@jax.jit
@usual_promotion
def _multiply(curvature: Curvature, v: Any) -> Any:
    def multiply(curvature: Curvature, v: Any) -> Any:
        return curvature._space.map_blocks(lambda b, x: curvature._operator(b)(x), v)

    return _sharding.automatic(multiply, curvature, v, like=v)


@jax.jit(static_argnames="symmetric")
@usual_promotion
def _power(
    curvature: Curvature, spectra: Any, v: Any, *numbers: Any, symmetric: bool = True
) -> Any:
    """An exponent of None stands for a solve, which needs no spectrum."""

    def power(
        curvature: Any, spectra: Any, v: Any, exponent: Any, dampings: Any
    ) -> Any:
        def one(block: Block, x: Array) -> Array:
            damping = dampings[block.name]
            if isinstance(block, Joint):
                matrix = curvature._factors[block.name]["joint"]
                return joint.apply(matrix, damping, x, exponent, symmetric)
            if exponent is None and block.name not in spectra:
                return mapped.solve(curvature._operator(block), x, damping)
            spectrum = _spectrum_of(curvature, block, spectra)
            values = _damped(spectrum, damping)
            values = pseudo_power(values, -1.0 if exponent is None else exponent)
            if "whole" in spectrum.bases:
                bases, x = [spectrum.bases["whole"]], mapped.flatten(x)
                return mapped.unflatten(
                    block, linalg.kron_eigen_multiply(bases, values, x)
                )
            return linalg.kron_eigen_multiply(_bases(block, spectrum.bases), values, x)

        return curvature._space.map_blocks(one, v)

    return _sharding.automatic(power, curvature, spectra, v, *numbers, like=v)


@jax.jit
@usual_promotion
def _diagonal(curvature: Curvature) -> Any:
    space = curvature._space
    zeros = (jnp.zeros(leaf.shape, _blocks.wide_dtype(leaf)) for leaf in space.leaves)
    return space.map_blocks(
        lambda block, _: curvature._diagonal(block), space.treedef.unflatten(zeros)
    )


@jax.jit
@usual_promotion
def _average(first: Curvature, second: Curvature) -> Curvature:
    total = first._examples + second._examples
    weights = [first._examples / total, second._examples / total]
    factors = tree.weighted_sum([first._factors, second._factors], weights)
    spectra = decompose({name: factors[name] for name in first._eigenbases})
    eigenbases = {}
    for block in (block for block in first._space.blocks if block.name in spectra):
        bases, projected = spectra[block.name].bases, []
        for old, values in (x._eigenbases[block.name] for x in (first, second)):
            overlaps = {k: abs_square(matmul(adjoint(bases[k]), old[k])) for k in old}
            projected.append(linalg.kron_multiply(_bases(block, overlaps), values))
        eigenbases[block.name] = bases, tree.weighted_sum(projected, weights)
    return Curvature(factors, eigenbases, first._maps, total, first._space)


@jax.jit
def _to_dense(curvature: Curvature) -> Array:
    space = curvature._space
    sizes = [leaf.size for leaf in space.leaves]
    dtype = functools.reduce(jnp.promote_types, map(_blocks.wide_dtype, space.leaves))

    def column(unit: Array) -> Array:
        parts = zip(jax.lax.split(unit, sizes), space.leaves)
        v = space.treedef.unflatten(x.reshape(leaf.shape) for x, leaf in parts)
        v = jax.tree.map(lambda x, like: x if like else x.real, v, is_complex)
        return jnp.concatenate(
            [x.ravel() for x in jax.tree.leaves(_multiply(curvature, v))]
        )

    is_complex = space.treedef.unflatten(map(jnp.iscomplexobj, space.leaves))
    return jax.vmap(column, out_axes=1)(jnp.eye(sum(sizes), dtype=dtype))
