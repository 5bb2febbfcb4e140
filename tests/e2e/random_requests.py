"""Values for requests that are mostly well formed, so that they get deep into the server."""

import numpy as np
from raw import normal

VOCABULARY, WIDTH = 70, 16
HEAD = normal(0, VOCABULARY, WIDTH)
INTEGERS = [0, 1, 2, 3, 5, 32, 33, 69, 70, 1024, 1025, -1, -100, 2**31 - 1, -(2**31)]
FLOATS = [0, 0.5, 0.9, 1, 2, -1, -0.0, 1e-45, 3e38, np.inf, -np.inf, np.nan]


class Chooser:
    """Each method gives something suitable for `rows` rows, except now and then."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.rows = self.one_of([0, 1, 1, 2, 5])

    def one_of(self, choices):
        return choices[self.rng.integers(len(choices))]

    def rarely(self):
        return self.rng.random() < 0.06

    def count(self):
        """Of an option's values."""
        return self.one_of([0, 3, 7]) if self.rarely() else self.one_of([1, self.rows])

    def integer(self):
        return self.one_of(INTEGERS if self.rng.random() < 0.2 else INTEGERS[:5])

    def real(self):
        return self.one_of(FLOATS if self.rng.random() < 0.2 else FLOATS[1:4])

    def columns(self, name):
        usual = {"hidden": WIDTH, "a": WIDTH, "b": WIDTH, "allowed_tokens": 3, "allowed_bitmask": 3}
        return self.one_of([0, 1, 4, 70]) if self.rarely() else usual.get(name.lower(), VOCABULARY)

    def floats(self, name):
        values = self.rng.random((self.rows, self.columns(name)), np.float32)
        if values.size and self.rng.random() < 0.2:
            values.flat[self.rng.integers(values.size)] = self.one_of(FLOATS)
        return values

    def words(self, name):
        return self.rng.integers(-(2**31), 2**31, (self.count(), self.columns(name)), np.int32)
