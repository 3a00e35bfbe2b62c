"""The life cycle of a job: start-up, run directory, ranks and training."""
