"""The methods that both reweighters share: ratios, weights, variants, reports, files and exports."""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from inspect import signature
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from steelyard.data.event_ids import EventId
from steelyard.data.names import Name
from steelyard.data.sample import Names, Weight
from steelyard.data.schema import MissingValues
from steelyard.data.table import Rows
from steelyard.diagnostics.checks.variables import Bins
from steelyard.diagnostics.measurements import RatioPanel
from steelyard.diagnostics.model_report import build_model_report
from steelyard.diagnostics.report import ClosureReport
from steelyard.diagnostics.report_input import ReportOptions
from steelyard.kernels.arrays import Float64Array
from steelyard.kernels.histograms import Variance
from steelyard.learners.preprocessing import DEFAULT_FOLDS
from steelyard.model.export.plan import Exported
from steelyard.model.metadata import CardNotes, ClippingStats
from steelyard.model.predict import Prediction, RatioModel, UnknownPolicy, inline_feature_definitions
from steelyard.model.serialization import save_model
from steelyard.reweighting.config import DEFAULT_SUBSAMPLE_SIZE, FitConfig, MaxRatio
from steelyard.reweighting.constraints import BalanceOption
from steelyard.reweighting.pipeline import FitResult
from steelyard.reweighting.summary import FitSummary
from steelyard.reweighting.training_record import TrainingRecord
from steelyard.reweighting.variants import StageOptions, add_variant
from steelyard.uncertainty.templates import Templates, make_templates

if TYPE_CHECKING:
    from steelyard.apply.run import ApplyResult  # quoted below, or `inspect.signature` would raise NameError

type Normalize = Literal["auto", "source", "target"] | None

_DEFAULT_STAGE_OPTIONS = StageOptions()
_READING_FIELDS = ("weights", "cuts", "na", "objects", "define", "target_define", "object_cut")


