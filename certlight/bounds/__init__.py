"""Bound propagation: `trace` converts a module to a graph, and `propagate` applies one interval rule per node."""

from certlight.bounds.graph import Graph
from certlight.bounds.interval import Interval
from certlight.bounds.margins import compute_interval_margins
from certlight.bounds.propagation import BoundPropagator, propagate
from certlight.bounds.rounded_propagation import RoundedPropagator
from certlight.bounds.tracing import trace

__all__ = [
    "BoundPropagator",
    "Graph",
    "Interval",
    "RoundedPropagator",
    "compute_interval_margins",
    "propagate",
    "trace",
]
