"""The `Variation` that users pass to a fit, and the samples that are read for it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from steelyard.data.dataset_protocol import DATASET_WEIGHT_COLUMN
from steelyard.data.lazy import is_lazy_frame
from steelyard.data.names import Name
from steelyard.data.sample import Sample, Weight, list_weight_columns, read_sample, require_no_outlier_weights
from steelyard.data.table import Rows
from steelyard.data.targets import ExactTarget, GroupedSample, is_exact_target
from steelyard.exceptions import OptionError
from steelyard.learners.exact.problem import ExactProblem, read_exact_target
from steelyard.learners.pairing import has_same_order
from steelyard.model.variations import check_variation_name
from steelyard.reweighting.config import FitConfig
from steelyard.reweighting.inputs import open_sample

MAX_VARIATIONS = 250  # admits a PDF set with its up and down members; memory grows as variations times rows
_ROLES = ("source", "target")


@dataclass(frozen=True, eq=False, kw_only=True)
class Variation:
    """A systematic variation: the fit with these of its arguments replaced.

    Parameters
    ----------
    source, target : table, Dataset or exact target, optional
        Other rows, or the same files with other weights or scales. The fit's weight argument still applies to them,
        unless it is replaced too. An array of weights applies only to the same events in the same order.
    source_weight, target_weight : array, str or float, optional
        Other weights; 1 means unweighted.

    Examples
    --------
    >>> import numpy as np
    >>> import steelyard as sy
    >>> rng = np.random.default_rng(0)
    >>> source, target = {"x": rng.normal(0.0, 1, 2000)}, {"x": rng.normal(0.5, 1, 2000)}
    >>> variations = {"slope_up": sy.Variation(target_weight="exp(0.02 * (x - 0.5))")}
    >>> reweighter = sy.Reweighter(classifier=sy.RatioClassifier("fast")).fit(source, target, variations=variations)
    >>> rows = {"x": [-0.5, 1.5]}
    >>> (reweighter.ratio(rows, variation="slope_up") / reweighter.ratio(rows)).round(2)
    array([0.98, 1.02])
    """

    source: Rows = None
    target: Rows = None
    source_weight: Weight = None
    target_weight: Weight = None

    def get_arguments(self, index: int) -> tuple[Rows, Weight]:
        """Return the rows and the weight of the source, for `index` 0, or of the target."""
        return (self.target, self.target_weight) if index else (self.source, self.source_weight)


@dataclass(frozen=True, eq=False)
class VariedSamples:
    """The input of one variation, encoded with the fit's schema."""

    samples: Sequence[Sample]
    """As in `Fit`. An unchanged sample is the nominal object, and one with other weights has the nominal `columns`."""
    problem: ExactProblem | None
    """None unless the target is exact."""
    source_weight: str | None
    """The source's weight expression, if it is not the nominal one and the nominal rows have its columns."""


def check_variations(variations: Mapping[str, Variation] | None) -> Mapping[str, Variation]:
    """Validate the argument `variations` of a fit."""
    if not isinstance(variations, Mapping | None):
        raise TypeError(f"variations must be a dict of names to Variation, got {type(variations).__name__}")
    if len(variations := variations or {}) > MAX_VARIATIONS:
        raise ValueError(f"variations must have at most {MAX_VARIATIONS} entries, got {len(variations):,}")
    for name, variation in variations.items():
        check_variation_name(name)
        if not isinstance(variation, Variation):
            raise TypeError(f"variations[{name!r}] must be a Variation, got {type(variation).__name__}")
        if all(argument is None for argument in vars(variation).values()):
            raise ValueError(f"variations[{name!r}] must replace source, target, source_weight or target_weight")
    return variations


def list_varied_weights(variations: Mapping[str, Variation], samples: Sequence[Sample]) -> list[Name]:
    """Return the columns and expressions of the source that are weights of variations, and so no default features."""
    names: list[Name] = []
    for name, variation in variations.items():
        for index, sample in enumerate(samples):
            rows, weight = variation.get_arguments(index)
            if isinstance(weight, str):
                names += [weight] if samples[0].table.has_column(weight) else []
            elif rows is None and not sample.population:
                with name_variation_in_errors(name):
                    names += list_weight_columns(sample.table, weight)
    return [name for name in names if samples[0].table.has_column(name)]


