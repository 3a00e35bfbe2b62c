"""Faster implementations of convolutions and training steps, which change results only by rounding."""
