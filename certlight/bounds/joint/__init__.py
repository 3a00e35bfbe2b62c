"""Bounds under joint perturbation of the input and the weights."""
