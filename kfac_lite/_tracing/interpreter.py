"""Runs a traced loss again, with taps on its layers and probes on its marks.

A tap passes its value through. Its backward rule measures the rows that it sees and
returns the sums as the cotangent of a dummy input, so that JAX itself adds them up
over scans and repeated uses. Only reverse mode is needed.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from kfac_lite._tracing import convolution, digits, jaxprs
from kfac_lite._tracing.jaxprs import Site
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.records import Mark, Use


class Tap(NamedTuple):
    """What one use is given. Leaves have the whole stack as their leading axis.

    Attributes:
        measure: Maps the equation's other operand, the cotangent and `context` to
            sums shaped like `sums`, for the groups of one call.
        sums: The dummies.
        context: Arrays that `measure` needs.
    """

    measure: Callable[[Array, Array, Any], Any]
    sums: Any
    context: Any = None


class Watch(NamedTuple):
    """An equation whose operands are recorded, and to which a probe is added.

    Attributes:
        operand: The operand that gets the probe, once it is broadcast to the result's
            shape. None means the result itself.
        hold: Whether no cotangent passes back beyond the probe.
    """

    site: Site
    operand: int | None = None
    hold: bool = False


def run(
    model: Model,
    inputs: Sequence[Array],
    taps: Mapping[Use, Tap],
    probes: Mapping[Mark, Array],
) -> tuple[Array, list[Array]]:
    """Returns the loss and the predictions of each probed mark, classes last.

    Args:
        model: The traced loss.
        inputs: The parameters' leaves, then the batch's arrays.
        taps: The uses to measure.
        probes: Zeros, one for each prediction. The loss's gradient with respect to
            them is the predictions' weights.
    """
    runner = _Runner(list(taps), [tap.measure for tap in taps.values()], list(probes))
    feed: _Feed = {}
    for i, (use, tap) in enumerate(taps.items()):
        stack = (*(digits.size(axis) for _, axis in use.piece.scans), use.groups)
        feed["tap", i] = jax.tree.map(
            lambda x, stack=stack: x.reshape(*stack, *x.shape[1:]),
            (tap.sums, tap.context),
        )
    feed.update({("probe", i): probe for i, probe in enumerate(probes.values())})
    (loss,), found = runner.evaluate(model.jaxpr, inputs, (), feed)
    return loss, [found["probe", i] for i in range(len(probes))]


def watch(
    model: Model, inputs: Sequence[Array], mark: Mark, probes: Mapping[Watch, Array]
) -> tuple[Array, dict[Watch, list[Array]]]:
    """Returns a mark's predictions, and the operands of the equations that are watched.

    Probes and operands have a leading axis for each scan around their equation.
    """
    runner = _Runner([], [], [mark], list(probes))
    feed: _Feed = {("watch", i): probe for i, probe in enumerate(probes.values())}
    feed["probe", 0] = jnp.zeros(mark.shape[:-1], mark.dtype)
    _, found = runner.evaluate(model.jaxpr, inputs, (), feed)
    return found["probe", 0], {x: found["watch", i] for i, x in enumerate(probes)}


_Feed = dict[tuple[str, int], Any]
_Result = tuple[list[Any], _Feed]


@dataclasses.dataclass
class _Runner:
    uses: list[Use]
    measures: list[Callable[[Array, Array, Any], Any]]
    marks: list[Mark]
    watches: Sequence[Watch] = ()

    def __post_init__(self) -> None:
        self.within: dict[Site, list[tuple[str, int]]] = collections.defaultdict(list)
        sites = {("tap", i): use.site for i, use in enumerate(self.uses)}
        sites.update({("probe", i): mark.site for i, mark in enumerate(self.marks)})
        sites.update({("watch", i): x.site for i, x in enumerate(self.watches)})
        for key, site in sites.items():
            for depth in range(len(site)):
                self.within[site[: depth + 1]].append(key)

    def evaluate(
        self, closed: Any, inputs: Sequence[Any], site: Site, feed: _Feed
    ) -> _Result:
        jaxpr, consts = jaxprs.unpack(closed)
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs)))
        recorded: _Feed = {}

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else env[var]

        for i, eqn in enumerate(jaxpr.eqns):
            at, values = (*site, i), [*map(read, eqn.invars)]
            own = {key: feed[key] for key in self.within.get(at, ())}
            with eqn.ctx.manager:
                outputs, found = self._equation(eqn, values, at, own)
            env.update(zip(eqn.outvars, outputs))
            recorded.update(found)
        return [*map(read, jaxpr.outvars)], recorded

    def _equation(
        self, eqn: JaxprEqn, values: list[Any], site: Site, feed: _Feed
    ) -> _Result:
        if not feed:
            return self._plain(eqn, values), {}
        name, (role, first) = eqn.primitive.name, next(iter(feed))
        if role == "probe" and self.marks[first].site == site:
            z = jnp.moveaxis(values[0], self.marks[first].class_axis, -1)
            return [jaxprs.bind(eqn, values)[0] + feed[role, first]], {(role, first): z}
        if name == "scan":
            return self._scan(eqn, values, site, feed)
        if (body := jaxprs.called(eqn)) is None:
            if name == "cond":
                return self._cond(eqn, values, site, feed)
            if role == "watch":
                return [self._watched(eqn, values, feed)], dict.fromkeys(feed, values)
            return [self._layer(eqn, values, feed)], {}

        def call(values: list[Any], feed: _Feed) -> _Result:
            return self.evaluate(body, jaxprs.arguments(eqn, values), site, feed)

        if remat := jaxprs.rematerialised(eqn):
            barrier = bool(remat.get("prevent_cse", True))  # JAX 0.10.2 has none.
            call = jax.checkpoint(call, prevent_cse=barrier, policy=remat["policy"])
        return call(values, feed)

    def _plain(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        # Only a pass that measures runs in a branch.
        if self.uses and eqn.primitive.name == "conv_general_dilated":
            output = convolution.respelled(eqn, *values)
            if output is not None:
                return [output]
        return jaxprs.bind(eqn, values)

    def _layer(self, eqn: JaxprEqn, values: list[Any], feed: _Feed) -> Array:
        (output,) = self._plain(eqn, values)
        operands = list(values)
        for (_, i), (sums, context) in feed.items():
            use, tap = self.uses[i], _tap(self.measures[i])
            other = (values[0], values[2]) if use.ragged else values[1 - use.operand]
            if use.kind == "scale_and_shift":
                # Broadcast first, so that each row's own gradient reaches the tap.
                own = jnp.asarray(operands[use.operand])
                rows = own + jnp.zeros_like(output, own.dtype)
                operands[use.operand] = tap(rows, sums, None, context)
                (output,) = jaxprs.bind(eqn, operands)
            else:
                output = tap(output, sums, other, context)
        return output

    def _watched(self, eqn: JaxprEqn, values: list[Any], feed: _Feed) -> Array:
        operands, on_result = list(values), []
        for (_, i), probe in feed.items():
            _, operand, hold = self.watches[i]
            for j in range(len(values)) if operand is None else [operand]:
                operands[j] = (
                    jax.lax.stop_gradient(operands[j]) if hold else operands[j]
                )
            if operand is None:
                on_result.append(probe)
            else:
                operands[operand] += probe
        return sum(on_result, jaxprs.bind(eqn, operands)[0])

    def _scan(
        self, eqn: JaxprEqn, values: list[Any], site: Site, feed: _Feed
    ) -> _Result:
        consts, carries = jaxprs.scan_arity(eqn)
        sliced = {
            (role, i): value
            for (role, i), value in feed.items()
            if role != "tap" or site in self.uses[i].scans
        }

        def body(carry: list[Any], turn: tuple[list[Any], _Feed]) -> tuple[list, Any]:
            inputs = [*values[:consts], *carry, *turn[0]]
            outputs, found = self.evaluate(
                eqn.params["jaxpr"], inputs, site, feed | turn[1]
            )
            return outputs[:carries], (outputs[carries:], found)

        carry, (stacked, found) = jax.lax.scan(
            body,
            values[consts : consts + carries],
            (values[consts + carries :], sliced),
            **{key: eqn.params[key] for key in ("length", "reverse", "unroll")},
        )
        return [*carry, *stacked], found

    def _cond(
        self, eqn: JaxprEqn, values: list[Any], site: Site, feed: _Feed
    ) -> _Result:
        # A mark in a branch that is not taken predicts zeros, with no weight.
        blanks = {
            (role, i): jax.lax.stop_gradient(probe)[..., None].repeat(
                self.marks[i].shape[-1], -1
            )
            for (role, i), probe in feed.items()
            if role == "probe"
        }

        def branch(i: int, jaxpr: Any) -> Callable[[], _Result]:
            def taken() -> _Result:
                outputs, found = self.evaluate(jaxpr, values[1:], (*site, i), feed)
                return outputs, blanks | found

            return taken

        branches = [branch(*each) for each in enumerate(eqn.params["branches"])]
        return jax.lax.switch(values[0], branches)


def _tap(measure: Callable[[Array, Array, Any], Any]) -> Callable[..., Array]:
    @jax.custom_vjp
    def tap(y: Array, sums: Any, other: Array | None, context: Any) -> Array:
        return y

    tap.defvjp(
        lambda y, sums, other, context: (y, (other, context)),
        lambda saved, g: (g, measure(saved[0], g, saved[1]), None, None),
    )
    return tap
