"""The fitted model, and the path from rows to ratios and weights that Python calls, files and the CLI all take."""

import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from steelyard._core import model as core
from steelyard._support.runtime import get_thread_count
from steelyard.data.dataset_protocol import DATASET_WEIGHT_COLUMN, to_dataset
from steelyard.data.lazy import is_lazy, map_rows
from steelyard.data.names import Name, inline_definitions, merge_definitions
from steelyard.data.precision import TOLERANCE
from steelyard.data.sample import Sample, Weight, read_weight
from steelyard.data.sampling import subsample_rows
from steelyard.data.schema import Feature, Schema, to_column_list
from steelyard.data.table import Rows, Table, open_table
from steelyard.exceptions import ExtrapolationWarning, Option, OptionError
from steelyard.kernels.arrays import Columns, Float64Array, FloatArray, find_in_hash_set, get_shape, hash_rows
from steelyard.model.graph import CompiledGraph, Graph, evaluate_logits
from steelyard.model.metadata import FitMetadata
from steelyard.model.nodes import ModelNode, RatioSpec, Sum
from steelyard.model.variations import Alternative, Shift, SystematicVariation, Uncertainty

type UnknownPolicy = Literal["error", "one"]
"""The result for a row with a value that has no learned ratio: a `ValueError`, or a ratio of 1."""
type VariationNames = Sequence[str | None]
"""Names of systematic variations, in which None denotes the nominal ratio."""

# Thresholds of the extrapolation warning.
_MAX_CHECKED_ROWS = 4_000  # resolves a fraction of 1%, at negligible cost beside the weights of a large sample
_MIN_OUTSIDE_EVENTS = 10  # in excess of the expected number; fewer may be outliers
_MIN_OUTSIDE_FRACTION = 0.005  # the ratio of fewer rows hardly changes a result
_MIN_EXCESS_FACTOR = 10  # times the expected fraction, 2 / n, of new events outside the range of n training events
_FORMAT_1_OUTSIDE_FRACTION = 0.05  # that product for n = 400


class _KindRequiredError(OptionError, TypeError):
    """A missing `kind`. It is a `TypeError`, like any other missing argument."""


