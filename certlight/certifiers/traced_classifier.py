"""A classifier with its computation graph, which all the certifiers of an evaluation share."""

from functools import cached_property

from torch import Tensor

from certlight.bounds import Graph, trace
from certlight.bounds.linear.lowering import lower_to_relus
from certlight.classifier import Classifier
from certlight.errors import UnsupportedNetwork


class TracedClassifier:
    """Traces and checks `classifier` at most once, when a certifier first reads its graph.

    Args:
        classifier: The deployed prediction rule, in evaluation mode. Its `network` is the module that it wraps.
        x: A batch of real inputs.
        repeats_check: Whether to compare the graph with the forward pass even if an identical graph has passed before.
    """

    def __init__(self, classifier: Classifier, x: Tensor, repeats_check: bool = True) -> None:
        self.classifier = classifier
        self.x = x
        self.repeats_check = repeats_check

    @cached_property
    def _trace_result(self) -> Graph | UnsupportedNetwork:
        try:
            return trace(self.classifier, self.x, self.repeats_check)
        except UnsupportedNetwork as error:
            return error

    @property
    def graph(self) -> Graph:
        """The graph of the network. Reading it raises `UnsupportedNetwork` if the network cannot be bounded."""
        if isinstance(self._trace_result, UnsupportedNetwork):
            raise self._trace_result
        return self._trace_result

    @cached_property
    def relu_graph(self) -> Graph:
        """`graph` with max-pooling and clamps rewritten as ReLUs, for linear bounds."""
        return lower_to_relus(self.graph)
