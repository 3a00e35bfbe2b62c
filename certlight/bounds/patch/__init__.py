"""Interval bounds for every location of a patch."""