@dataclass(repr=False, eq=False, kw_only=True)
class BaseReweighter(BaseEstimator):
    """The base class of `Reweighter` and `ConditionalReweighter`. `Reweighter` describes its parameters."""

    balance: BalanceOption = "auto"
    max_ratio: MaxRatio = "auto"
    yields: Literal["weights", "rows"] = "weights"
    missing: MissingValues = None
    n_replicas: int | Literal["auto"] = "auto"
    event_id: EventId = None
    n_folds: int = DEFAULT_FOLDS
    calibrate: bool = True
    subsample_size: int = DEFAULT_SUBSAMPLE_SIZE
    random_state: Any = 0
    n_jobs: int | None = None
    verbose: bool | None = None

    model_: RatioModel = field(init=False)
    training_: TrainingRecord | None = field(init=False)
    fit_summary_: FitSummary = field(init=False)

    @classmethod
    def from_model(cls, model: RatioModel, training: TrainingRecord | None = None) -> Self:
        """Return a fitted estimator for `model`, with the parameters of its fit except the classifiers."""
        stored = {"z": list(model.schema.names[: model.n_z]), **model.metadata.parameters}
        reweighter = cls(**{name: stored[name] for name in signature(cls).parameters if name in stored})
        reweighter.model_, reweighter.training_ = model, training
        return reweighter

    def ratio(
        self, rows: Rows, *, kind: str | None = None, variation: str | None = None, unknown: UnknownPolicy = "error"
    ) -> Float64Array:
        """Compute the density ratio of the target to the source, capped and not normalized.

        A ratio depends on the row alone, and not on the batch, its order or the thread count.

        Parameters
        ----------
        rows : table or Dataset
            Any supported table that has the features. Dask input gives a lazy result.
        kind : str, optional
            "joint", "marginal", "conditional" or the name of a variant. A two-stage model requires it, unless its card
            set one.
        variation : str, optional
            One of `variation_names_`; by default, the nominal ratio.
        unknown : {"error", "one"}, default="error"
            Whether a value with no learned ratio raises `ValueError`, or gives its row a ratio of 1.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return self._model.predict(
            rows, output="ratio", kind=kind, variation=variation, unknown=unknown, n_jobs=self.n_jobs
        )

    def log_ratio(
        self, rows: Rows, *, kind: str | None = None, variation: str | None = None, unknown: UnknownPolicy = "error"
    ) -> Float64Array:
        """Compute the natural logarithm of `ratio`.

        Parameters
        ----------
        rows, kind, variation, unknown
            As in `ratio`.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return self._model.predict(
            rows, output="log_ratio", kind=kind, variation=variation, unknown=unknown, n_jobs=self.n_jobs
        )

    def weights(
        self,
        rows: Rows,
        prior: Weight = None,
        normalize: Normalize = "auto",
        *,
        kind: str | None = None,
        variation: str | None = None,
        unknown: UnknownPolicy = "error",
    ) -> Float64Array:
        """Compute the deployed model's weights: prior * ratio * a constant that the fit determined.

        A weight depends on the row and the model alone, so the order, the batch and the interface change no bit.
        A training row takes the further constant `seen_scale`. `source_weights` has the cross-fitted weights of those.

        Parameters
        ----------
        rows, kind, variation, unknown
            As in `ratio`.
        prior : array, str or float, optional
            The input weights: an array, a column, an expression or a number. After a fit with source weights, a table
            requires it, and a dataset without `weight` takes that of the fit; 1 means unweighted. A dataset's scale
            multiplies any prior except an array. A variation's `source_weight` replaces the fit's weight, but never a
            prior that you pass.
        normalize : {"auto", "source", "target"} or None, default="auto"
            The constant preserves the training source's yield, gives the target's yield, or is 1. "auto" is "source",
            unless the model's card set another value.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return self._model.predict(
            rows, prior, kind=kind, variation=variation, normalize=normalize, unknown=unknown, n_jobs=self.n_jobs
        )

    def replica_ratios(self, rows: Rows, *, kind: str | None = None, unknown: UnknownPolicy = "error") -> Float64Array:
        """Compute the ratios of each replica. Their standard deviation is the statistical error of the fit.

        Parameters
        ----------
        rows, kind, unknown
            As in `ratio`.

        Returns
        -------
        ndarray of shape (n_rows, n_replicas)
        """
        return self._model.predict(rows, output="ratio", replicas=True, kind=kind, unknown=unknown, n_jobs=self.n_jobs)

    def replica_weights(
        self,
        rows: Rows,
        prior: Weight = None,
        normalize: Normalize = "auto",
        *,
        kind: str | None = None,
        unknown: UnknownPolicy = "error",
    ) -> Float64Array:
        """Compute the weights of each replica. With `normalize="target"`, they include the yield's counting error.

        Parameters
        ----------
        rows, prior, normalize, kind, unknown
            As in `weights`.

        Returns
        -------
        ndarray of shape (n_rows, n_replicas)
        """
        return self._model.predict(
            rows, prior, replicas=True, kind=kind, normalize=normalize, unknown=unknown, n_jobs=self.n_jobs
        )

    def templates(
        self,
        rows: Rows,
        column: Any,
        bins: Any,
        *,
        prior: Weight = None,
        normalize: Normalize = "auto",
        kind: str | None = None,
        unknown: UnknownPolicy = "error",
    ) -> Templates:
        """Fill a histogram with `weights`, and compute its statistical and systematic variations for a template fit.

        Parameters
        ----------
        rows, prior, normalize, kind, unknown
            As in `weights`.
        column : str or array
            The variable: a name, an expression or one value for each row.
        bins : int, sequence or None
            A number of equal bins, or their edges. For a categorical column, the categories, or None for all of them.

        Returns
        -------
        Templates
        """
        model = self._model
        names = [feature.name for feature in model.get_features(model.choose_kind(kind))]
        rows = model.bind_rows(rows, names, select_objects=True)
        prediction = Prediction(
            model,
            rows,
            model.choose_weight(rows, prior),
            variation_priors=model.choose_variation_priors(rows, prior),
            kind=kind,
            normalize=normalize,
            unknown=unknown,
            n_jobs=self.n_jobs,
        )
        return make_templates(prediction, column, bins)

    def source_ratio(self, *, kind: str | None = None) -> Float64Array:
        """Return the out-of-fold, balanced ratio of each row of the training source, in input order.

        Parameters
        ----------
        kind : str, optional
            As in `ratio`.

        Returns
        -------
        ndarray of shape (n_source_rows,)
        """
        kind = self._model.choose_kind(kind)
        ratio, _ = self._record.compute_population_ratios(self._model, kind)
        return ratio

    def source_weights(self, *, kind: str | None = None, normalize: Normalize = "auto") -> Float64Array:
        """Return the weights of the training source. Unlike `weights`, they are cross-fitted and exact in yield.

        Parameters
        ----------
        kind, normalize
            As in `weights`.

        Returns
        -------
        ndarray of shape (n_source_rows,)
        """
        model = self._model
        kind = model.choose_kind(kind)
        scale = self._record.compute_scale(model, kind, normalize)
        ratio, prior = self._record.compute_population_ratios(model, kind)
        return model.compute_weights(ratio, prior, scale=scale, out=ratio)

    @property
    def variation_names_(self) -> tuple[str, ...]:
        """The names of the fit's systematic variations."""
        return tuple(self._model.variations)

    @property
    def capped_(self) -> dict[str, ClippingStats]:
        """By kind, what the cap removed from the training source."""
        return dict(self._model.metadata.capped)

    def with_stages(
        self,
        kind: str,
        *,
        name: str | None = None,
        stage1: StageOptions = _DEFAULT_STAGE_OPTIONS,
        stage2: StageOptions = _DEFAULT_STAGE_OPTIONS,
    ) -> Self:
        """Return a copy that has a variant of one kind of ratio.

        No stage is trained again, but the cap and the constants of `weights` are recomputed. A variant that changes
        the ratio is not balanced, since that would undo the change.

        Parameters
        ----------
        kind : str
            The kind to vary. "custom" is the product of the stages, each in the mode of its options.
        name : str, optional
            The variant's name. By default the variant replaces `kind`.
        stage1, stage2 : StageOptions
            The options of each stage. A one-stage model takes `stage2`.

        Returns
        -------
        Reweighter or ConditionalReweighter
        """
        result = copy(self)
        result.model_, result.training_ = add_variant(
            self._model, self._record, kind, name or kind, stage1, stage2, self.max_ratio, self.n_jobs
        )
        return result

    def with_card(self, card: CardNotes) -> Self:
        """Return a copy whose model stores `card`, also when it is saved.

        Parameters
        ----------
        card : CardNotes
            Its `kind` and `normalize` become the defaults of every call. The options with which the fit read its
            samples, such as `define`, are kept unless `card` sets them.

        Returns
        -------
        Reweighter or ConditionalReweighter
        """
        model = self._model
        if card.kind is not None:
            model.get_ratio_spec(card.kind)  # raises for an unknown kind
        reading_options = {name: getattr(card, name) or getattr(model.metadata.card, name) for name in _READING_FIELDS}
        result = copy(self)
        result.model_ = replace(model, metadata=replace(model.metadata, card=replace(card, **reading_options)))
        return result

    def report(
        self,
        source: Rows,
        target: Rows,
        *,
        source_weight: Weight = None,
        target_weight: Weight = None,
        kind: str | None = None,
        variation: str | None = None,
        judge_as: str | None = None,
        spectators: Names | None = None,
        missing: MissingValues = None,
        bins: Bins = None,
        variance: Variance = "both",
        max_ks: float = 0.02,
        max_auc: float = 0.55,
        labels: Mapping[Name, str] | None = None,
        units: Mapping[Name, str] | None = None,
        ratio_panel: RatioPanel = "source/target",
        record: Mapping[str, str] | None = None,
        n_jobs: int | None = None,
    ) -> ClosureReport:
        """Test the closure of the weights on two samples. Training rows get their out-of-fold ratios, in any order.

        Parameters
        ----------
        source, target, source_weight, target_weight
            The samples and their weights, as in `fit`.
        kind
            The kind of ratio that you apply. The default is the card's, or else "joint". A marginal ratio is tested
            on z alone. For a conditional ratio, a new fit first matches z to this target, so it can be tested in a
            region with other z spectra.
        variation
            One of `variation_names_`, whose weights are then tested. Pass that variation's own samples and weights.
        judge_as
            For a custom kind, which of the three kinds it is tested as. The default is its base kind, or else "joint".
        spectators, missing, bins, variance, max_ks, max_auc, labels, units, ratio_panel, record, n_jobs
            As in `closure`. `missing` and `n_jobs` default to the reweighter's.

        Returns
        -------
        ClosureReport
            The verdict, the findings and all measurements.
        """
        n_jobs = self.n_jobs if n_jobs is None else n_jobs
        return build_model_report(
            self._model,
            self.training_,
            source,
            target,
            source_weight=source_weight,
            target_weight=target_weight,
            kind=kind,
            variation=variation,
            judge_as=judge_as,
            spectators=spectators,
            missing=self.missing if missing is None else missing,
            options=ReportOptions(bins, variance, max_ks, max_auc, labels, units, ratio_panel, record, n_jobs),
        )

    def apply(self, files: Any, out: str | PathLike[str], **options: Any) -> "ApplyResult":  # noqa: UP037
        """Write the ratio and the weight of each row of files of any size, as `steelyard apply` does.

        Parameters
        ----------
        files : Dataset, path or list of them
            The input, which is read batch by batch.
        out : path
            The output file, or a pattern with `{stem}` for one output for each input.
        **options
            `kind`, `prior`, `normalize`, `unknown`, `replicas`, `cut`, `keep`, `objects`, `all_objects`,
            `object_combination`, `define`, `tree`, `friend_files`, `friend_tree`, `csv`, `overwrite`, `n_jobs` and
            `scheduler`.

        Returns
        -------
        object
            A summary of what was written.
        """
        from steelyard.apply.run import apply_model  # PyArrow is slow to import

        return apply_model(self._model, files, out, **{"n_jobs": self.n_jobs, **options})

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to a file that holds data only, for `steelyard.load`.

        Parameters
        ----------
        path : path
            The file to write or replace.
        """
        save_model(self._model, path)

    def to_cpp(self, path: str | PathLike[str], *, kind: str | None = None, replicas: bool = False) -> Exported:
        """Export the ratio and its variations as one C++17 header.

        Parameters
        ----------
        path : path
            The header. met.hpp defines `double met::ratio(...)`, with one argument for each feature, and
            `met_weight(...)`, which includes the constant and also takes vectors such as `RVec`.
        kind : str, optional
            As in `ratio`.
        replicas : bool, default=False
            Export the replicas' ratios too.

        Returns
        -------
        Exported
            It prints how to call the file.
        """
        from steelyard.model.export.cpp import export_cpp

        model = inline_feature_definitions(self._model)
        return export_cpp(model, model.choose_kind(kind), path, replicas=replicas)

    def to_correctionlib(
        self,
        path: str | PathLike[str],
        *,
        kind: str | None = None,
        name: str = "ratio",
        reader_version: str | None = None,
        max_error: float = 0.05,
    ) -> Exported:
        """Export the ratio and its systematics for correctionlib, and verify them with its evaluator.

        Parameters
        ----------
        path : path
            The JSON file.
        kind : str, optional
            As in `ratio`.
        name : str, default="ratio"
            The name of the correction, which has one input for each feature. The correction NAME_systematics has a
            further first input: "nominal", "up", "down", or the name of a variation.
        reader_version : str, optional
            The oldest correctionlib that must load the file, from "2.2" on. By default, the file has the most accurate
            form, which may need 2.9.
        max_error : float, default=0.05
            The largest acceptable rms error of the log ratio, as a fraction of its standard deviation.

        Returns
        -------
        Exported
            It prints how to call the file, and the error of an approximation.
        """
        from steelyard.model.export.correctionlib import export_correctionlib  # an optional dependency

        model = inline_feature_definitions(self._model)
        result = export_correctionlib(
            model, model.choose_kind(kind), path, name=name, reader_version=reader_version, max_error=max_error
        )
        if result.error:  # an approximation must be reported even if the caller ignores the result
            logging.getLogger("steelyard").warning("%s", result)
        return result

    def to_onnx(
        self,
        path: str | PathLike[str],
        *,
        kind: str | None = None,
        dtype: DTypeLike = np.float64,
        text: Literal["strings", "codes"] = "strings",
    ) -> Exported:
        """Export the ratio and its variations as one ONNX graph, and verify it with onnxruntime.

        Parameters
        ----------
        path : path
            The ONNX file.
        kind : str, optional
            As in `ratio`.
        dtype : {float64, float32}, default=float64
            The type of the graph's numeric input and of its output.
        text : {"strings", "codes"}, default="strings"
            Whether the graph takes categorical features as strings or as numeric codes.

        Returns
        -------
        Exported
            It prints how to call the file.
        """
        from steelyard.model.export.onnx import export_onnx  # an optional dependency

        model = inline_feature_definitions(self._model)
        return export_onnx(model, model.choose_kind(kind), path, dtype=dtype, text=text)

    @property
    def _model(self) -> RatioModel:
        if not hasattr(self, "model_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit(source, target) first")
        return self.model_

    @property
    def _record(self) -> TrainingRecord:
        if self.training_ is None:
            raise ValueError("a loaded model has no out-of-fold ratios, since its file stores no per-row results")
        return self.training_

    def _make_config(self) -> FitConfig:
        return FitConfig.from_parameters(self.get_params(deep=False))

    def _store_result(self, result: FitResult) -> Self:
        self.model_, self.training_, self.fit_summary_ = result.model, result.record, result.summary
        return self
