"""Surrogate gradients: the network's own forward pass with a smooth backward pass (BPDA, arXiv 1802.00420)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from certlight.attacks.base import compute_input_gradient
from certlight.attacks.surrogate_rules import SURROGATE_RULES

_CASTS = frozenset(("to", "type", "type_as", "float", "double", "half", "byte", "char", "short", "int", "long"))
_ARITHMETIC = frozenset(("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "floordiv", "floor_divide"))
# The backward pass raises if it reaches these operators, even with no gradient.
_WITHOUT_DERIVATIVE = frozenset(("floordiv", "floor_divide", "heaviside"))


class _SelectGradient(torch.autograd.Function):
    """Returns `output`. The attack's backward pass continues through `surrogate`, and any other through `output`.

    A network that differentiates within its own forward pass, as a saliency defense does, thus keeps its result.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, surrogate: Tensor, mode: "SurrogateGradients") -> Tensor:
        ctx.mode = mode
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.mode.is_differentiating:
            return None, gradient, None
        return gradient, None, None


class SurrogateGradients(TorchFunctionMode):
    """Records a surrogate for each operator in `SURROGATE_RULES` that runs inside this context. Outputs are exact.

    Args:
        width: The temperature of the surrogates, as a fraction of the mean absolute activation.
    """

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width
        self.is_differentiating = False
        # Boolean and integer tensors carry no gradient, so their surrogates are kept until a float depends on them.
        self._discrete_surrogates = WeakTensorKeyDictionary()

    def compute_input_gradient(self, values: Tensor, point: Tensor) -> Tensor:
        """Return the surrogate gradient of (batch,) `values`, which were computed from `point` inside this context."""
        self.is_differentiating = True
        try:
            return compute_input_gradient(values, point, differentiate=self._differentiate)
        finally:
            self.is_differentiating = False

    def _differentiate(self, total: Tensor, point: Tensor, **options: Any) -> tuple[Tensor, ...]:
        # Defenses and activation checkpoints repeat their forward pass during the backward pass, so the mode must stay
        # active. `autograd.grad` suspends it when given tensors, but not when given their edges.
        output_edge = get_gradient_edge(total)
        input_edge = get_gradient_edge(point)
        with self:
            return torch.autograd.grad([output_edge], [input_edge], **options)  # type: ignore[list-item]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An operator of an exported program has a name such as `relu_.default`.
        name = getattr(func, "__name__", "").partition(".")[0]
        operator = name.strip("_")
        if not torch.is_grad_enabled() or "out" in kwargs:
            return func(*args, **kwargs)
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        if not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        is_in_place = kwargs.get("inplace", False) or (name.endswith("_") and not name.endswith("__"))
        if operator in _CASTS:
            return self._run_cast(args[0], func(*args, **kwargs))
        if operator == "where" and len(args) == 3:
            return self._run_selection(func, args)
        if operator in _ARITHMETIC and not is_in_place and any(map(self._has_discrete_surrogate, args)):
            return self._run_discrete_arithmetic(func, operator, args, kwargs)
        if operator in SURROGATE_RULES:
            return self._run_operator(func, operator, is_in_place, args, kwargs)
        return func(*args, **kwargs)

    def _run_operator(
        self, func: Callable[..., Any], operator: str, is_in_place: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        x, *other_args = args
        if not (x.requires_grad and x.is_floating_point()):
            return func(*args, **kwargs)
        surrogate = SURROGATE_RULES[operator](x.clone() if is_in_place else x, self.width, *other_args, **kwargs)
        if surrogate is None:
            return func(*args, **kwargs)
        with torch.set_grad_enabled(operator not in _WITHOUT_DERIVATIVE):
            output = func(x.clone() if is_in_place else x, *other_args, **kwargs)
        output = self._attach_surrogate(output, surrogate)
        return x.copy_(output) if is_in_place else output

    def _run_cast(self, x: Tensor, output: Any) -> Any:
        if not isinstance(output, Tensor) or output is x:
            return output
        if self._has_discrete_surrogate(x):
            return self._attach_surrogate(output, self._discrete_surrogates[x].to(output.device))
        if x.requires_grad and not output.is_floating_point():
            return self._attach_surrogate(output, x)
        return output

    def _run_selection(self, func: Callable[..., Tensor], args: Any) -> Tensor:
        """Run `where`, with a gradient for its condition too."""
        output = func(*args)
        # The method `a.where(condition, b)` takes its first two arguments in the other order.
        is_method = args[0].dtype != torch.bool
        condition, if_true, if_false = (args[1], args[0], args[2]) if is_method else args
        if not (self._has_discrete_surrogate(condition) and output.is_floating_point()):
            return output
        # A branch that is not selected may hold infinities or NaN, as in a guarded logarithm.
        jump = torch.as_tensor(if_true - if_false, device=output.device).detach().nan_to_num(0.0, 0.0, 0.0)
        return self._attach_surrogate(output, output + jump * self._relax_argument(condition))

    def _run_discrete_arithmetic(
        self, func: Callable[..., Tensor], operator: str, args: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """Run arithmetic on a boolean or integer tensor, which torch converts without a call to a cast."""
        relaxed_args = [self._relax_argument(argument) for argument in args]
        rule = SURROGATE_RULES.get(operator)
        surrogate = None if rule is None else rule(relaxed_args[0], self.width, *relaxed_args[1:], **kwargs)
        if surrogate is None:
            surrogate = func(*relaxed_args, **kwargs)
        return self._attach_surrogate(func(*args, **kwargs), surrogate)

    def _has_discrete_surrogate(self, argument: Any) -> bool:
        return isinstance(argument, Tensor) and argument in self._discrete_surrogates

    def _relax_argument(self, argument: Any) -> Any:
        """Return a discrete tensor as a float with its surrogate's gradient, and any other argument as it is."""
        if not self._has_discrete_surrogate(argument):
            return argument
        surrogate = self._discrete_surrogates[argument]
        return self._attach_surrogate(argument.to(surrogate.dtype), surrogate)

    def _attach_surrogate(self, output: Tensor, surrogate: Tensor) -> Tensor:
        if not output.is_floating_point():
            self._discrete_surrogates[output] = surrogate
            return output
        return _SelectGradient.apply(output, surrogate.to(output.dtype).expand_as(output), self)


@contextmanager
def select_gradients(surrogate_width: float) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
    """Enclose a forward pass, and yield the function (values, point) -> gradient to call after the context ends.

    The gradient is the network's own if `surrogate_width` is 0, and a surrogate of that width otherwise.
    """
    if surrogate_width == 0:
        yield compute_input_gradient
        return
    with SurrogateGradients(surrogate_width) as mode:
        yield mode.compute_input_gradient
