"""`RatioClassifier`, the default learner, and the scikit-learn interface that `HistogramClassifier` inherits too."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from steelyard._support import progress
from steelyard.data.sample import read_weight
from steelyard.data.schema import Feature
from steelyard.data.table import Table
from steelyard.kernels.arrays import Float64Array, FloatArray, to_float_array
from steelyard.learners.ensemble.ensemble import cross_fit_ensemble
from steelyard.learners.hyperparameters import DEFAULT_EFFORT, FAST_EFFORT, Effort
from steelyard.learners.preprocessing import build_training_set
from steelyard.learners.protocol import ClassificationData, CrossFit, LearnerTags
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import ModelNode, Sum

_VALIDATION_OPTIONS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}


class BinaryClassifier(ClassifierMixin, BaseEstimator, ABC):
    """Input validation and predictions for a classifier that learns a log density ratio."""

    part_: ModelNode
    """The fitted logit."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the logit. A fit that fails or is interrupted leaves the estimator unchanged.

        Parameters
        ----------
        X
            Numbers of shape (rows, features). They may be NaN or infinite.
        y
            Each row's label, of exactly two classes.
        sample_weight
            Each row's weight. Weights may be negative, and must have a positive sum in each class.

        Returns
        -------
        Self
            The fitted classifier.
        """
        rows, labels = check_X_y(X, y, estimator=self, **_VALIDATION_OPTIONS)
        check_classification_targets(labels)
        classes, labels = np.unique(labels, return_inverse=True)
        if len(classes) != 2:
            raise ValueError(f"Only binary classification is supported; y has {len(classes)} class(es)")
        weight = read_weight(Table(rows, "X"), 1 if sample_weight is None else sample_weight, "sample_weight")
        totals = np.bincount(labels, weight)
        for label, total in zip(classes, totals, strict=True):
            if not total > 0:
                raise ValueError(f"sample_weight must sum to more than zero in class {label}, got {total:.6g}")

        nonzero = slice(None) if weight.all() else weight != 0
        log_ratio = self._fit_log_ratio(
            to_float_array(rows[nonzero], "X"), labels[nonzero].astype(np.float32), weight[nonzero]
        )
        validate_data(self, X, skip_check_array=True)  # sets `n_features_in_` and `feature_names_in_`
        self.classes_ = classes
        self.part_ = Sum((log_ratio,), (1.0,), float(np.log(totals[1] / totals[0])))
        return self

    @abstractmethod
    def _fit_log_ratio(self, X: FloatArray, y: NDArray[np.float32], weight: FloatArray) -> ModelNode:
        """Return the log density ratio of class 1 to class 0. No weight is zero."""

    def decision_function(self, X: ArrayLike) -> Float64Array:
        """Compute the log odds of `classes_[1]`.

        Parameters
        ----------
        X
            Numbers of shape (rows, features).

        Returns
        -------
        numpy.ndarray
            Each row's logit. If the classes had equal total weight, this is the log density ratio.
        """
        check_is_fitted(self, "part_")
        rows = to_float_array(validate_data(self, X, reset=False, **_VALIDATION_OPTIONS), "X")
        return evaluate_logits(self.part_, rows, n_jobs=getattr(self, "n_jobs", None))

    def predict_proba(self, X: ArrayLike) -> Float64Array:
        """Compute the probability of each class.

        Parameters
        ----------
        X
            Numbers of shape (rows, features).

        Returns
        -------
        numpy.ndarray
            Probabilities of shape (rows, 2), in the order of `classes_`.
        """
        logit = self.decision_function(X)
        return np.column_stack([expit(-logit), expit(logit)])

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the more probable class.

        Parameters
        ----------
        X
            Numbers of shape (rows, features).

        Returns
        -------
        numpy.ndarray
            An element of `classes_` for each row.
        """
        is_positive = self.decision_function(X) > 0
        return np.asarray(self.classes_[is_positive.astype(int)])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = True
        return tags


class RatioClassifier(BinaryClassifier):
    """A classifier whose logit is an accurate log density ratio, with no hyperparameter to tune.

    It blends a logistic model, a network, a model of product terms and boosted trees by their held-out logits,
    averages each over the folds, and shrinks toward a constant where the classes barely differ. It accepts NaN, heavy
    tails and negative weights.

    Parameters
    ----------
    effort
        "fast" fits only the logistic model and a shorter run of the trees.
    random_state
        Seeds the folds and the learners. Inside a reweighter, the reweighter's seed, folds and `n_jobs` are used.
    n_jobs
        The number of threads; by default, one per available core.
    verbose
        Whether to print progress to stderr. None prints it once a fit has taken ten seconds.

    Attributes
    ----------
    classes_
        The two labels, sorted.

    Examples
    --------
    The log ratio of N(1, 1) to N(0, 1) is x - 1/2.

    >>> import numpy as np
    >>> import steelyard as sy
    >>> y = np.repeat([0, 1], 2000)
    >>> X = np.random.default_rng(0).normal(y)[:, None]
    >>> classifier = sy.RatioClassifier("fast").fit(X, y)
    >>> np.allclose(classifier.decision_function([[0.0], [1.0]]), [-0.5, 0.5], atol=0.1)
    True
    """

    def __init__(
        self,
        effort: Literal["default", "fast"] = "default",
        *,
        random_state: Any = 0,
        n_jobs: int | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.effort = effort
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    @property
    def learner_tags(self) -> LearnerTags:
        return LearnerTags(soft_labels=True, averages_folds=True, effort=self.effort)

    def cross_fit(self, data: ClassificationData, seed: int, n_jobs: int | None) -> CrossFit:
        """Learn the log ratio on a reweighter's folds. See `Learner`."""
        return cross_fit_ensemble(data, effort=self._get_effort(), seed=seed, n_jobs=n_jobs)

    def _get_effort(self) -> Effort:
        if self.effort not in ("default", "fast"):
            raise ValueError(f"effort must be 'default' or 'fast', got {self.effort!r}")
        return FAST_EFFORT if self.effort == "fast" else DEFAULT_EFFORT

    def _fit_log_ratio(self, X: FloatArray, y: NDArray[np.float32], weight: FloatArray) -> ModelNode:
        sorted_rows = np.asfortranarray(X[np.argsort(y, kind="stable")])
        weights = weight[y == 0], weight[y == 1]
        features = tuple(map(Feature, range(X.shape[1])))
        training_set = build_training_set(
            sorted_rows, weights, features, random_state=self.random_state, n_jobs=self.n_jobs
        )
        with progress.print_progress(self.verbose):
            return training_set.fit_ratio("ratio", self, len(features)).part


class DriftClassifier(RatioClassifier):
    """Learns the drift of z. It omits the network, which takes most of the time and does not reduce that drift."""

    @property
    def name(self) -> str:
        return "RatioClassifier"

    def _get_effort(self) -> Effort:
        return replace(super()._get_effort(), has_network=False)
