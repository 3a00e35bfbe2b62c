"""Helpers that are not specific to robustness."""
