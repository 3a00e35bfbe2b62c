"""Lightning callbacks. Those named here work in any Trainer, around any module whose `forward` returns logits."""

from certlight.trainers.callbacks.robust_accuracy import AttackedAccuracy, Bracket, CertifiedAccuracy, VerdictCounts

__all__ = ["AttackedAccuracy", "Bracket", "CertifiedAccuracy", "VerdictCounts"]
