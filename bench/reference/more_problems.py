"""Five more non-Gaussian problems with exact ratios. The default classifier was tuned on these too."""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special, stats

from bench.reference.problems import Array, Problem


class Chain(Problem):
    """Each column has a distribution conditional on the columns before it."""

    n_columns: int

    @abstractmethod
    def get_distributions(self, label: int, *columns: Array) -> list[Any]: ...

    def sample(self, label: int, n: int, rng: Generator) -> Array:
        rows = np.ones((n, self.n_columns))
        for column in range(self.n_columns):
            rows[:, column] = self.get_distributions(label, *rows.T)[column].rvs(n, random_state=rng)
        return rows

    def log_densities(self, label: int, rows: Array) -> tuple[Array, Array]:
        pairs = zip(self.get_distributions(label, *rows.T), rows.T, strict=True)
        terms = [
            distribution.logpmf(values) if hasattr(distribution.dist, "pmf") else distribution.logpdf(values)
            for distribution, values in pairs
        ]
        return sum(terms[: self.n_z]), sum(terms[self.n_z :])


class Pairs(Chain):
    """Two leptons' pt, eta and phi. The samples differ in the pair's mass, rapidity and decay angle, none a column."""

    n_z, n_columns = 0, 6

    def get_distributions(self, label: int, mass: Array, rapidity: Array, *_: Array) -> list[Any]:
        return [
            stats.fisk((14, 12)[label], scale=(90, 91)[label]),
            stats.logistic(0, (0.6, 0.55)[label] * np.sqrt(90 / mass)),
            stats.hypsecant(0.15 * label * np.tanh(rapidity), 0.9),  # the difference in eta
            stats.laplace(0, (0.10, 0.11)[label]),  # the log of the ratio of the two pt
            stats.truncexpon(10, scale=0.25),  # the acoplanarity
            stats.uniform(-np.pi, 2 * np.pi),
        ]

    def sample(self, label: int, n: int, rng: Generator) -> Array:
        mass, rapidity, delta_eta, balance, acoplanarity, phi = super().sample(label, n, rng).T
        pt = mass / np.sqrt(2 * (np.cosh(delta_eta) + np.cos(acoplanarity)))
        first, second = (
            (pt * np.exp(balance / 2), rapidity + delta_eta / 2),
            (pt * np.exp(-balance / 2), rapidity - delta_eta / 2),
        )
        return np.column_stack([*first, phi, *second, (phi + acoplanarity) % (2 * np.pi) - np.pi])

    def log_densities(self, label: int, rows: Array) -> tuple[Array, Array]:
        pt, eta, phi, other_pt, other_eta, other_phi = rows.T
        acoplanarity = (other_phi + np.pi - phi) % (2 * np.pi)
        mass = np.sqrt(2 * pt * other_pt * (np.cosh(eta - other_eta) + np.cos(acoplanarity)))
        hidden = mass, (eta + other_eta) / 2, eta - other_eta, np.log(pt / other_pt), acoplanarity, phi
        return super().log_densities(label, np.column_stack(hidden))


class Embeddings(Problem):
    """Sixteen dense, positive features of eight heavy-tailed classes, whose proportions and locations shift."""

    n_z = 0

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        centers, fractions = rng.normal(0, 0.8, (8, 16)), rng.dirichlet(np.full(8, 5.0))
        shapes = [root @ root.T + 0.3 * np.eye(16) for root in rng.normal(0, 0.4, (8, 16, 4))]
        moved = fractions * rng.lognormal(0, 0.5, 8)
        self.fractions = fractions, moved / moved.sum()
        self.classes = [
            [stats.multivariate_t(center, shape, df=6) for center, shape in zip(locations, shapes, strict=True)]
            for locations in (centers, centers + rng.normal(0, 0.06, centers.shape))
        ]

    def sample(self, label: int, n: int, rng: Generator) -> Array:
        counts = rng.multinomial(n, self.fractions[label])
        hidden = np.vstack(
            [distribution.rvs(k, random_state=rng) for distribution, k in zip(self.classes[label], counts, strict=True)]
        )
        return np.logaddexp(0, rng.permutation(hidden))

    def log_densities(self, label: int, rows: Array) -> tuple[Array, Array]:
        hidden = rows + np.log(-np.expm1(-rows))
        by_class = np.column_stack([distribution.logpdf(hidden) for distribution in self.classes[label]])
        return np.zeros(len(rows)), special.logsumexp(by_class, b=self.fractions[label], axis=1)


