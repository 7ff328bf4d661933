"""Reweighting in one stage, and in two stages after M. Mieskolainen's notes in icenet (2025)."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any, Literal, Self

from steelyard._support import progress
from steelyard.data.names import Name
from steelyard.data.sample import Names, Weight
from steelyard.data.schema import Schema
from steelyard.data.table import Rows
from steelyard.estimators.base import BaseReweighter
from steelyard.model.nodes import Factor
from steelyard.model.serialization import load_model
from steelyard.reweighting.config import check_integer, to_learner
from steelyard.reweighting.pipeline import start_fit
from steelyard.reweighting.variants import extract_stage1, reuse_as_stage1
from steelyard.reweighting.varied_samples import Variation

_STAGE1, _STAGE2 = Factor("stage1"), Factor("stage2")
_INVERSE_STAGE1, _INVERSE_DRIFT = Factor("stage1", "inverse-LR"), Factor("drift", "inverse-LR")
_FACTORS_BY_STRATEGY = {
    "amortized": {"joint": (_STAGE1, _STAGE2), "conditional": (_STAGE2,)},
    "non-amortized": {"joint": (_STAGE2,), "conditional": (_STAGE2, _INVERSE_STAGE1)},
}


@dataclass(repr=False, eq=False)
class Reweighter(BaseReweighter):
    """Learn the density ratio of a target sample to a source sample from a classifier's odds.

    Parameters
    ----------
    features : str, int or list of them, optional
        Column names, expressions, or column indices of an array. By default, every source column except the weights
        and `event_id`.
    classifier : estimator, optional
        Any scikit-learn classifier or pipeline, cloned before use; by default a `RatioClassifier`. It receives
        categorical columns one-hot encoded, unless it has a `ColumnTransformer`, which receives them in a pandas frame.
    balance : {"auto", "means"}, list or None, default="auto"
        "auto" removes the imbalance of each feature's mean, or of its category fractions, as far as it exceeds noise.
        "means" makes `source_weights` match those exactly. A list names columns or expressions to match exactly
        instead, or in addition if it includes "means". Unless it is None, the default classifier's deployed model is
        approximately balanced too.
    max_ratio : float, "auto" or None, default="auto"
        The cap on the ratio. "auto" is the square root of the source's effective size, or more if the rows that this
        would clip have small priors. None disables the cap. Balancing may exceed the automatic cap, but not a number.
    yields : {"weights", "rows"}, default="weights"
        Whether a sample's yield, for the constant of `weights`, is the sum of its weights or its row count.
    missing : float, list or dict, optional
        Numbers that denote a missing value, such as -999: for all columns, or by column.
    n_replicas : int or "auto", default="auto"
        The number of draws from the fit's statistical uncertainty. "auto" is 36, and 0 skips the uncertainty.
    event_id : str, int or list of them, optional
        A column of both samples. Rows with equal values stay in one fold and vary together. By default, duplicate rows
        and rows that have continuous values in common form one event.
    n_folds : int, default=4
        The number of cross-fitting folds.
    calibrate : bool, default=True
        Fit a temperature and an offset to a user's classifier, if that significantly lowers its held-out loss.
    subsample_size : int, default=1_500_000
        A `Dataset` or a Dask frame of more than twice as many rows is read in batches, and the classifier trains on a
        weighted subsample of about this size. It is lowered if necessary, to at most 60 million cells.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the folds, the replicas, and any classifier that has no seed.
    n_jobs : int, optional
        The number of parallel fits, and of threads for applying; by default, one for each available core.
    verbose : bool, optional
        Print progress to stderr: always, never, or by default once a fit has taken ten seconds.

    Attributes
    ----------
    model_ : RatioModel
        The deployed model.
    training_ : TrainingRecord or None
        The out-of-fold results of the training source. None in a loaded model.
    fit_summary_ : FitSummary
        The summary of the fit. A loaded model has none.

    Examples
    --------
    >>> import numpy as np
    >>> import steelyard as sy
    >>> rng = np.random.default_rng(0)
    >>> source, target = {"x": rng.normal(0.0, 1, 4000)}, {"x": rng.normal(0.5, 1, 4000)}
    >>> reweighter = sy.Reweighter(classifier=sy.RatioClassifier("fast")).fit(source, target)
    >>> round(float(np.average(source["x"], weights=reweighter.source_weights())), 1)
    0.5
    """

    features: Names | None = None
    _: KW_ONLY
    classifier: Any = None

    def fit(
        self,
        source: Rows,
        target: Rows,
        *,
        source_weight: Weight = None,
        target_weight: Weight = None,
        variations: Mapping[str, Variation] | None = None,
    ) -> Self:
        """Learn the ratio.

        Parameters
        ----------
        source : table or Dataset
            The sample to reweight.
        target : table, Dataset, Totals, Margins or histogram
            The sample to match. The ratio to totals, margins or a histogram is solved for, without a classifier.
        source_weight, target_weight : array, str or float, optional
            Each sample's weights: an array, a column, an expression or a number. They may be negative.
        variations : dict of str to Variation, optional
            Systematic variations, which are solved from the nominal fit. Two names that end in `_up` and `_down` are
            one nuisance parameter.

        Returns
        -------
        Reweighter
            This estimator.
        """
        learner = to_learner(self.classifier, calibrate=self.calibrate)
        with progress.print_progress(self.verbose):
            fit = start_fit(self._make_config(), (source, target), (source_weight, target_weight), variations)
            stages = {"joint": fit.learn_ratio("ratio", learner)}
            return self._store_result(fit.build_result(stages, {"joint": [Factor("joint")]}))


@dataclass(repr=False, eq=False)
class ConditionalReweighter(BaseReweighter):
    """Learn three ratios of a target to a source, for features that are split into z and x.

        marginal = p1(z) / p0(z)      conditional = p1(x|z) / p0(x|z)      joint = marginal * conditional

    The conditional ratio transfers to another sample: it corrects x given z, and preserves the distribution of z.
    All parameters of `Reweighter` apply too, except `features` and `classifier`.

    Parameters
    ----------
    z : str, int or list of them
        The conditioning features.
    x : str, int or list of them, optional
        The other features. By default, every other source column except the weights and `event_id`.
    strategy : {"amortized", "non-amortized"}, default="amortized"
        "amortized" (Type I) trains Stage 2 on the source weighted by Stage 1, so it learns the conditional ratio.
        "non-amortized" (Type II) trains it on the unchanged source, so it learns the joint ratio.
    stage1, stage2 : estimator, optional
        The classifiers, as in `Reweighter`. Stage 1 reads z, and Stage 2 reads z and then x.
    stage1_rows : int, optional
        Train Stage 1 on a random subset of at most this many rows of both samples together.
    preserve_z : bool, default=True
        Divide the conditional ratio by its mean at each z, so that it does not change the distribution of z.

    Examples
    --------
    >>> import numpy as np
    >>> import steelyard as sy
    >>> from sklearn.linear_model import LogisticRegression
    >>> rng = np.random.default_rng(0)
    >>> source = {"z": rng.normal(1.0, 1, 4000), "x": rng.normal(0.0, 1, 4000)}
    >>> target = {"z": rng.normal(1.3, 1, 4000), "x": rng.normal(0.5, 1, 4000)}
    >>> linear = LogisticRegression()
    >>> reweighter = sy.ConditionalReweighter("z", stage1=linear, stage2=linear).fit(source, target)
    >>> weights = reweighter.source_weights(kind="conditional")
    >>> [round(float(np.average(source[name], weights=weights)), 1) for name in ("z", "x")]
    [1.0, 0.5]
    """

    z: Names
    x: Names | None = None
    _: KW_ONLY
    strategy: Literal["amortized", "non-amortized"] = "amortized"
    stage1: Any = None
    stage2: Any = None
    stage1_rows: int | None = None
    preserve_z: bool = True

    def fit(
        self,
        source: Rows,
        target: Rows,
        *,
        source_weight: Weight = None,
        target_weight: Weight = None,
        variations: Mapping[str, Variation] | None = None,
        marginal: Reweighter | None = None,
    ) -> Self:
        """Learn the ratios.

        Parameters
        ----------
        source, target, source_weight, target_weight, variations
            As in `Reweighter.fit`.
        marginal : Reweighter, optional
            A reweighter that was fitted on z, to reuse as Stage 1. Replicas do not vary it.

        Returns
        -------
        ConditionalReweighter
            This estimator.
        """
        config, kinds = self._make_config(), self._define_kinds()
        max_rows = None if self.stage1_rows is None else check_integer(self.stage1_rows, "stage1_rows", 2)
        learners = {name: to_learner(value, calibrate=self.calibrate) for name, value in config.classifiers.items()}
        reused = None if marginal is None else _get_stage1_schema(marginal, config.z)
        with progress.print_progress(self.verbose):
            fit = start_fit(config, (source, target), (source_weight, target_weight), variations, reused)

            # Stage 1 learns p1(z) / p0(z).
            if marginal is None:
                stage1 = fit.learn_ratio("stage 1", learners["stage1"], fit.n_z, max_rows=max_rows)
            else:
                stage1 = reuse_as_stage1(marginal.model_, marginal.training_, fit.samples[0])

            # On the source weighted by that ratio, out of fold, Stage 2 learns p1(x|z) / p0(x|z).
            # On the unchanged source, Stage 2 learns p1(x, z) / p0(x, z).
            weighted_by = stage1 if self.strategy == "amortized" else None
            stages = {"stage1": stage1, "stage2": fit.learn_ratio("stage 2", learners["stage2"], stage1=weighted_by)}

            # The conditional ratio preserves z only if its mean over the source is 1 at every z. That mean, the drift,
            # is therefore learned too, and divided out.
            if self.preserve_z:
                stages |= fit.learn_drift(stages, learners, _FACTORS_BY_STRATEGY[self.strategy]["conditional"])

            # Each kind is capped and balanced, and gets its constants, its uncertainty and its variations.
            return self._store_result(fit.build_result(stages, kinds))

    def marginal_model(self) -> Reweighter:
        """Return Stage 1 as a separate estimator, to save or to pass to a later `fit` as `marginal`.

        Returns
        -------
        Reweighter
            A fitted reweighter whose features are z.
        """
        return Reweighter.from_model(*extract_stage1(self._model, self.training_))

    def _define_kinds(self) -> dict[str, tuple[Factor, ...]]:
        """Return the factors of each kind of ratio."""
        if self.strategy not in tuple(_FACTORS_BY_STRATEGY):
            raise ValueError(f"strategy must be 'amortized' or 'non-amortized', got {self.strategy!r}")
        drift = (_INVERSE_DRIFT,) if self.preserve_z else ()
        kinds = {kind: factors + drift for kind, factors in _FACTORS_BY_STRATEGY[self.strategy].items()}
        return kinds | {"marginal": (_STAGE1,)}


def load(path: str | PathLike[str]) -> Reweighter | ConditionalReweighter:
    """Read a model file that `save` wrote. The file holds data only, so loading runs no code.

    Parameters
    ----------
    path : path
        The model file, of this or any earlier release.

    Returns
    -------
    Reweighter or ConditionalReweighter
        A fitted estimator without `training_` and `fit_summary_`.
    """
    model = load_model(path)
    return ConditionalReweighter.from_model(model) if model.n_z else Reweighter.from_model(model)


def _get_stage1_schema(marginal: Reweighter, z: tuple[Name, ...]) -> Schema:
    if not isinstance(marginal, Reweighter) or not hasattr(marginal, "model_"):
        raise TypeError(f"marginal must be a fitted Reweighter, got {marginal!r}")
    if marginal.model_.schema.names != z:
        raise ValueError(f"marginal must be fitted on z = {list(z)}, got {list(marginal.model_.schema.names)}")
    return marginal.model_.schema
