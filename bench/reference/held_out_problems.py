"""Ten simulations with exact ratios, which are held out from tuning. Do not choose a setting by its score on them.

Their parameters were fixed before any method was fitted to them.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special, stats

from bench.reference.more_problems import Chain
from bench.reference.problems import Array, Problem

AZIMUTH = stats.uniform(-np.pi, 2 * np.pi)


@dataclass(frozen=True)
class Inflated:
    """With `probability`, the constant `value`, which may be NaN. Otherwise a draw from `base`, which excludes it."""

    base: Any
    probability: Array | float
    value: float = np.nan
    dist = None  # `Chain` calls `logpdf` unless this has a `pmf`

    def rvs(self, n: int, random_state: Generator) -> Array:
        is_constant = random_state.random(n) < self.probability
        return np.where(is_constant, self.value, self.base.rvs(n, random_state=random_state))

    def logpdf(self, values: Array) -> Array:
        log_density = self.base.logpmf if hasattr(self.base.dist, "pmf") else self.base.logpdf
        is_constant = np.isnan(values) | (values == self.value)
        return np.where(is_constant, np.log(self.probability), np.log1p(-self.probability) + log_density(values))


def make_categorical(weights: Any) -> Any:
    """Return the distribution of the codes 0, 1, ..., with probabilities proportional to `weights`."""
    return stats.rv_discrete(values=(np.arange(len(weights)), np.divide(weights, np.sum(weights))))()


class Mixture(Chain):
    """A chain whose first column is a latent class, which is dropped from the rows and summed out of the density."""

    n_z = 0
    class_count: int

    def sample(self, label: int, n: int, rng: Generator) -> Array:
        return super().sample(label, n, rng)[:, 1:]

    def log_densities(self, label: int, rows: Array) -> tuple[Array, Array]:
        completed = (np.insert(rows, 0, latent, axis=1) for latent in range(self.class_count))
        by_class = [Chain.log_densities(self, label, class_rows)[1] for class_rows in completed]
        return np.zeros(len(rows)), special.logsumexp(by_class, axis=0)


class Thinned(Chain):
    """A chain whose rows are accepted with a probability. Its mean is estimated from a million rows, to about 0.1%."""

    n_z = 0

    @abstractmethod
    def compute_acceptance(self, label: int, *columns: Array) -> Array: ...

    @cached_property
    def mean_acceptances(self) -> list[float]:
        proposals = (Chain.sample(self, label, 1_000_000, np.random.default_rng(0)) for label in (0, 1))
        return [self.compute_acceptance(label, *rows.T).mean() for label, rows in enumerate(proposals)]

    def sample(self, label: int, n: int, rng: Generator) -> Array:
        rows = super().sample(label, int((1.1 * n + 1000) / self.mean_acceptances[label]), rng)
        acceptance = self.compute_acceptance(label, *rows.T)
        assert 0 <= acceptance.min() <= acceptance.max() <= 1
        return rows[rng.random(len(rows)) < acceptance][:n]

    def log_densities(self, label: int, rows: Array) -> tuple[Array, Array]:
        log_acceptance = np.log(self.compute_acceptance(label, *rows.T) / self.mean_acceptances[label])
        return np.zeros(len(rows)), super().log_densities(label, rows)[1] + log_acceptance


class Dalitz(Thinned):
    """Two squared masses of a three-body decay, and its time. Three resonances interfere, with shifted couplings."""

    n_columns = 3

    def get_distributions(self, label: int, first: Array, *_: Array) -> list[Any]:
        return [stats.triang(0, 0.3, 2.4), stats.uniform(0.3, 2.7 - first), stats.expon(0, (0.41, 0.42)[label])]

    def compute_acceptance(self, label: int, first: Array, second: Array, _: Array) -> Array:
        def compute_breit_wigner(squared_mass: Array, mass: float, width: float) -> Array:
            return mass * width / (mass**2 - squared_mass - 1j * mass * width)

        third = 3.3 - first - second
        amplitude = 0.8 + compute_breit_wigner(first, 0.89, (0.06, 0.07)[label]) * (second - third) / 1.5
        amplitude += (0.6, 0.75)[label] * np.exp((0.8j, 1.3j)[label]) * compute_breit_wigner(second, 1.2, 0.2)
        amplitude += 0.7 * np.exp((2.0j, 1.7j)[label]) * compute_breit_wigner(third, 0.78, 0.15)
        return (np.abs(amplitude) ** 2 + 0.3) / 9


class Angles(Thinned):
    """The squared dilepton mass and three decay angles, whose polarization and asymmetries shift with that mass."""

    n_columns = 4

    def get_distributions(self, label: int, *_: Array) -> list[Any]:
        return [stats.beta(1.2, 1.5, 1, 18), stats.uniform(-1, 2), stats.uniform(-1, 2), AZIMUTH]

    def compute_acceptance(self, label: int, q2: Array, cos_lepton: Array, cos_kaon: Array, phi: Array) -> Array:
        sin_lepton, sin_kaon = np.sqrt(1 - cos_lepton**2), np.sqrt(1 - cos_kaon**2)
        longitudinal = 0.33 + (0.45, 0.35)[label] * np.exp(-q2 / 8)
        forward = 0.5 * np.tanh((q2 - (4, 6)[label]) / 4)
        rate = 2 * longitudinal * (cos_kaon * sin_lepton) ** 2
        rate += (1 - longitudinal) * sin_kaon**2 * ((1 + cos_lepton**2) / 2 + forward * cos_lepton)
        rate -= (0.4, 0.15)[label] * np.tanh(q2 / 5) * sin_kaon * cos_kaon * sin_lepton * np.cos(phi)
        return (rate + 0.15) / 2


class Towers(Thinned):
    """Calorimeter deposits. The target has inefficient modules, a later trigger threshold and a displaced beam."""

    n_columns = 6

    def get_distributions(self, label: int, eta: Array, phi: Array, energy: Array, *_: Array) -> list[Any]:
        is_endcap = np.abs(eta) > 1.5
        return [
            stats.truncnorm(-1.5, 1.5, 0, 2),
            AZIMUTH,
            stats.pareto(3, scale=20),
            stats.beta(2, 9 - (2, 3)[label] * is_endcap),
            stats.t(4, 0.15 * label * np.cos(phi - 1), 0.5 + 10 / energy),
            stats.poisson(3 * np.log(energy)),
        ]

    def compute_acceptance(self, label: int, eta: Array, phi: Array, energy: Array, *_: Array) -> Array:
        in_sector = (eta < -1.3) & (phi > -1.57) & (phi < -0.87)
        in_module = (eta > 0) & (eta < 1.5) & (np.abs(phi) > 2.8)
        in_gap = np.abs(np.abs(eta) - 1.5) < 0.08
        efficiency = (1 - 0.75 * in_sector) * (1 - 0.5 * in_module) * (1 - 0.3 * in_gap)
        return special.expit((energy - (22, 23)[label]) / 2.5) * efficiency**label


class Jets(Mixture):
    """Gluon, light and bottom jets from two generators. The vertex mass is missing where no vertex is found."""

    n_columns, class_count = 8, 3

    def get_distributions(self, label: int, flavor: Array, pt: Array, eta: Array, count: Array, *_: Array) -> list[Any]:
        is_gluon, is_bottom = flavor == 0, flavor == 2
        mean_count = (2.2 + (1.8, 1.4)[label] * is_gluon) * np.log(pt) - 0.5 * np.abs(eta)
        return [
            make_categorical(((0.5, 0.4, 0.1), (0.44, 0.43, 0.13))[label]),
            stats.lomax(4 + is_gluon, 30, 150),
            stats.norm(0, 1.5 - 0.3 * is_gluon),
            stats.nbinom((20, 14)[label], 1 / (1 + mean_count / (20, 14)[label]), loc=2),
            stats.gamma(6, scale=pt * np.sqrt(count) * (0.0050, 0.0053)[label]),
            stats.beta(3, 1 + 0.35 * count),
            stats.beta(np.where(is_bottom, (4, 3)[label], 0.8), np.where(is_bottom, 1, (6, 5)[label])),
            Inflated(stats.gamma(3, scale=0.3 + 0.4 * is_bottom), np.where(is_bottom, (0.25, 0.32)[label], 0.92)),
        ]


class Visits(Chain):
    """Visits to a shop in two quarters: unordered codes for country, campaign and device, then counts and spending."""

    n_z, n_columns = 0, 9

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.codes = []
        for code_count, spread in (30, 0.25), (60, 0.4), (5, 0.2):
            frequency = 1 / (2 + rng.permutation(code_count))
            shifted = frequency * rng.lognormal(0, spread, code_count)
            self.codes.append((make_categorical(frequency), make_categorical(shifted)))
        self.time_zones, self.appeal = rng.uniform(-2, 2, 30), rng.normal(0, 0.4, 60)

    def get_distributions(self, label: int, *columns: Array) -> list[Any]:
        country, campaign, device, _, pages = (column.astype(int) for column in columns[:5])
        is_mobile, appeal = np.isin(device, (1, 4)), self.appeal[campaign]
        return [
            *(distributions[label] for distributions in self.codes),
            stats.vonmises(0.8, self.time_zones[country] + 0.2 * label),
            stats.geom(special.expit(-1 - appeal + (0.6, 0.25)[label] * is_mobile)),
            stats.lognorm(0.9, scale=20 * pages ** (0.9, 0.85)[label]),
            stats.binom(pages, 0.15),
            Inflated(stats.lognorm(0.8, scale=(40, 46)[label]), special.expit(2.5 - appeal - np.log(pages)), 0),
            stats.zipf(2.5),
        ]


class Loans(Thinned):
    """Loans granted under two policies with cut-offs, while incomes and scores drift. Two columns can be missing."""

    n_columns = 12

    def get_distributions(self, label: int, age: Array, income: Array, score: Array, *_: Array) -> list[Any]:
        return [
            stats.gamma(4, 18, 6),
            stats.lognorm(0.55, scale=(9, 9.6)[label] * np.sqrt(age)),
            stats.norm(590 + age + 10 * np.log(income) + 5 * label, 55),
            stats.lognorm(0.6, scale=income**0.7),
            stats.beta(2, 5),
            Inflated(stats.expon(0, (age - 17) / 4), (0.08, 0.12)[label]),
            Inflated(stats.gamma(2, scale=15), special.expit((score - 660) / 50)),
            stats.poisson(np.exp((680 - score) / 150)),
            make_categorical([30, 4, 12, 2, 25, 7, 15, 5]),
            stats.bernoulli(0.3),
            stats.poisson(age / 5),
            stats.randint(0, 50),
        ]

    def compute_acceptance(self, label: int, *columns: Array) -> Array:
        _, income, score, amount, debt, tenure, months_since_default, inquiries, purpose = columns[:9]
        logit = 1 + (score - 660) / 60 - (2.0, 3.0)[label] * amount / income - 1.5 * (score < (620, 645)[label])
        logit -= (0.5, 1.3)[label] * (debt > 0.43) + (0.4, 0.9)[label] * (months_since_default < 24)
        logit -= label * (0.6 * np.isin(purpose, (2, 5)) + 0.3 * inquiries * (tenure < 2))
        return special.expit(logit)


class Weather(Chain):
    """Daily records of one station in two decades: a weak shift, with a season, a wind direction and dry days."""

    n_z, n_columns = 0, 7

    def get_distributions(self, label: int, day: Array, pressure: Array, direction: Array, *rest: Array) -> list[Any]:
        winter, anomaly, westerly = np.cos(2 * np.pi * day / 365), (pressure - 1013) / 9, np.cos(direction + 1.5)
        humidity = rest[2]
        dry_probability = special.expit(4 + anomaly - 5 * humidity - 0.15 * label * winter)
        return [
            stats.randint(0, 365),
            stats.skewnorm(-2, 1020, 11 + 3 * winter),
            stats.vonmises((0.7, 0.78)[label], -1.5 + 0.3 * anomaly),
            stats.weibull_min(2, scale=(5, 4.9)[label] * np.exp(0.2 * westerly - 0.15 * anomaly)),
            stats.norm(10 - 8 * winter + 2 * westerly * winter + label * (0.45 - 0.25 * winter), 3.2),
            stats.beta(9 + 2 * winter + westerly, 3),
            Inflated(stats.gamma((0.8, 0.75)[label], scale=(5, 5.8)[label]), dry_probability, 0),
        ]


class Survey(Mixture):
    """Sixteen five-point answers of four types of respondent, by phone and online. Some questions are skipped."""

    n_columns, class_count = 18, 4

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.opinions = rng.normal(0, 0.8, (16, 4))
        self.mode_effects = rng.normal(0, 0.2, 16) * (rng.random(16) < 0.4)
        self.skip_rates = rng.uniform(0.01, 0.08, 16)

    def get_distributions(self, label: int, latent: Array, *_: Array) -> list[Any]:
        agreement = special.expit(self.opinions[:, latent.astype(int)] + label * self.mode_effects[:, None])
        return [
            make_categorical(((0.35, 0.3, 0.25, 0.1), (0.24, 0.3, 0.28, 0.18))[label]),
            stats.betabinom(70, (2.4, 2.1)[label], 2 + 0.6 * latent, loc=18),
            *(
                Inflated(stats.binom(4, probability, loc=1), skip_rate * (1, 1.2)[label])
                for probability, skip_rate in zip(agreement, self.skip_rates, strict=True)
            ),
        ]


class Servers(Chain):
    """Metrics of a service before and after a release: a strong shift in five, and 17 others that follow the load."""

    n_z, n_columns = 0, 22

    def get_distributions(self, label: int, load: Array, hit_rate: Array, cpu: Array, *rest: Array) -> list[Any]:
        latency = rest[0]
        busy = 0.05 + 0.85 * np.tanh(load * (1.2 - hit_rate) / (60, 45)[label])
        return [
            stats.gamma((3, 3.6)[label], scale=20),
            stats.beta((14, 9)[label], 3),
            stats.beta(12 * busy + 1, 12 * (1 - busy) + 1),
            stats.fisk((4, 3)[label], scale=(10, 8)[label] / (1.05 - cpu)),
            stats.poisson(0.3 + (0.5, 1.5)[label] * (latency > 30)),
            *(stats.lognorm(0.2 + 0.1 * index, scale=load ** (index / 8)) for index in range(9)),
            *(stats.t(3 + index, rest[2 + index] ** 0.5) for index in range(8)),
        ]


class Transcripts(Mixture):
    """A library size and 29 overdispersed gene counts in three cell types. Four genes respond, in one type or all."""

    n_columns, class_count = 31, 3

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.expression = rng.lognormal(1, 1, (29, 1)) * rng.lognormal(0, 0.5, (29, 3))
        self.fold_changes = np.ones((29, 3))
        self.fold_changes[[3, 11, 17, 24]] = [[1.4, 1.4, 1.4], [2.2, 1, 1], [1, 0.5, 1], [0.8, 0.8, 0.8]]

    def get_distributions(self, label: int, cell_type: Array, size: Array, *_: Array) -> list[Any]:
        means = size * (self.expression * self.fold_changes**label)[:, cell_type.astype(int)]
        return [
            make_categorical((0.5, 0.3, 0.2)),
            stats.lognorm(0.45, scale=(1, 0.93)[label]),
            *(stats.nbinom(4, 4 / (4 + mean)) for mean in means),
        ]


HELD_OUT_PROBLEMS: dict[str, tuple[Problem, int]] = {
    "dalitz": (Dalitz(), 20_000),
    "angles": (Angles(), 50_000),
    "towers": (Towers(), 40_000),
    "jets": (Jets(), 30_000),
    "visits": (Visits(seed=1), 25_000),
    "loans": (Loans(), 18_000),
    "weather": (Weather(), 45_000),
    "survey": (Survey(seed=2), 12_000),
    "servers": (Servers(), 15_000),
    "transcripts": (Transcripts(seed=3), 10_000),
}
"""Each problem, and its row count per sample."""
