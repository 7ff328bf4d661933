"""Histograms of reweighted rows, with the variations that a template fit needs."""

import hashlib
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.columns import CategoricalColumn
from steelyard.data.event_ids import find_event_names
from steelyard.data.sample import Sample
from steelyard.data.table import Table, require_same_index
from steelyard.exceptions import SteelyardWarning
from steelyard.kernels.arrays import Float64Array
from steelyard.kernels.histograms import assign_bins
from steelyard.learners.groups import read_event_ids
from steelyard.model.predict import Prediction
from steelyard.stats.histograms import adjust_edges_for_rounding, histograms
from steelyard.uncertainty.counting import sum_squares_by_bin
from steelyard.uncertainty.shape_file import TemplateAxis, write_shapes
from steelyard.uncertainty.slopes import compute_slopes
from steelyard.uncertainty.smooth import find_canonical_signs

MAX_BINS = 5_000  # their covariance takes 200 MB
_RETAINED_VARIANCE = 0.99
_RELATIVE_FLOOR = 1e-6  # negligible in a yield, but positive, so that a Poisson likelihood is finite


@dataclass(frozen=True, eq=False, repr=False)
class Templates:
    """A histogram, with its variations under the uncertainty of the ratio. `Reweighter.templates` returns it.

    Each of `names` is an independent nuisance parameter. The statistical ones come first. They are the leading
    eigenvectors of the covariance, so they apply to this histogram only: for several histograms in one fit, use
    `share_variations`. The systematic ones follow, and have the same names in every histogram.

    Attributes
    ----------
    sums
        The sum of weights in each bin. Unlike `nominal`, it may be negative.
    squares
        The sum over events of the squared weight in each bin. This variance of the rows is not in `covariance`.
    variation_sums
        `sums` under each of the fit's `variations`, by name.

    Examples
    --------
    >>> import steelyard as sy
    >>> source = {"x": [0.0] * 300 + [1.0] * 100}
    >>> target = {"x": [0.0] * 200 + [1.0] * 200}
    >>> reweighter = sy.Reweighter(classifier=sy.HistogramClassifier()).fit(source, target)
    >>> templates = reweighter.templates(source, "x", bins=2)
    >>> templates.nominal.round(-1)
    array([200., 200.])
    >>> templates.up.shape
    (1, 2)
    """

    sums: Float64Array
    squares: Float64Array
    variation_sums: Mapping[str, Float64Array]
    _axis: TemplateAxis
    _slopes: Float64Array
    _fit_id: bytes
    """Identifies the fit whose modes are the columns of `_slopes`."""
    _statistical_shifts: Mapping[str, Float64Array] = field(default_factory=dict)
    """The change of each bin under one standard deviation of each statistical parameter, the largest first."""

    @property
    def edges(self) -> Float64Array:
        """The bin edges."""
        return self._axis.edges

    @property
    def categories(self) -> tuple[str, ...] | None:
        """The label of each bin of a categorical column, or None."""
        return self._axis.categories

    @property
    def nominal(self) -> Float64Array:
        """`sums`, with each negative bin raised to a millionth of the largest bin. Such a bin has no variations."""
        return np.where(self.sums < 0, _RELATIVE_FLOOR * np.abs(self.sums).max(), self.sums)

    @property
    def covariance(self) -> Float64Array:
        """The statistical covariance of `sums`. It is propagated from the fit's, whatever the replica count."""
        covariance: Float64Array = self._slopes @ self._slopes.T
        return covariance

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each nuisance parameter."""
        return (*self._statistical_shifts, *_pair_variations(self.variation_sums))

    @property
    def up(self) -> Float64Array:
        """The histogram with each parameter at +1, with shape (parameters, bins)."""
        return self.nominal + self.shifts

    @property
    def down(self) -> Float64Array:
        """The histogram with each parameter at -1, with shape (parameters, bins)."""
        return self.nominal + self._compute_shifts(-1)

    @property
    def shifts(self) -> Float64Array:
        """`up` minus `nominal`."""
        return self._compute_shifts(1)

    def to_pyhf(self) -> list[dict[str, Any]]:
        """Convert the variations to pyhf modifiers. A bin that a variation would make negative is clipped at zero.

        Returns
        -------
        list of dict
            One `histosys` per nuisance parameter: the "modifiers" of a pyhf sample whose "data" is `nominal`.
        """
        return [
            {"name": name, "type": "histosys", "data": {"hi_data": up.tolist(), "lo_data": down.tolist()}}
            for name, up, down in self._clip_variations()
        ]

    def to_root(self, path: str | os.PathLike[str], process: str = "nominal") -> None:
        """Write the histograms as Combine reads them. A bin that a variation would make negative is clipped at zero.

        Parameters
        ----------
        path
            The ROOT file. If it exists, the histograms of `process` are replaced, and its other contents are kept.
        process
            The name of the nominal histogram. The variations are `process_NAMEUp` and `process_NAMEDown`.

        Raises
        ------
        ValueError
            If no bin is positive, or if the file has another process with other categories of the same column.
        """
        if not (self.sums > 0).any():
            raise ValueError(
                f"the template of process {process!r} is empty: none of its {len(self.sums)} bins has a positive "
                "yield, which Combine rejects; check the bins and cuts, or omit the process from this region"
            )
        shapes = {process: self.nominal}
        for name, up, down in self._clip_variations():
            shapes[f"{process}_{name}Up"] = up
            shapes[f"{process}_{name}Down"] = down
        write_shapes(path, process, shapes, self.squares, self._axis)

    def _compute_shifts(self, sign: int) -> Float64Array:
        """Return the change of each bin with each parameter at `sign`, +1 or -1. A missing side mirrors the other."""
        shifts = [sign * shift for shift in self._statistical_shifts.values()]
        for sides in _pair_variations(self.variation_sums).values():
            side = sign if sign in sides else -sign
            shifts.append(sign * side * (self.variation_sums[sides[side]] - self.sums))
        return np.where(self.sums < 0, 0.0, np.reshape(shifts, (-1, len(self.sums))))

    def _clip_variations(self) -> list[tuple[str, Float64Array, Float64Array]]:
        """Return (name, up, down) with no negative bin. None is left empty, which Combine would reject."""
        clipped = np.maximum([self.up, self.down], 0)
        up, down = np.where(clipped.any(axis=-1, keepdims=True), clipped, _RELATIVE_FLOOR * self.nominal)
        return list(zip(self.names, up, down, strict=True))

    def __repr__(self) -> str:
        total = self.nominal.sum()
        error = np.linalg.norm(self._slopes.sum(axis=0))
        summary = f"{total:.6g} +- {error:.3g}" if self._slopes.size else f"{total:.6g}"
        return f"Templates(bins={len(self.sums)}, variations={len(self.names)}, yield={summary})"


def _pair_variations(names: Collection[str]) -> dict[str, dict[int, str]]:
    """Group the names of systematic variations by nuisance parameter. Each has a name at +1, at -1, or at both."""
    signs = {"up": 1, "down": -1}
    split_names = [name.rpartition("_") for name in names]
    stems = {stem for stem, _, suffix in split_names if suffix in signs}
    parameters: dict[str, dict[int, str]] = {}
    for name, (stem, _, suffix) in zip(names, split_names, strict=True):
        if suffix in signs:
            parameters.setdefault(stem, {})[signs[suffix]] = name
            continue
        parameter = name
        while parameter in stems or (parameter != name and parameter in {*names, *parameters}):
            parameter += "_mirrored"
        parameters[parameter] = {1: name}
    return parameters


def share_variations(*templates: Templates, name: str | None = None) -> tuple[Templates, ...]:
    """Give several templates one set of nuisance parameters, for the samples and regions of one fit.

    Templates of one categorical column also get one set of categories, unless their `bins` listed the categories.

    Parameters
    ----------
    *templates
        Results of `templates`, all from one fitted reweighter.
    name
        The statistical parameters are called `name`_0, `name`_1 and so on. The default is a hash of the variations, so
        that templates from separate calls are never correlated by accident. Systematic parameters keep their names.

    Returns
    -------
    tuple of Templates
        A copy of each of `templates`, with the common variations.
    """
    if not templates or not all(isinstance(template, Templates) for template in templates):
        raise TypeError("share_variations takes one or more results of `templates`, as separate arguments")
    if len({template._fit_id for template in templates}) > 1:
        raise ValueError("templates can share variations only if they come from one fit; those of two are independent")
    axes = [template._axis for template in templates]
    templates = tuple(_align_bins(template, axes) for template in templates)
    slopes = np.concatenate([template._slopes for template in templates])
    if not slopes.size:
        return templates

    vectors, errors, directions = np.linalg.svd(slopes, full_matrices=False)
    signs = find_canonical_signs(vectors)[:, None]
    boundaries = np.cumsum([len(template.sums) for template in templates])[:-1]
    shifts = np.split((vectors * errors).T * signs, boundaries, axis=1)
    count = max(map(_count_retained_variations, templates, shifts, strict=True))

    rounded_directions = np.rint(1e3 * (signs * directions)[:count]).astype(np.int32)
    name = name or f"ratio_{hashlib.sha256(templates[0]._fit_id + rounded_directions.tobytes()).hexdigest()[:6]}"
    names = [f"{name}_{index}" for index in range(count)]
    for duplicate in _pair_variations(templates[0].variation_sums).keys() & names:
        raise ValueError(f"name={name!r} gives a statistical parameter the name of the systematic {duplicate!r}")
    return tuple(
        replace(template, _statistical_shifts=dict(zip(names, template_shifts[:count], strict=True)))
        for template, template_shifts in zip(templates, shifts, strict=True)
    )


def _align_bins(template: Templates, axes: Sequence[TemplateAxis]) -> Templates:
    """Extend inferred categories by empty bins, to those of all `axes` of the same column."""
    axis = template._axis
    same_column = [other for other in axes if other.column == axis.column]
    if axis.categories is None or not axis.is_inferred:
        axis.warn_about_other_edges(same_column[0].edges)
        return template
    label_lists = [other.categories for other in same_column if other.categories]
    union = set[str]().union(*label_lists)
    listed = (other.categories for other in same_column if other.categories and not other.is_inferred)
    labels = next((labels for labels in listed if set(labels) == union), tuple(sorted(union)))
    index_by_label = {label: index for index, label in enumerate(labels)}
    indices = [index_by_label[label] for label in axis.categories]

    def insert_empty_bins(values: Float64Array) -> Float64Array:
        expanded = np.zeros((len(labels), *values.shape[1:]))
        expanded[indices] = values
        return expanded

    return Templates(
        insert_empty_bins(template.sums),
        insert_empty_bins(template.squares),
        {name: insert_empty_bins(sums) for name, sums in template.variation_sums.items()},
        replace(axis, edges=np.arange(len(labels) + 1.0), categories=labels),
        insert_empty_bins(template._slopes),
        template._fit_id,
    )


def _count_retained_variations(template: Templates, shifts: Float64Array) -> int:
    """Count the leading `shifts` that hold 99% of the histogram's variance, both absolute and divided by the yield.

    A Poisson fit is sensitive to the second, which retains the variations of a sparse tail.
    """
    squares = shifts**2
    yields = template.sums
    criteria = squares.sum(axis=1), squares[:, yields > 0] @ (1 / yields[yields > 0])
    last_index = max(
        np.searchsorted(np.cumsum(variances), _RETAINED_VARIANCE * variances.sum()) for variances in criteria
    )
    return int(last_index) + 1


def make_templates(prediction: Prediction, column: Any, bins: Any) -> Templates:
    """Fill the histogram of `column` with the weights of `prediction`, and compute its variations."""
    model, table = prediction.model, prediction.table
    if not model.variations:
        model.require_replicas()
    names = (None, *model.variations)
    ratios = prediction.compute_ratios(variations=names)
    prediction.warn_about_extrapolation()
    bin_indices, axis = _assign_bins(table, column, bins)
    bin_count = len(axis.edges) - 1
    is_inside = bin_indices >= 0

    def fill_histogram(weights: Float64Array) -> Float64Array:
        return np.bincount(bin_indices[is_inside], weights[is_inside], bin_count).astype(float)

    weights = prediction.compute_weights(ratios[:, 0])
    sums = fill_histogram(weights)
    variation_sums = {
        name: fill_histogram(prediction.compute_weights(ratios[:, index], variation=name))
        for index, name in enumerate(model.variations, start=1)
    }
    samples = [Sample(table)]
    events = read_event_ids(samples, find_event_names(samples, model.metadata.parameters.get("event_id")))
    events = None if events is None else events[is_inside]
    squares = sum_squares_by_bin(weights[is_inside], bin_indices[is_inside], bin_count, events)
    slopes = compute_slopes(prediction, weights, bin_indices, sums) if model.n_replicas else np.empty((bin_count, 0))
    fit_id = repr((model.uncertainty and model.uncertainty.seed, model.schema, slopes.shape[1])).encode()
    [templates] = share_variations(Templates(sums, squares, variation_sums, axis, slopes, fit_id))
    _warn_about_negative_bins(templates)
    return templates


def _warn_about_negative_bins(templates: Templates) -> None:
    """The warning points to the user's call, which is three frames above this one."""
    negative = np.flatnonzero(templates.sums < 0)
    if len(negative):
        lowest = int(templates.sums.argmin())
        warnings.warn(
            f"the sum of weights is negative in {len(negative)} of {len(templates.sums)} bins, and lowest in bin "
            f"{lowest}: {templates.sums[lowest]:.3g} +- {templates.squares[lowest] ** 0.5:.3g}. A fit needs positive "
            f"yields, so `nominal` has a floor of {templates.nominal[lowest]:.3g} there, which takes its total from "
            f"{templates.sums.sum():.6g} to {templates.nominal.sum():.6g}; wider bins avoid this",
            SteelyardWarning,
            stacklevel=4,
        )


