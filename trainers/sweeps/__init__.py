"""The parts of the `sweep` command: its file, search methods, trial processes, scores and stored state."""
