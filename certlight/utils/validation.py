"""Checks of scalar parameters, whose errors give the parameter, the constraint and the value received.

Each check raises `InputError` with a message such as `CarliniWagner.lr must be finite and > 0; got -0.01.` The class
name is that of `owner`, if one is passed. NaN, booleans and non-numbers fail every numeric check.
"""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from certlight.errors import InputError


def validate_parameter(name: str, value: object, is_valid: object, constraint: str, owner: object = None) -> None:
    """Raise `InputError` unless `is_valid` is true. `constraint` completes the sentence "`name` must be ..."."""
    if is_valid:
        return
    qualified_name = name if owner is None else f"{type(owner).__name__}.{name}"
    raise InputError(f"{qualified_name} must be {constraint}; got {value!r}.")


def validate_finite(name: str, value: Any, owner: object = None) -> None:
    """Check that `value` is a finite number."""
    validate_parameter(name, value, _is_finite(value), "finite", owner)


def validate_positive(name: str, value: Any, owner: object = None) -> None:
    """Check that `value` is a finite number > 0."""
    validate_parameter(name, value, _is_finite(value) and value > 0, "finite and > 0", owner)


def validate_non_negative(name: str, value: Any, owner: object = None) -> None:
    """Check that `value` is a finite number >= 0."""
    validate_parameter(name, value, _is_finite(value) and value >= 0, "finite and >= 0", owner)


def validate_integer(name: str, value: Any, owner: object = None, *, minimum: int = 1) -> None:
    """Check that `value` is an integer >= `minimum`."""
    is_integer = _is_finite(value) and isinstance(value, Integral)
    validate_parameter(name, value, is_integer and value >= minimum, f"an integer >= {minimum}", owner)


def validate_fraction(
    name: str, value: Any, owner: object = None, *, allow_zero: bool = True, allow_one: bool = True
) -> None:
    """Check that `value` is in [0, 1], without the endpoints that `allow_zero` and `allow_one` exclude."""
    is_valid = _is_finite(value) and (0 < value < 1 or (allow_zero and value == 0) or (allow_one and value == 1))
    opening_bracket = "[" if allow_zero else "("
    closing_bracket = "]" if allow_one else ")"
    validate_parameter(name, value, is_valid, f"in {opening_bracket}0, 1{closing_bracket}", owner)


def validate_choice(name: str, value: object, choices: Collection[object], owner: object = None) -> None:
    """Check that `value` is one of `choices`."""
    is_valid = any(value == choice for choice in choices)
    validate_parameter(name, value, is_valid, f"one of {', '.join(map(repr, choices))}", owner)


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
