"""Branch-and-bound over the ReLUs of one sample."""
