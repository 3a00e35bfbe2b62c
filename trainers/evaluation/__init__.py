"""The final evaluation of a job, and its stored results."""
