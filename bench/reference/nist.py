"""The linear regressions of NIST's Statistical Reference Datasets, with their certified values."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.reference.problems import Array

NAMES = ("Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6)))


@dataclass(frozen=True)
class Certified:
    X: Array
    y: Array
    weights: Array | None
    intercept: bool
    coef: Array
    """With the intercept first, if there is one, like `stderr`."""
    stderr: Array

    def build_design(self) -> Array:
        return np.column_stack([np.ones(len(self.y)), self.X]) if self.intercept else self.X

    def add_row_weights(self) -> Certified:
        """Scale each row by 2^k and weight it by 4^-k, which is exact and leaves the solution unchanged."""
        factor = 2.0 ** np.random.default_rng(0).integers(-20, 21, len(self.y))
        return replace(
            self, X=self.build_design() * factor[:, None], y=self.y * factor, weights=factor**-2, intercept=False
        )

    def count_correct_digits(self, estimate: Array) -> float:
        """Return the number of correct digits in the worst coefficient, of the 15 that are certified."""
        return float(np.log10(1 / np.abs(estimate / self.coef - 1).max().clip(1e-15, 1)))


def read_dataset(directory: Path, name: str) -> Certified:
    text = (directory / f"{name}.dat").read_text()
    first, last = map(int, re.search(r"Data +\(lines (\d+) to (\d+)\)", text).groups())
    data = np.loadtxt(text.splitlines()[first - 1 : last])
    powers, coef, stderr = np.array(re.findall(r"^ +B(\d+) +(\S+) +(\S+) *$", text, re.M), float).T
    X = data[:, 1:] if data.shape[1] > 2 else data[:, 1:] ** powers[powers > 0]
    return Certified(X, data[:, 0], None, bool(powers[0] == 0), coef, stderr)