@dataclass(frozen=True, eq=False)
class RatioModel:
    """All the data needed to apply a fitted reweighter. The order of the fields must match `codec.LAYOUTS`."""

    schema: Schema
    stages: Mapping[str, ModelNode]
    """The logit of each stage, which reads the schema's features by position."""
    ratio_specs: Mapping[str, RatioSpec]
    """By kind. A one-stage model has only "joint"."""
    n_z: int = 0
    """The number of leading features that are z, or 0 in a one-stage model."""
    replicas: tuple[Mapping[str, ModelNode], ...] = ()
    """In a model of format 1, the stages refitted on resampled rows. Later models have an `uncertainty` instead."""
    needs_prior: bool = False
    """Whether the source had weights."""
    prior_column: str | None = None
    """The source's weight column, if the weights were passed by name."""
    metadata: FitMetadata = field(default_factory=FitMetadata)
    versions: Mapping[str, str] = field(default_factory=dict)
    """The package versions that were installed when the model was first saved."""
    uncertainty: Uncertainty | None = None
    training_hashes: Mapping[str, NDArray[np.int32]] = field(default_factory=dict)
    """Sorted hashes of the source's training rows, keyed by the number of leading features that are hashed.

    They are stored only for kinds whose `seen_scale` is not 1.
    """
    variations: Mapping[str, SystematicVariation] = field(default_factory=dict)
    """By name, in the order of the fit."""
    shifts: tuple[Shift, ...] = ()
    """The terms of `variations`."""

    def predict(
        self,
        rows: Rows,
        prior: Weight = None,
        *,
        output: Literal["weight", "ratio", "log_ratio"] = "weight",
        replicas: bool = False,
        variation: str | None = None,
        kind: str | None = None,
        normalize: str | None = "auto",
        unknown: UnknownPolicy = "error",
        n_jobs: int | None = None,
    ) -> Float64Array:
        """Compute the weight, the ratio or the log ratio of each row. Each depends on the row and the model alone.

        Parameters
        ----------
        rows, prior, variation, kind, normalize, unknown
            As in `Reweighter.weights`.
        output
            The quantity to return.
        replicas
            Whether to return that quantity for each replica.
        n_jobs
            The maximum number of threads.

        Returns
        -------
        ndarray
            One value per row, nested like the input, or with `replicas` an array of shape (rows, replicas).
            Without `replicas`, Dask input stays lazy.

        Examples
        --------
        >>> from steelyard.data.schema import Feature, Schema
        >>> from steelyard.model.nodes import Factor, RatioSpec, Sum
        >>> from steelyard.model.predict import RatioModel
        >>> spec = RatioSpec((Factor("joint"),), source_scale=0.5)
        >>> model = RatioModel(Schema((Feature("x"),)), {"joint": Sum((), ())}, {"joint": spec})
        >>> model.predict({"x": [1.0, 2.0], "w": [4.0, 6.0]}, "w")
        array([2., 3.])
        """
        kind = self.choose_kind(kind)
        normalize = self.choose_normalize(normalize)
        _check_unknown_option(unknown)
        self.get_ratio_spec(kind, variation)
        if replicas:
            if variation is not None:
                raise OptionError(Option("variation"), " must be None with replicas, since a variation has none")
            self.require_replicas()
        names = [feature.name for feature in self.get_features(kind)]
        rows = self.bind_rows(rows, names, select_objects=True)
        if output == "weight":
            prior = self.choose_weight(rows, prior, variation=variation)
        if is_lazy(rows) and not replicas:
            predict_partition = partial(
                RatioModel.predict,
                self,
                output=output,
                variation=variation,
                kind=kind,
                normalize=normalize,
                unknown=unknown,
                n_jobs=1,
            )
            lazy_values: Float64Array = map_rows(
                predict_partition, rows, prior, columns=names, definitions=self.metadata.card.define
            )
            return lazy_values
        prediction = Prediction(self, rows, prior, kind=kind, normalize=normalize, unknown=unknown, n_jobs=n_jobs)
        if variation is None:
            values = prediction.compute_ratios(log=output == "log_ratio", replicas=replicas)
        else:
            values = prediction.compute_ratios(log=output == "log_ratio", variations=[variation]).ravel()
        if output == "weight":
            prediction.warn_about_extrapolation()
            prediction.compute_weights(values, variation=variation, out=values)
        return prediction.table.unflatten_rows(values)

    def compute_weights(
        self,
        ratios: Float64Array,
        prior: FloatArray | None = None,
        *,
        kind: str = "joint",
        normalize: str | None = "auto",
        variation: str | None = None,
        row_scales: Float64Array | None = None,
        scale: Float64Array | float | None = None,
        out: Float64Array | None = None,
    ) -> Float64Array:
        """Multiply ratio, constant and prior. Every weight is computed here, so that all interfaces round alike.

        Parameters
        ----------
        ratios
            Of shape (rows,), or (rows, replicas) to apply each replica's constant.
        prior
            The weight of each row before reweighting. None means 1.
        kind, normalize, variation
            They select the constant.
        row_scales
            A result of `compute_row_scales`.
        scale
            Replaces the model's constant, for cross-fitted ratios.
        """
        if scale is None and ratios.ndim == 2:
            scale = self.compute_replica_scales(kind, normalize)
        elif scale is None:
            scale = self.get_scale(kind, normalize, variation)
        if row_scales is not None:
            prior = row_scales if prior is None else row_scales * prior
        weights: Float64Array = np.multiply(ratios, scale, out=out)
        if prior is not None:
            weights *= prior[:, None] if weights.ndim == 2 else prior
        return weights

    def compute_row_scales(
        self, columns: Columns, kind: str, normalize: str | None, n_jobs: int | None
    ) -> Float64Array | None:
        """Return `seen_scale` for each encoded training row and `unseen_scale` for the others, or None if all are 1."""
        features = self.get_features(kind)
        spec = self.get_ratio_spec(kind)
        hash_set = self.training_hashes.get(str(len(features)))
        if hash_set is None or spec.seen_scale == 1 or not self.choose_normalize(normalize):
            return None
        rounded_columns = list(map(Feature.apply_rounding, features, to_column_list(columns), strict=False))
        is_training_row = find_in_hash_set(hash_rows(rounded_columns, n_jobs), hash_set, n_jobs)
        return np.where(is_training_row, spec.seen_scale, spec.unseen_scale)

    def bind_rows(
        self, rows: Rows, columns: Collection[Name], role: str | None = None, *, select_objects: bool = False
    ) -> Rows:
        """Apply the fit's definitions, missing-value markers and objects to `rows`, unless `rows` sets them.

        Lazy rows and a `Sample` are returned unchanged.

        Parameters
        ----------
        columns
            As in `open_table`.
        role
            "source" or "target" for a sample of a comparison. None is for rows to be weighted, which are read like the
            source.
        select_objects
            Whether a dataset keeps only the objects that pass the fit's cut on objects.
        """
        card = self.metadata.card
        definitions = card.get_definitions(role or "source")
        if (dataset := to_dataset(rows)) is not None:
            object_cut = card.object_cut if select_objects else None
            return dataset.inherit_options(definitions, card.na.get(role or "source", ()), card.objects, object_cut)
        if not definitions or isinstance(rows, Sample) or is_lazy(rows):
            return rows
        return open_table(rows, role or "rows", columns, definitions)

    def choose_weight(
        self, rows: Rows, weight: Weight, role: str | None = None, *, variation: str | None = None
    ) -> Weight:
        """Return `weight` if it is set, or else the weight of a dataset, or else the fit's weight expression.

        A dataset's scale applies to each of them. `rows` is a result of `bind_rows`, and `role` is as in that method.
        The source weight of a `variation` replaces the fit's, and that of a dataset if it is the same expression.

        Raises
        ------
        OptionError
            If the fit had weights and `rows` has none.
        """
        if weight is not None or (isinstance(rows, Sample) and rows.weight is not None):
            return weight
        is_required, fit_weight = self.needs_prior, self.prior_column
        if variation is not None and role != "target":
            self.choose_weight(rows, weight, role)  # raises where the nominal weights need a prior
            if varied_weight := self._choose_variation_prior(rows, variation):
                return varied_weight
        if role == "target":
            is_required, fit_weight = self.metadata.target_weighted, self.metadata.card.weights.get(role)
        dataset = rows.dataset if isinstance(rows, Table) else to_dataset(rows)
        if dataset is not None and (dataset.declares_weight or not is_required):
            return dataset.weight
        if not is_required:
            return None

        argument = f"{role}_weight" if role else "prior"
        role = role or "source"
        hint = ", or ", Option(argument, 1), " for unit weights"
        if dataset is None or fit_weight in (None, DATASET_WEIGHT_COLUMN):
            problem = f" is required, since the {role} had weights: pass "
            example = "COLUMN" if fit_weight in (None, DATASET_WEIGHT_COLUMN, "1") else fit_weight
            raise OptionError(Option(argument), problem, Option(argument, example), *hint)
        try:
            dataset.require_columns([str(fit_weight)])
        except ValueError as error:
            problem = f"{error.args[0]}\nThat is the fit's {role} weight; give "
            raise OptionError(problem, Option(argument), " a column or an expression", *hint) from error
        return fit_weight

    def choose_variation_priors(self, rows: Rows, weight: Weight) -> dict[str, Weight]:
        """Return the result of `choose_weight` for each variation for which it is not the nominal one."""
        if weight is not None:
            return {}
        return {name: prior for name in self.variations if (prior := self._choose_variation_prior(rows, name))}

    def _choose_variation_prior(self, rows: Rows, variation: str) -> str | None:
        weight = self.get_variation(variation).source_weight
        if isinstance(rows, Sample):
            weight, rows = weight if rows.weight is None else None, rows.table
        dataset = rows.dataset if isinstance(rows, Table) else to_dataset(rows)
        if weight is None or (dataset is not None and dataset.declares_weight and dataset.weight != self.prior_column):
            return None
        try:
            if dataset is not None:
                dataset.require_columns([weight])
            elif not is_lazy(rows):
                open_table(rows, "rows").require_column(weight)
        except ValueError as error:
            problem = f"{error.args[0]}\nThat is the source weight of the variation {variation!r}; give "
            raise OptionError(problem, Option("prior"), " to use one weight for every variation") from error
        return weight

    def get_variation(self, name: str) -> SystematicVariation:
        """Return the systematic variation `name`, or raise `OptionError` if the model has no such variation."""
        if not isinstance(name, str) or name not in self.variations:
            choices = ", ".join(map(repr, self.variations))
            expected = f"one of {choices}" if choices else "None, since the fit had no variations"
            raise OptionError(Option("variation"), f" must be {expected}, got {name!r}")
        return self.variations[name]

    def select_variation(self, name: str) -> RatioModel:
        """Return a model without variations whose nominal ratio and constants are those of the variation `name`."""
        variation = self.get_variation(name)
        alternative, stages = variation.alternative, {}
        for stage, nominal in self.stages.items():
            terms = {alternative.refits.get(stage, nominal): 1.0}
            if stage in alternative.terms:
                terms[alternative.terms[stage]] = 1.0
            for shift in self.shifts:
                if stage in shift.stages and alternative.shift_output is not None:
                    terms[shift.select_output(alternative.shift_output)] = shift.stages[stage]
            stages[stage] = Sum(tuple(terms), tuple(terms.values()))
        return replace(
            self,
            stages=stages,
            ratio_specs=variation.ratio_specs,
            needs_prior=self.needs_prior or variation.source_weight is not None,
            prior_column=variation.source_weight or self.prior_column,
            variations={},
            shifts=(),
        )

    @property
    def n_replicas(self) -> int:
        return self.uncertainty.n_replicas if self.uncertainty else len(self.replicas)

    def require_replicas(self) -> None:
        if not self.n_replicas:
            raise ValueError("this model has no replicas; fit it again with n_replicas='auto'")

    def build_graph(self, kind: str, *, replicas: bool = False, variations: VariationNames = ()) -> Graph:
        """Build the graph of one kind of ratio, or of all its replicas, or of these systematic variations."""
        spec = self.get_ratio_spec(kind)
        shifts: Sequence[Shift] = self.shifts
        alternatives = [Alternative() if name is None else self.get_variation(name).alternative for name in variations]
        if replicas and self.uncertainty:
            alternatives = list(map(Alternative, range(self.n_replicas)))
            shifts = self.uncertainty.build_replicas([factor.stage for factor in spec.factors])
        elif replicas:
            self.require_replicas()
            alternatives = [Alternative(refits=stages) for stages in self.replicas]
        return Graph(self.stages, spec, self.schema.features, alternatives, shifts)

    def get_ratio_spec(self, kind: str, variation: str | None = None) -> RatioSpec:
        """Return the spec of `kind`, or raise `OptionError` if the model has no such kind or variation."""
        specs = self.ratio_specs if variation is None else self.get_variation(variation).ratio_specs
        if kind not in specs:
            raise OptionError(Option("kind"), f" must be one of {', '.join(map(repr, specs))}, got {kind!r}")
        return specs[kind]

    def choose_kind(self, kind: str | None) -> str:
        """Validate `kind`. It defaults to the card's kind, or else to the only kind of a one-stage model."""
        kind = self.metadata.card.kind if kind is None else kind
        if kind is None and self.n_z:
            choices = ", ".join(map(repr, self.ratio_specs))
            raise _KindRequiredError(
                Option("kind"), f" is required, since the wrong ratio would be a silent error: one of {choices}"
            )
        kind = "joint" if kind is None else kind
        self.get_ratio_spec(kind)
        return kind

    def choose_normalize(self, normalize: str | None) -> str | None:
        """Validate `normalize`, and resolve "auto" to the card's value: "source", "target" or None."""
        if normalize not in ("auto", "source", "target", None):
            raise OptionError(Option("normalize"), f" must be 'source', 'target', None or 'auto', got {normalize!r}")
        return self.metadata.card.normalize if normalize == "auto" else normalize

    def get_scale(self, kind: str, normalize: str | None = "auto", variation: str | None = None) -> float:
        """Return the constant that gives weights the yield of the source or the target, or 1 for `normalize=None`."""
        spec = self.get_ratio_spec(kind, variation)
        return {"source": spec.source_scale, "target": spec.target_scale, None: 1.0}[self.choose_normalize(normalize)]

    def compute_replica_scales(self, kind: str, normalize: str | None = "auto") -> Float64Array:
        """Return the constant of each replica."""
        scales = np.full(self.n_replicas, self.get_scale(kind, normalize))
        if self.uncertainty:
            scales *= self.uncertainty.compute_yield_factors(self.get_yield_error(kind, normalize))
        return scales

    def get_yield_error(self, kind: str, normalize: str | None = "auto") -> float:
        """Return the relative error of the constant, which is 0 unless it gives the target's yield.

        A custom kind has the error of the joint ratio.
        """
        if not self.uncertainty or self.choose_normalize(normalize) != "target":
            return 0.0
        errors = self.uncertainty.yield_errors
        return errors.get(self.metadata.get_base_kind(kind), errors["joint"])

    def get_features(self, kind: str) -> tuple[Feature, ...]:
        """Return the leading features that `kind` reads: z for the marginal ratio, and all for any other."""
        return self.schema.features[: self.n_z if self.metadata.get_base_kind(kind) == "marginal" else None]


