"""Lists the names and arguments that programs can rely on.

Run as a script under a release, this writes what later releases must still offer:

    PYTHONPATH=. python tests/released_interface.py > tests/released_interface.json
"""

import dataclasses
import inspect
import json

import jax.numpy as jnp

import kfac_lite


def arguments(function):
    """Returns each argument as `name`, with `*` if it is keyword-only and `=` if it
    is optional."""
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def members(prefix, cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    ours = [base for base in cls.__mro__ if base.__module__.startswith("kfac_lite")]
    names = [
        *(name for base in ours for name in vars(base)),
        *(field.name for field in fields),
    ]
    for name in (name for name in names if not name.startswith("_")):
        value = getattr(cls, name, None)
        yield f"{prefix}.{name}", arguments(value) if callable(value) else []


def names(module=kfac_lite):
    """Yields each public name with its arguments."""
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from names(value)
            continue
        # Users do not build the types that the package returns.
        returned = name in ("Curvature", "Description", "Diagnostics")
        yield path, [] if returned else arguments(value)
        if inspect.isclass(value):
            yield from members(path, value)


def results():
    """Yields the fields of what `describe` and `diagnostics` return."""
    w = jnp.ones((2, 2))
    found = kfac_lite.diagnostics(kfac_lite.kfac(1.0).init(w))
    yield from members("diagnostics()", type(found))
    yield from members("diagnostics().blocks[]", type(found.blocks["params"]))
    described = kfac_lite.describe(lambda w, x: (x @ w).sum(), w, w)
    yield from members("describe()", type(described))


if __name__ == "__main__":
    print(json.dumps({k: " ".join(x) for k, x in [*names(), *results()]}, indent=1))