def _assign_bins(table: Table, column: Any, bins: Any) -> tuple[NDArray[np.intp], TemplateAxis]:
    """Return each row's bin index, or -1 if it is in none, and the bins."""
    has_name = isinstance(column, str | int | np.integer)
    if not has_name:
        array = table.get_weights(column, "column")  # like a weight, an event's value is broadcast to its objects
        require_same_index(table, column, "column")
        if len(array) != table.n_rows:
            raise ValueError(f"column must be a name, or have {table.n_rows} entries, one per row; got {len(array)}")
        table, column = Table({"column": array}, table.role), "column"
    values = table.get_column(column)
    if bins is None and not isinstance(values, CategoricalColumn):
        raise ValueError(f"bins must be a number or edges, since {column!r} holds numbers; got None")
    histogram = histograms(table, 1.0, bins={column: bins}, features=[column])[column]
    if len(histogram.edges) - 1 > MAX_BINS:
        raise ValueError(f"bins must be at most {MAX_BINS:,}, got {len(histogram.edges) - 1:,}")
    is_inferred = not (np.ndim(bins) and (histogram.categories is None or isinstance(bins[0], str)))
    axis = TemplateAxis(str(column) if has_name else "", histogram.edges, histogram.categories, is_inferred)
    if isinstance(values, CategoricalColumn):
        bin_by_label = {label: index for index, label in enumerate(axis.categories or ())}
        bin_by_code = np.array([*(bin_by_label.get(label, -1) for label in values.values), -1])
        return bin_by_code[values.codes], axis
    [cuts] = adjust_edges_for_rounding([axis.edges], [values])
    is_inside = (values >= cuts[0]) & (values <= cuts[-1])
    return np.where(is_inside, assign_bins(values, cuts[1:-1]), -1).astype(np.intp), axis