def read_exact_targets(
    config: FitConfig, variations: Mapping[str, Variation], problem: ExactProblem, fit_target: Rows, fit_weight: Weight
) -> dict[str, ExactTarget]:
    """Return the target of each variation of `problem`, which was read from `fit_target` and `fit_weight`."""
    targets: dict[str, ExactTarget] = {}
    features = problem.source.schema.names
    for name, variation in variations.items():
        rows = fit_target if variation.target is None else variation.target
        with name_variation_in_errors(name):
            if is_exact_target(rows):
                targets[name] = read_exact_target(rows, variation.target_weight, features)
            elif is_exact_target(fit_target):
                raise ValueError(
                    "target must be Totals, Margins or a histogram, as in the nominal fit; got a sample of rows"
                )
            else:
                weight = fit_weight if variation.target_weight is None else variation.target_weight
                counts = read_sample(rows, weight, "target")
                targets[name] = GroupedSample(counts.table, counts.get_weights(), features)
            if config.x is None and (others := [column for column in targets[name].names if column not in features]):
                raise ValueError(f"target must have only the columns of the nominal target, but it adds {others}")
    return targets


def read_varied_samples(
    config: FitConfig,
    variations: Mapping[str, Variation],
    rows: Sequence[Rows],
    weights: Sequence[Weight],
    samples: Sequence[Sample],
    exact_targets: Mapping[str, ExactTarget],
) -> dict[str, VariedSamples]:
    """Read each variation of the fit of `rows` and `weights`, whose encoded `samples` lack an exact target."""
    for index, sample in enumerate(samples):  # a dataset then reads all weights in one pass
        arguments = [variation.get_arguments(index) for variation in variations.values()]
        expressions = [weight for other, weight in arguments if other is None and isinstance(weight, str)]
        if not sample.population:
            sample.table.load_columns(list(filter(sample.table.has_column, expressions)))

    results = {}
    for name, variation in variations.items():
        with name_variation_in_errors(name):
            varied = [
                _read_varied_sample(config, variation, index, rows[index], weights[index], samples)
                for index in range(len(samples))
            ]
            problem = ExactProblem.from_sample(varied[0], exact_targets[name]) if exact_targets else None
        is_constant = isinstance(variation.source_weight, Real)
        expression = str(float(variation.source_weight)) if is_constant else varied[0].weight_column
        is_replacement = expression not in (None, DATASET_WEIGHT_COLUMN, samples[0].weight_column)
        has_expression = is_replacement and samples[0].table.has_column(str(expression))
        results[name] = VariedSamples(varied, problem, expression if has_expression else None)
    return results


@contextmanager
def name_variation_in_errors(name: str) -> Iterator[None]:
    """Prefix the message of an input error with the variation's `name`."""
    try:
        yield
    except OptionError as error:
        raise OptionError(f"variation {name!r}: ", *error.args) from error
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"variation {name!r}: {error}") from error


def _read_varied_sample(
    config: FitConfig, variation: Variation, index: int, fit_rows: Rows, fit_weight: Weight, samples: Sequence[Sample]
) -> Sample:
    nominal, role = samples[index], _ROLES[index]
    rows, weight = variation.get_arguments(index)
    if rows is None and weight is None:
        return nominal
    if is_exact_target(rows):
        raise ValueError(f"{role} must be a sample of rows, as in the nominal fit; got {rows!r}")
    inherits_array = weight is None and not isinstance(fit_weight, str | Real | None)
    weight = fit_weight if weight is None else weight
    if rows is None and not (nominal.population or is_lazy_frame(fit_rows)):
        weighted = read_sample(nominal.table, weight, role)
        sample = replace(nominal, weight=weighted.weight, weight_column=weighted.weight_column)
    else:
        rows = (nominal.table.dataset or fit_rows) if rows is None else rows
        sample = open_sample(
            rows,
            weight,
            role,
            nominal.schema.names,
            event_id=config.event_id,
            load_all=len(samples) == 1 and not is_lazy_frame(rows),
            subsample_size=config.subsample_size,
            n_jobs=config.n_jobs,
        )
        sample = nominal.schema.encode_sample(sample)
        if nominal.population:
            from steelyard.reweighting.out_of_core import reweight_subsample  # PyArrow is slow to import

            sample = reweight_subsample(nominal, sample) or sample
        elif all(np.array_equal(*pair, equal_nan=True) for pair in zip(sample.columns, nominal.columns, strict=True)):
            sample = replace(sample, columns=nominal.columns)
        elif inherits_array and not any(map(has_same_order, nominal.columns, sample.columns, strict=True)):
            raise ValueError(f"{role}_weight must be given with {role}, since the fit's is an array for other rows")
    require_no_outlier_weights(sample)
    sample.require_known_values()
    return sample
