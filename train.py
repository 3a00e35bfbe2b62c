"""Runs the certlight command line from a clone: `python train.py --config ibp.yaml`."""

from certlight.trainers.cli import main

if __name__ == "__main__":
    main()
