"""Train robust classifiers, and bound their robust accuracy with attacks and certificates."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from certlight.certifiers import margin_bounds
    from certlight.checkpoints import load_network
    from certlight.evaluation import evaluate
    from certlight.threats import L2, Joint, Linf, Patch, Sparse, Waveform

__version__ = "0.4.0"
__all__ = ["L2", "Joint", "Linf", "Patch", "Sparse", "Waveform", "evaluate", "load_network", "margin_bounds"]

# A clone without symbolic links (Windows) finds trainers/ and its siblings beside this directory.
if not (Path(__file__).parent / "trainers").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

_DEFINING_MODULES = {
    "L2": "threats",
    "Joint": "threats",
    "Linf": "threats",
    "Patch": "threats",
    "Sparse": "threats",
    "Waveform": "threats",
    "evaluate": "evaluation",
    "load_network": "checkpoints",
    "margin_bounds": "certifiers",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `list` and `--help` do not import torch."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'certlight' has no attribute {name!r}")
    return getattr(import_module(f"certlight.{_DEFINING_MODULES[name]}"), name)
