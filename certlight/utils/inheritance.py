"""Finds the class that defines an attribute, so that a subclass does not inherit declarations that it invalidates."""

import math


def get_definition_depth(cls: type, *attributes: str) -> float:
    """Return the first index in the method resolution order of `cls` that defines any of `attributes`, or inf."""
    return next((depth for depth, base in enumerate(cls.__mro__) if vars(base).keys() & attributes), math.inf)