class Prediction:
    """Rows that have been read and encoded for a model, for callers that need several results from them.

    Parameters
    ----------
    rows
        A result of `RatioModel.bind_rows`.
    prior
        The weight of each row before reweighting. None means 1.
    variation_priors
        By variation, a weight that replaces `prior`.
    kind, normalize, unknown
        As in `Reweighter.weights`.
    """

    def __init__(
        self,
        model: RatioModel,
        rows: Rows,
        prior: Weight = None,
        *,
        variation_priors: Mapping[str, Weight] | None = None,
        kind: str | None = None,
        normalize: str | None = "auto",
        unknown: UnknownPolicy = "error",
        n_jobs: int | None = None,
    ) -> None:
        self.model = model
        self.kind = model.choose_kind(kind)
        self.normalize = model.choose_normalize(normalize)
        self.n_jobs = n_jobs
        _check_unknown_option(unknown)
        self._is_strict = unknown == "error"
        self._feature_count = len(model.get_features(self.kind))
        self.table = open_table(rows, "rows", model.schema.names[: self._feature_count])
        if self.table.dataset is not None:
            model.schema.load_columns(self.table, self._feature_count, prior)
        self.prior = None if prior is None else read_weight(self.table, prior, "prior")
        variation_priors = variation_priors or {}
        self.table.load_columns([weight for weight in variation_priors.values() if isinstance(weight, str)])
        self.variation_priors: Mapping[str | None, FloatArray] = {
            name: read_weight(self.table, weight, f"the prior of {name}") for name, weight in variation_priors.items()
        }
        columns = model.schema.read_columns(self.table, self._feature_count)
        self.columns = model.schema.screen_pooled_rows(self.table, columns, self.prior, strict=self._is_strict)
        self.is_unknown: NDArray[np.bool_] | None = None
        """The mask of rows that have no learned ratio. `compute_ratios` sets it if there are any."""

    def compute_ratios(
        self, *, log: bool = False, replicas: bool = False, variations: VariationNames = ()
    ) -> Float64Array:
        """Return the capped ratio of each row, or its log. `replicas` or `variations` add an axis with one of each."""
        evaluate = partial(
            evaluate_ratios,
            self.model,
            self.kind,
            log=log,
            replicas=replicas,
            variations=variations,
            n_jobs=self.n_jobs,
        )
        try:
            return evaluate(self.columns)
        except ValueError:  # the core rejects unknown values as it reads them, which saves a separate pass
            self.is_unknown = self.model.schema.find_unknown_rows(self.columns, self._feature_count)
            if self.is_unknown is None:
                raise
        if self._is_strict:
            self._reject_unknown_rows(self.is_unknown)
        output_count = self.model.n_replicas if replicas else len(variations)
        shape = (self.table.n_rows, output_count) if output_count else (self.table.n_rows,)
        ratios = np.full(shape, 0.0 if log else 1.0, order="F")
        is_known = ~self.is_unknown
        if is_known.any():
            # A known row replaces the unknown ones, so that an error still names the right row number.
            known_index = np.argmax(is_known)
            columns = [np.where(is_known, column, column[known_index]) for column in to_column_list(self.columns)]
            ratios[is_known] = evaluate(columns)[is_known]
        return ratios

    def compute_weights(
        self, ratios: Float64Array, *, variation: str | None = None, out: Float64Array | None = None
    ) -> Float64Array:
        """Return prior * ratio * constant for a result of `compute_ratios`, or for its column of one `variation`."""
        return self.model.compute_weights(
            ratios,
            self.variation_priors.get(variation, self.prior),
            kind=self.kind,
            normalize=self.normalize,
            variation=variation,
            row_scales=self.row_scales,
            out=out,
        )

    @cached_property
    def row_scales(self) -> Float64Array | None:
        """The constants that distinguish training rows, which the nominal weights and all alternatives share."""
        return self.model.compute_row_scales(self.columns, self.kind, self.normalize, self.n_jobs)

    def warn_about_extrapolation(self) -> None:
        """Warn if too many rows of nonzero prior are outside the training range.

        The warning points to the user's call, which is three frames above this one.
        """
        row_count = self.table.n_rows
        if row_count < _MIN_OUTSIDE_EVENTS:
            return
        indices = subsample_rows(row_count, _MAX_CHECKED_ROWS)
        if self.prior is not None and not self.prior[indices].all():
            indices = np.arange(*indices.indices(row_count))[self.prior[indices] != 0]  # type: ignore[union-attr]
        columns = self.columns
        subsample = columns[indices] if isinstance(columns, np.ndarray) else [column[indices] for column in columns]
        row_count = get_shape(subsample)[0]
        outside_count = count_outside_rows(self.model, subsample, n_jobs=1)
        if outside_count < max(_MIN_OUTSIDE_EVENTS, _MIN_OUTSIDE_FRACTION * row_count):
            return
        fractions = compute_outside_fractions(self.model, subsample)
        if features := find_extrapolated_features(self.model, fractions, row_count):
            details = ", ".join(f"{fractions[f.name]:.1%} of the rows in {f.name!r}" for f in features[:3])
            warnings.warn(
                f"the ratio is extrapolated: {details} lie outside the training range; check the units and cuts, or "
                "train on rows that cover these values",
                ExtrapolationWarning,
                stacklevel=4,
            )

    def _reject_unknown_rows(self, is_unknown: NDArray[np.bool_]) -> None:
        is_rejected = is_unknown if self.prior is None else is_unknown & (self.prior != 0)
        if count := np.count_nonzero(is_rejected):
            reason = self.model.schema.describe_unknown(self.table, int(np.argmax(is_rejected)))
            total = f"; {count:,} rows have such values" if count > 1 else ""
            raise OptionError(f"{reason}{total}. No ratio was learned there: ", Option("unknown", "one"), " gives 1")


