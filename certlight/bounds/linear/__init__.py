"""Linear bound propagation (CROWN)."""