class Trips(Chain):
    """Taxi rides before and after a charge for a central zone: locations, a rush hour, an airport and counts."""

    n_z, n_columns = 2, 9

    def get_distributions(
        self, label: int, hour: Array, day: Array, east: Array, north: Array, km: Array, *_: Array
    ) -> list[Any]:
        rush = (day < 5) * (np.exp(-((hour - 8.5) ** 2) / 2) + np.exp(-((hour - 17.5) ** 2) / 3))
        central, airport = np.hypot(east, north) < 2, np.hypot(east - 5, north + 3) < 2.5
        return [
            stats.triang((0.7, 0.75)[label], scale=24),
            stats.betabinom(6, (1.0, 1.1)[label], 1),
            stats.laplace(0, (2.0, 2.2)[label] - 0.5 * rush),
            stats.logistic(-0.4 * east, (1.2, 1.3)[label]),
            stats.lognorm(0.7, scale=3 + (9, 12)[label] * airport + 0.5 * label * central),
            stats.invgamma(9, scale=8 * (3 + 2 * km**0.9) * (1 + (0.6, 0.4)[label] * rush * (0.5 + central))),
            stats.geom(np.where(day < 5, 0.7, (0.55, 0.5)[label])),
            stats.bernoulli(special.expit(0.3 + 0.1 * km + 0.25 * label)),
            stats.randint(0, 4),
        ]


class Readings(Chain):
    """Twelve readings of a machine in a row. With wear they persist longer, and large steps come in runs."""

    n_z, n_columns = 1, 13

    def get_distributions(self, label: int, load: Array, *readings: Array) -> list[Any]:
        def get_next_distribution(last: Array) -> Any:
            scale = np.sqrt(0.5 + 0.3 * load + (0.10, 0.14)[label] * last**2)
            return stats.gennorm((1.3, 1.22)[label], (0.55, 0.62)[label] * 2 * np.tanh(last / 2), scale)

        return [stats.beta(2, (2.0, 1.8)[label]), stats.logistic(0, 0.6), *map(get_next_distribution, readings[:-1])]


class Patients(Problem):
    """A cohort, and those of it whom a clinic admits by a score. One test is often not taken, and reads -1."""

    n_z = 0

    @staticmethod
    def _sample_cohort(n: int, rng: Generator) -> Array:
        age, male, frailty = 18 + 75 * rng.beta(3, 2, n), rng.random(n) < 0.5, rng.gamma(3, 1 / 3, n)
        height = rng.normal(163 + 13 * male, 7)
        mass = (height / 100) ** 2 * rng.lognormal(3.25, 0.18, n)
        pressure = np.round(rng.gumbel(100 + 0.4 * age + 0.1 * mass, 12))
        creatinine = rng.lognormal(-0.3 + 0.2 * male + 0.15 * frailty, 0.22)
        lactate = np.where(rng.random(n) < special.expit(frailty - 1.5), rng.weibull(1.5, n) * (1 + frailty), -1)
        pulse, drugs = np.round(rng.normal(66 + 12 * frailty, 11)), rng.poisson(frailty * age / 25)
        return np.column_stack([age, male, height, mass, pressure, creatinine, lactate, pulse, drugs, rng.random(n)])

    @staticmethod
    def _compute_admission_probability(rows: Array) -> Array:
        age, male, height, mass, pressure, creatinine, lactate, pulse, drugs, _ = rows.T
        clearance = (140 - age) * mass * (0.85 + 0.15 * male) / (72 * creatinine)
        score = 4 * np.maximum(pulse / pressure - 0.6, 0) + 0.7 * (clearance < 60) + 0.8 * (lactate > 2)
        score += 0.05 * np.abs(mass / (height / 100) ** 2 - 25) + 0.3 * np.sqrt(drugs) * (age > 65)
        return special.expit(score - 1.6)

    def __init__(self) -> None:
        self.fraction = self._compute_admission_probability(
            self._sample_cohort(2_000_000, np.random.default_rng(0))
        ).mean()

    def sample(self, label: int, n: int, rng: Generator) -> Array:
        rows = self._sample_cohort(int(1.1 * n / self.fraction) + 1000 if label else n, rng)
        return rows[rng.random(len(rows)) < self._compute_admission_probability(rows)][:n] if label else rows

    def log_densities(self, label: int, rows: Array) -> tuple[Array, Array]:
        return np.zeros(len(rows)), label * np.log(self._compute_admission_probability(rows) / self.fraction)


MORE_PROBLEMS: dict[str, Problem] = {
    "pairs": Pairs(),
    "embeddings": Embeddings(seed=7),
    "trips": Trips(),
    "readings": Readings(),
    "patients": Patients(),
}