def _check_unknown_option(unknown: UnknownPolicy) -> None:
    if unknown not in ("error", "one"):
        raise OptionError(Option("unknown"), f" must be 'error' or 'one', got {unknown!r}")


# The cache is outside the models, so that they can be pickled and copied.
_compiled_ratios: WeakKeyDictionary[RatioModel, dict[Hashable, CompiledGraph]] = WeakKeyDictionary()


def compile_ratio(
    model: RatioModel, kind: str, *, replicas: bool = False, variations: VariationNames = ()
) -> CompiledGraph:
    """Compile and cache one kind of ratio. Raise `ValueError` if the model's nodes are inconsistent."""
    compiled = _compiled_ratios.setdefault(model, {})
    key = kind, replicas, *variations
    if key not in compiled:
        graph = model.build_graph(kind, replicas=replicas, variations=variations)
        compiled[key] = CompiledGraph(graph, model.get_ratio_spec(kind), model.schema, len(model.get_features(kind)))
    return compiled[key]


def evaluate_ratios(
    model: RatioModel,
    kind: str,
    columns: Columns,
    *,
    log: bool = False,
    replicas: bool = False,
    variations: VariationNames = (),
    n_jobs: int | None = None,
) -> Float64Array:
    """Return the capped ratio of each encoded row, or with `log` its log.

    `columns` has one entry per feature of the schema; those that `kind` does not need are not read. A value with no
    learned ratio raises `ValueError`. With `replicas` or `variations`, the result has a contiguous column for each.
    """
    ratios = compile_ratio(model, kind, replicas=replicas, variations=variations).evaluate_rows(columns, log, n_jobs)
    return ratios.T if replicas or variations else ratios.ravel()


