"""Certifiers for tests of the evaluator."""

import torch

from certlight.certifiers import Certifier, VerificationResult


class UnsoundCertifier(Certifier):
    """Certifies every sample."""

    def prepare(self, traced, threat):
        return lambda x, y, deadline: [VerificationResult(torch.ones(len(x)))]
