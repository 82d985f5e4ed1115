"""Recognises arithmetic between a real and a complex array.

Newer versions of JAX do not promote the real one. They write ``z * y`` as
``complex(real(z) * y, imag(z) * y)``, which would hide a kernel or its scale.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal


def unsplit(eqn: JaxprEqn, makers: Mapping[Any, JaxprEqn]) -> JaxprEqn | None:
    """Returns the one operation that `eqn` completes, if it joins such two parts.

    The result's operands differ in type, so it can be read and cannot be run.

    Args:
        makers: The equation that made each variable.
    """

    def operands(var: Any, name: str) -> list[Any]:
        maker = None if isinstance(var, Literal) else makers.get(var)
        return list(maker.invars) if maker and maker.primitive.name == name else []

    def is_imag(var: Any, z: Any) -> bool:
        return any(_same(x, z) for x in operands(var, "imag"))

    if eqn.primitive.name != "complex":
        return None
    real, imag = eqn.invars
    for name in ("add", "sub", "mul", "div"):
        for i, part in enumerate(pair := operands(real, name)):
            for z in operands(part, "real"):
                if name == "mul" or (name, i) == ("div", 0):
                    twin = operands(imag, name)
                    found = twin and is_imag(twin[i], z)
                    found = found and _same(twin[1 - i], pair[1 - i])
                elif (name, i) == ("sub", 1):
                    found = any(is_imag(x, z) for x in operands(imag, "neg"))
                else:
                    found = name != "div" and is_imag(imag, z)
                if found:
                    pair[i] = z
                    return makers[real].replace(invars=pair, outvars=eqn.outvars)
    return None


def _same(a: Any, b: Any) -> bool:
    literals = isinstance(a, Literal) and isinstance(b, Literal)
    return a is b or (literals and np.array_equal(a.val, b.val))