evaluate_replicas = partial(evaluate_ratios, replicas=True)


def compute_deployed_logits(node: ModelNode, sample: Sample, n_jobs: int | None) -> Float64Array:
    """Return the logit of each row of an encoded sample, or 0 for a row with a value that has no learned ratio."""
    if sample.unknown_mask is None:
        return evaluate_logits(node, sample.columns, n_jobs=n_jobs)
    is_known = ~sample.unknown_mask
    logits = np.zeros(len(is_known))
    logits[is_known] = evaluate_logits(node, [column[is_known] for column in sample.columns], n_jobs=n_jobs)
    return logits


def inline_feature_definitions(model: RatioModel) -> RatioModel:
    """Name each defined feature by its expression, whose value the caller of an export must pass."""
    if not (definitions := model.metadata.card.define):
        return model
    features: list[Feature] = []
    for feature in model.schema.features:
        name = inline_definitions(str(feature.name), definitions)
        while any(name == other.name for other in features):  # the names of an export's inputs must be distinct
            name = f"({name})"
        features.append(replace(feature, name=name))
    return replace(model, schema=replace(model.schema, features=tuple(features)))


def require_same_definitions(stage1: RatioModel, source: Table) -> None:
    """Raise `ValueError` if a reused Stage 1 defines a feature differently from the fit on `source`."""
    source_definitions = source.dataset.define if source.dataset else {}
    merged = merge_definitions(stage1.metadata.card.define, source_definitions, source.has_column)
    for name in map(str, stage1.schema.names):
        expression = inline_definitions(name, merged)
        if expression != inline_definitions(name, source_definitions):
            raise ValueError(f"the given Stage 1 reads {name!r} as {expression!r}; give the source that definition too")


