"""Step rules, one a file. To add one, write its file and list it here."""

from kfac_lite._optimizer.rules import auto, natural, orthogonal, polar, rms
from kfac_lite._optimizer.rules.base import StepRule

RULES = {
    "auto": StepRule(auto.choose, auto.damping),
    "rms": StepRule(rms.choose),
    "polar": StepRule(polar.choose),
    "orthogonal": StepRule(orthogonal.choose),
    "natural": StepRule(natural.choose, natural.relative_damping),
}
ABSOLUTE_NATURAL = StepRule(natural.choose, natural.absolute_damping)
