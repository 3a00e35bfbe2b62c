import itertools

import numpy as np
import pytest
import soundfile


@pytest.fixture(scope="session")
def spoken_digits_root(tmp_path_factory):
    """Write a synthetic dataset in the layout of FSDD. One tone encodes the digit, and a second one the speaker."""
    root = tmp_path_factory.mktemp("audio")
    (root / "fsdd").mkdir()
    rng = np.random.default_rng(0)
    speakers = enumerate(("ann", "bob", "cy"))
    takes = (0, 1, 5, 6, *range(10, 16))
    for digit, (speaker_index, speaker), take in itertools.product(range(3), speakers, takes):
        times = np.arange(rng.integers(900, 1600)) / 8000
        tones = sum(np.sin(2 * np.pi * hertz * times) for hertz in (300 + 250 * digit, 1500 + 600 * speaker_index))
        clip = 0.05 * tones + 0.005 * rng.standard_normal(len(times))
        soundfile.write(root / "fsdd" / f"{digit}_{speaker}_{take}.wav", clip, 8000)
    return root