def is_outside_range(feature: Feature, column: FloatArray) -> NDArray[np.bool_]:
    """Return whether each value is outside the feature's training range."""
    values = feature.apply_rounding(column)
    return (values < feature.low) | (values > feature.high)


def count_outside_rows(model: RatioModel, columns: Columns, *, n_jobs: int | None = None) -> int:
    """Count the rows in which any feature is outside its training range. NaN does not count."""
    lows, highs, is_rounded = np.array([(f.low, f.high, f.rounding is not None) for f in model.schema.features]).T
    tolerance = 2 * TOLERANCE * is_rounded  # the columns are not rounded yet
    lows *= 1 - tolerance * np.sign(lows)
    highs *= 1 + tolerance * np.sign(highs)
    return core.count_outside(columns, lows, highs, get_thread_count(n_jobs, get_shape(columns)[0] * len(lows)))


def compute_outside_fractions(model: RatioModel, columns: Columns) -> dict[Name, float]:
    """Return the nonzero fractions of rows outside each feature's training range, in descending order."""
    pairs = zip(model.schema.features, to_column_list(columns), strict=False)
    fractions = [(feature.name, float(np.mean(is_outside_range(feature, column)))) for feature, column in pairs]
    return {name: fraction for name, fraction in sorted(fractions, key=lambda pair: -pair[1]) if fraction}


def find_extrapolated_features(model: RatioModel, fractions: Mapping[Name, float], row_count: int) -> list[Feature]:
    """Return the features whose outside fraction, among `row_count` rows, far exceeds that of new training rows."""
    if model.metadata.provenance is None:  # format 1 stored no sample sizes, so assume a small sample
        threshold = _FORMAT_1_OUTSIDE_FRACTION + _MIN_OUTSIDE_EVENTS / row_count
    else:
        training_rows = model.metadata.provenance.source.n_rows
        training_events = model.metadata.source_events or training_rows
        excess = _MIN_EXCESS_FACTOR * 2 + _MIN_OUTSIDE_EVENTS * training_rows / row_count
        threshold = max(_MIN_OUTSIDE_FRACTION, excess / training_events)
    features = {feature.name: feature for feature in model.schema.features}
    return [features[name] for name, fraction in fractions.items() if fraction >= threshold]
