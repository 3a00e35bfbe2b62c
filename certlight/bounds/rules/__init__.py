"""The built-in operators, by family. Importing this package registers them.

An interval rule takes a `Call` and the operation's own arguments, with an `Interval` in place of each tensor that
depends on the input. It returns an interval that contains every possible result, or raises `UnsupportedNetwork` with
the reason. `rule` registers it, together with the properties that `Operator` lists.
"""

from certlight.bounds.operators import Call, Operator, get_operator, rule
from certlight.bounds.rules import activations, arithmetic, clamps, layers, pooling, shapes

__all__ = [
    "Call",
    "Operator",
    "activations",
    "arithmetic",
    "clamps",
    "get_operator",
    "layers",
    "pooling",
    "rule",
    "shapes",
]
