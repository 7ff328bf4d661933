"""Solve for the exponential tilts that give the balance constraints their target means.

A classifier is tuned for the ratio at each row, so it shrinks the ratio and leaves weighted means biased. The joint and
the marginal kind are therefore tilted to the target's means, and the conditional kind to the source's own means of z.
`balance_kinds` tilts the training source's out-of-fold ratios, and `tilt_stages` the deployed model.

An outcome is rarely linear in the features, and its nonlinear part carries the full noise of the weights. So the tilt
also matches the ramp terms approximately, which form a piecewise-linear basis.

With `balance="auto"`, each term has a tolerance proportional to the standard error of its imbalance, and the tilt is
the smallest that meets every tolerance. A classifier shrinks only a shift that exists, so the tolerance is tight where
the unweighted samples differ significantly. Elsewhere it widens with the number of terms, so that few exceed it under
the null hypothesis. Any other `balance` is exact.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, groupby

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from steelyard._support.jobs import limit_blas_threads
from steelyard.data.sample import Sample
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array
from steelyard.kernels.losses import TiltedRows, TiltSums, TiltTerm
from steelyard.kernels.weights import summarize
from steelyard.learners.entropy_balancing import find_indicators, refine_tilt, solve_tilt, solve_tilt_within_tolerance
from steelyard.model.graph import evaluate_logits
from steelyard.model.metadata import Balance
from steelyard.model.nodes import Curve, Curves, ModelNode, Polynomial, RatioSpec, Sum
from steelyard.reweighting.constraints import (
    BalanceConstraints,
    TermErrors,
    compute_prior_scale,
    find_ramps,
    measure_subsample,
)
from steelyard.reweighting.training_record import compute_uncapped_ratio

STAGE_KINDS = {"joint": "joint", "stage1": "marginal", "stage2": "joint", "drift": "conditional"}
"""The kind that the tilt of each deployed stage balances, in the order in which the tilts are solved."""

# Of the effective size. Poor overlap often costs four fifths of it; below a tenth, too few rows remain.
_MIN_SIZE_FRACTION = 0.1
_MIN_EFFECTIVE_ROWS = 10  # unless that is over half of the size before the tilt
# In standard deviations. Moving a mean by d of them leaves at most 1 / (1 + d^2) of the effective size.
_MAX_FEASIBLE_SHIFT = (1 / _MIN_SIZE_FRACTION - 1) ** 0.5
_MAX_OUTLIER_SHIFT = 0.1  # standard deviations by which the source may be moved to match outliers of the target
_MAX_MATCHED_SMD = 0.01  # the standardized mean difference up to which a term is reported as matched
_MAX_REPORTED_SMD = 100.0  # between two constants it is infinite
_EMPTY_CATEGORY_FLOOR = 1e-3  # the retained fraction of a category that the target lacks; no finite tilt gives 0
_MIN_RAMP_SIZE_FRACTION = 0.5  # ramps are dropped if they would leave less of the effective size
_MIN_VARIANCE = 1e-12  # relative to a term's mean square; a smaller variance is rounding error
_RAMP_RIDGE = 20.0  # in effective rows, so the ramps of a small sample are left almost unchanged
_RIDGE = 0.5  # the same for any other term, which bounds the coefficient of a rare category

# The remaining constants apply to `balance="auto"`.
_FALSE_ALARM_RATE = 0.05  # the probability of any tilt if no term is shifted
_MAX_SMD = 0.08  # 0.1 is the customary limit of a standardized mean difference
_MIN_LIMIT_SIGMAS = 0.8  # standard errors of the target's mean: no limit requires more precision than the target has
_MAX_LIMIT_COST = 0.05  # the fraction of the effective size that limits may cost on terms that are not shifted
_MAX_COST = 0.09  # the fraction of the effective size that balancing may cost, unless the limits cost more
_PAIRED_SIGMAS = 0.25  # the tolerance of a mean that is the source's own, and so has no sampling error
_RAMP_SIGMAS = 1.0
_BISECTION_STEPS = 5
# The tail of the deployed ratio starts at the source's effective size to this power, and at least at the minimum.
_TAIL_RATIO_POWER = 0.25
_MIN_TAIL_RATIO = 5.0
_TAIL_SIGMAS = 3.0  # of the source's deficit in that tail, beyond which the tail is not balanced


@dataclass(frozen=True)
class _TolerancePolicy:
    """Tighter values lower the error of a weighted mean, and raise the error of each row's ratio."""

    shifted_sigmas: float
    """The tolerance of a shifted term, in standard errors."""
    shifted_limit: float
    """The maximum imbalance of a shifted term, in standard deviations, whatever its removal costs."""
    null_term_count: float
    """The expected number of other terms that exceed their tolerance under the null hypothesis."""


_SOURCE_POLICY = _TolerancePolicy(shifted_sigmas=0.5, shifted_limit=0.05, null_term_count=10)
_DEPLOYED_POLICY = _TolerancePolicy(shifted_sigmas=1.25, shifted_limit=_MAX_SMD, null_term_count=0.5)


def balance_kinds(
    constraints: BalanceConstraints,
    rows: Mapping[str, TiltedRows],
    sums: Mapping[str, TiltSums],
    cap_shifts: Mapping[str, Float64Array],
    *,
    is_subsample: bool,
) -> tuple[dict[str, Float64Array], dict[str, Balance]]:
    """Return, by kind, the coefficients of the constant and of every term, and a summary of the resulting balance.

    Parameters
    ----------
    rows
        By kind, the source with that kind's ratios.
    sums
        The untilted sums of each kind, of the "target", and for two stages of the "source" without ratios.
    cap_shifts
        By kind, the amount by which a cap lowers the terms' means, which balancing must not restore.
    is_subsample
        Whether `rows` are a weighted subsample of the rows in `sums`.
    """
    coefficients: dict[str, Float64Array] = {}
    summaries: dict[str, Balance] = {}
    for kind in sorted(rows, key=lambda kind: kind == "conditional"):
        start = np.zeros(len(constraints.terms) + 1)
        # The conditional kind has the joint kind's imbalance in x, unless poor overlap forced the joint tilt.
        if kind == "conditional" and not summaries["joint"].left:
            start[1:] = np.where(constraints.is_z, 0, coefficients["joint"][1:])
        reference = sums["source" if kind == "conditional" else "target"]
        excluded_shifts = constraints.outlier_shifts.get(kind, np.zeros(len(start) - 1)) + cap_shifts.get(kind, 0.0)
        kind_rows = _calibrate_subsample(rows[kind], sums[kind]) if is_subsample else rows[kind]
        before = kind_rows.compute_sums() if is_subsample else sums[kind]
        coefficients[kind], summary = _balance_kind(
            constraints, kind, kind_rows, start, before, reference, excluded_shifts
        )
        size_after = summary.size_after * (sums[kind].effective_size / before.effective_size)
        summaries[kind] = replace(summary, size_before=sums[kind].effective_size, size_after=size_after)
    return coefficients, summaries


def tilt_stages(
    parts: Mapping[str, ModelNode],
    deployed: Mapping[str, Float64Array],
    specs: Mapping[str, RatioSpec],
    constraints: BalanceConstraints,
    samples: Sequence[Sample],
    n_jobs: int | None,
) -> tuple[dict[str, ModelNode], dict[str, Float64Array]]:
    """Return `parts` and `deployed` with a tilt added to each stage in `specs`.

    The tilt is part of the stage's logit, so the joint ratio remains the product of the marginal and the conditional
    ratio, and every export includes it.

    Parameters
    ----------
    parts, deployed
        By stage, the model and its logit of each source row.
    specs
        By stage, the specification of its kind in `STAGE_KINDS`.
    constraints
        Those of `balance="auto"`, without ramps.
    """
    assert constraints.errors is not None
    parts, deployed, source = dict(parts), dict(deployed), samples[0]
    source_rows, target_rows = (
        constraints.make_tilted_rows(
            sample.columns, sample.get_weights(), compute_prior_scale(sample.get_weights()), n_jobs
        )
        for sample in samples
    )
    target_logits = {name: evaluate_logits(part, target_rows.columns, n_jobs=n_jobs) for name, part in parts.items()}
    for stage, kind in STAGE_KINDS.items():
        mask, is_paired = _select_kind_terms(constraints, kind), kind == "conditional"
        if stage not in specs or not mask.any():
            continue
        spec = specs[stage]
        ratio = compute_uncapped_ratio(spec, {name: values[source.nonzero_rows] for name, values in deployed.items()})
        rows = replace(source_rows, ratio=ratio, max_ratio=spec.max_ratio or np.inf).select_terms(mask)
        reference_rows = source_rows
        if not is_paired:
            rows, reference_rows = _select_overlap(rows, target_rows, compute_uncapped_ratio(spec, target_logits))
        with limit_blas_threads():
            before = replace(rows, ratio=np.minimum(rows.ratio, rows.max_ratio), max_ratio=np.inf).compute_sums()
            reference = reference_rows.select_terms(mask).compute_sums(diagonal=True)
            if not min(before.gradient[0], reference.gradient[0]) > 0:
                continue
            errors, no_shifts = constraints.errors.select_terms(mask), np.zeros(len(rows.terms))
            coefficients, *_ = _solve_auto_balance(
                rows, before, reference, no_shifts, errors, _DEPLOYED_POLICY, is_paired=is_paired
            )
        if coefficients[1:].any():
            # The conditional ratio is divided by the drift stage.
            tilt = _build_tilt_node(rows.terms, -coefficients if is_paired else coefficients, source.schema.features)
            values = evaluate_logits(tilt, source.columns, n_jobs=n_jobs)
            # New rows are clipped to the range of the tilt over the source.
            trained_values = values[source.nonzero_rows]
            tilt = replace(tilt, low=float(trained_values.min()), high=float(trained_values.max()))
            parts[stage] = Sum((parts[stage], tilt), (1.0, 1.0))
            deployed[stage] = deployed[stage] + values.clip(tilt.low, tilt.high)
    return parts, deployed


def _select_overlap(
    source: TiltedRows, target: TiltedRows, target_ratio: Float64Array
) -> tuple[TiltedRows, TiltedRows]:
    """Remove the rows of large ratio from both samples, if the weighted source has significantly too few of them.

    Matching target rows that the source cannot represent would distort the ratio everywhere else. The true ratio
    balances the remaining rows, as it does those of any region.
    """
    limit = max(_MIN_TAIL_RATIO, summarize(source.prior).ess ** _TAIL_RATIO_POWER)
    ratio = np.broadcast_to(source.ratio, len(source.prior))
    is_source_tail, is_target_tail = ratio > limit, target_ratio > limit
    source_tail = source.prior[is_source_tail] / source.prior.sum(dtype=float)
    source_tail *= np.minimum(ratio[is_source_tail], source.max_ratio)
    target_tail = target.prior[is_target_tail] / target.prior.sum(dtype=float)
    standard_error = np.sqrt(np.sum(source_tail**2) + np.sum(target_tail**2))
    if target_tail.sum() - source_tail.sum() <= _TAIL_SIGMAS * standard_error:
        return source, target
    return replace(source, ratio=ratio * ~is_source_tail), replace(target, ratio=1.0 - is_target_tail)


def _select_kind_terms(constraints: BalanceConstraints, kind: str) -> NDArray[np.bool_]:
    is_requested, is_z = constraints.is_requested, constraints.is_z
    return {"joint": is_requested, "marginal": is_requested & is_z, "conditional": is_z}[kind]


def _calibrate_subsample(rows: TiltedRows, population: TiltSums) -> TiltedRows:
    """Tilt the priors of a subsample to the means of `population`, so that a tilt that balances one balances both."""
    weighted = replace(rows, prior=rows.prior * rows.ratio, ratio=1.0, max_ratio=np.inf)
    solution = solve_tilt(weighted, population.means)
    return replace(rows, prior=rows.prior * weighted.compute_ratios(solution.coefficients))


def _balance_kind(
    constraints: BalanceConstraints,
    kind: str,
    rows: TiltedRows,
    start: Float64Array,
    before: TiltSums,
    reference: TiltSums,
    excluded_shifts: Float64Array,
) -> tuple[Float64Array, Balance]:
    """Tilt `rows`, whose sums are `before`, along the terms of `kind`, in addition to the coefficients `start`."""
    initial = before
    if start.any():
        uncapped = replace(rows, max_ratio=np.inf)
        start[0] = np.log(before.gradient[0] / uncapped.compute_sums(start).gradient[0])
        initial = rows.compute_sums(start)
        rows = replace(rows, ratio=uncapped.compute_ratios(start))
    mask = _select_kind_terms(constraints, kind)
    with_constant = np.r_[True, mask]
    rows = rows.select_terms(mask)
    initial, before, reference = (
        initial.select_terms(with_constant),
        before.select_terms(with_constant),
        reference.select_terms(with_constant),
    )
    pooled_stds, thresholds = _compute_pooled_stds(before, reference), np.full(len(rows.terms), _MAX_MATCHED_SMD)
    if constraints.errors is None:
        solution, means, size = _solve_exact_balance(rows, initial, before, reference, excluded_shifts[mask])
    else:
        errors, is_paired = constraints.errors.select_terms(mask), kind == "conditional"
        solution, after, tolerances = _solve_auto_balance(
            rows, initial, reference, excluded_shifts[mask], errors, _SOURCE_POLICY, is_paired=is_paired
        )
        means, size = after.means, after.effective_size
        thresholds += tolerances / pooled_stds
    coefficients = start.copy()
    coefficients[with_constant] += solution

    differences = ((means - reference.means) / pooled_stds).clip(-_MAX_REPORTED_SMD, _MAX_REPORTED_SMD)
    labels, names = list(compress(constraints.labels, mask)), list(compress(constraints.column_names, mask))
    is_reported, is_matched = ~find_ramps(rows.terms), np.abs(differences) <= thresholds
    unmatched = sorted(np.flatnonzero(is_reported & ~is_matched), key=lambda index: -abs(differences[index]))
    return coefficients, Balance(
        terms=tuple(compress(labels, is_reported & is_matched)),
        columns=tuple(dict.fromkeys(compress(names, is_reported & is_matched))),
        left={labels[index]: float(differences[index]) for index in unmatched},
        size_before=before.effective_size,
        size_after=size,
        is_exact=constraints.errors is None,
    )


def _solve_exact_balance(
    rows: TiltedRows, initial: TiltSums, before: TiltSums, reference: TiltSums, excluded_shifts: Float64Array
) -> tuple[Float64Array, Float64Array, float]:
    """Return the coefficients, the terms' means and the effective size.

    `initial` are the sums of `rows`, and `before` their sums without any starting tilt.
    """
    is_ramp, stds, min_size = find_ramps(rows.terms), _compute_stds(before), _compute_min_size(before)
    matched_shifts = _apply_redescending_clip(excluded_shifts, _MAX_OUTLIER_SHIFT * stds)
    target_means = reference.means - excluded_shifts + matched_shifts
    all_shifts = _clip_target_means(rows.terms, before, reference, target_means) - before.means

    is_exact = ~is_ramp
    with_constant = np.r_[True, is_exact]
    source_means, shifts, max_shifts = (
        before.means[is_exact],
        all_shifts[is_exact],
        _MAX_FEASIBLE_SHIFT * stds[is_exact],
    )
    solve = partial(
        solve_tilt, rows.select_terms(is_exact), min_effective_size=min_size, before=initial.select_terms(with_constant)
    )
    tilt = solve(source_means + shifts)
    is_infeasible = (np.abs(shifts) > max_shifts) & (np.abs(tilt.sums.means - source_means) < np.abs(shifts) * 0.99)
    if is_infeasible.any():
        tilt = solve(source_means + np.where(is_infeasible, _apply_redescending_clip(shifts, max_shifts), shifts))
    coefficients, means = np.zeros(len(with_constant)), before.means + all_shifts
    coefficients[with_constant], means[is_exact] = tilt.coefficients, tilt.sums.means

    min_refined_size = _MIN_RAMP_SIZE_FRACTION * tilt.sums.effective_size
    if is_ramp.any() and not is_infeasible.any() and min_refined_size > min_size:
        refined = refine_tilt(rows, coefficients, means, is_ramp * _RAMP_RIDGE / tilt.sums.effective_size, initial)
        if refined.is_exact and refined.sums.effective_size >= min_refined_size:
            return refined.coefficients, means, refined.sums.effective_size
    return coefficients, means, tilt.sums.effective_size


def _solve_auto_balance(
    rows: TiltedRows,
    before: TiltSums,
    reference: TiltSums,
    excluded_shifts: Float64Array,
    errors: TermErrors,
    policy: _TolerancePolicy,
    *,
    is_paired: bool,
) -> tuple[Float64Array, TiltSums, Float64Array]:
    """Return the tilt's coefficients, the sums after it, and each term's tolerance.

    Parameters
    ----------
    before, reference
        The untilted sums of `rows`, and the sums whose means are to be matched as far as that is feasible.
    excluded_shifts
        The parts of the means of `reference` that must not be matched.
    is_paired
        Whether `reference` is the source without ratios, and not the target.
    """
    shifts = _clip_target_means(rows.terms, before, reference, reference.means - excluded_shifts) - before.means
    target_means = before.means + _apply_redescending_clip(shifts, _MAX_FEASIBLE_SHIFT * _compute_stds(before))

    _, variances, fraction = measure_subsample(replace(rows, ratio=np.minimum(rows.ratio, rows.max_ratio)))
    variances *= errors.source_design_effect * fraction
    is_ramp = find_ramps(rows.terms)
    if is_paired:  # the sampling noise of the rows cancels, which leaves that of the ratio
        is_mean = ~is_ramp & ~find_indicators(rows.terms)
        ratio_errors = np.sqrt(np.maximum(variances - errors.source_variances, 0))
        tolerances = np.where(is_mean, _PAIRED_SIGMAS, _RAMP_SIGMAS) * ratio_errors
        limits = np.where(is_mean, tolerances, np.inf)
    else:
        pooled_stds = _compute_pooled_stds(before, reference)
        limits = _choose_limits(np.abs(target_means - before.means), pooled_stds, is_ramp, errors, policy)
        standard_errors = np.sqrt(variances + errors.target_variances)
        tolerances = np.minimum(_choose_sigmas(is_ramp, errors.is_shifted, policy) * standard_errors, limits)

    ridge, min_size = np.where(is_ramp, _RAMP_RIDGE, _RIDGE) / before.effective_size, _compute_min_size(before)
    required = solve_tilt_within_tolerance(rows, target_means, limits, ridge, before)
    required = _limit_cost(rows, (np.zeros(len(target_means) + 1), before), required, min_size)
    preferred = solve_tilt_within_tolerance(rows, target_means, tolerances, ridge, before)
    is_over_budget = required[1].effective_size < (1 - _MAX_COST) * before.effective_size
    budget_size = (1 - _MAX_COST) * (required[1].effective_size if is_over_budget else before.effective_size)
    coefficients, after = _limit_cost(rows, required, preferred, max(budget_size, min_size))
    coefficients[0] += np.log(before.gradient[0] / after.gradient[0])  # an interpolated tilt does not preserve the sum
    return coefficients, after, tolerances


def _choose_sigmas(is_ramp: NDArray[np.bool_], is_shifted: NDArray[np.bool_], policy: _TolerancePolicy) -> Float64Array:
    """Return each term's tolerance in standard errors."""
    null_count = policy.null_term_count if is_shifted.any() else _FALSE_ALARM_RATE
    exceedance_rate = min(1.0, null_count / max(1, int(np.count_nonzero(~is_shifted))))
    null_sigmas = max(_RAMP_SIGMAS, policy.shifted_sigmas, float(-ndtri(exceedance_rate / 2)))
    return np.where(is_shifted, np.where(is_ramp, _RAMP_SIGMAS, policy.shifted_sigmas), null_sigmas)


def _choose_limits(
    imbalances: Float64Array,
    stds: Float64Array,
    is_ramp: NDArray[np.bool_],
    errors: TermErrors,
    policy: _TolerancePolicy,
) -> Float64Array:
    """Return each term's maximum imbalance, whatever its removal costs. All are infinite if no term is shifted."""
    limits = np.where(errors.is_shifted, policy.shifted_limit, _MAX_SMD) * stds
    limits = np.maximum(limits, _MIN_LIMIT_SIGMAS * np.sqrt(errors.target_variances))
    is_limited = ~is_ramp & errors.is_shifted.any()
    # Moving a mean by d standard deviations costs about d^2 of the effective size.
    costs = (np.maximum(imbalances - limits, 0) / stds) ** 2
    if costs[is_limited & ~errors.is_shifted].sum() > _MAX_LIMIT_COST:
        is_limited &= errors.is_shifted
    return np.where(is_limited, limits, np.inf)


def _limit_cost(
    rows: TiltedRows, start: tuple[Float64Array, TiltSums], end: tuple[Float64Array, TiltSums], min_size: float
) -> tuple[Float64Array, TiltSums]:
    """Interpolate from the tilt `start` toward `end`, as far as retains an effective size of `min_size`."""
    if end[1].effective_size >= min_size:
        return end
    best, low, high = start, 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        coefficients = start[0] + middle * (end[0] - start[0])
        sums = rows.compute_sums(coefficients, diagonal=True)
        if sums.gradient[0] > 0 and sums.effective_size >= min_size:
            best, low = (coefficients, sums), middle
        else:
            high = middle
    return best


def _compute_min_size(before: TiltSums) -> float:
    return max(_MIN_SIZE_FRACTION * before.effective_size, min(_MIN_EFFECTIVE_ROWS, before.effective_size / 2))


def _compute_stds(sums: TiltSums) -> Float64Array:
    return np.sqrt(np.abs(sums.variances) + _MIN_VARIANCE)


def _compute_pooled_stds(first: TiltSums, second: TiltSums) -> Float64Array:
    stds: Float64Array = np.hypot(_compute_stds(first), _compute_stds(second)) / 2**0.5
    return stds


def _find_constant_terms(sums: TiltSums) -> NDArray[np.bool_]:
    """This includes the terms whose variance is negative because of negative weights."""
    return sums.variances <= _MIN_VARIANCE * (1 + sums.means**2)


def _clip_target_means(
    terms: Sequence[TiltTerm], source: TiltSums, reference: TiltSums, means: Float64Array
) -> Float64Array:
    """Return `means`, which derive from `reference`, with those that no finite tilt can give made feasible."""
    means = np.where(find_indicators(terms), means.clip(0, 1), means)
    means += np.where(_find_constant_terms(reference), _EMPTY_CATEGORY_FLOOR * (source.means - means), 0)
    return np.where(_find_constant_terms(source), source.means, means)


def _apply_redescending_clip(shifts: Float64Array, limits: Float64Array) -> Float64Array:
    """Return `shifts` unchanged up to `limits`. Beyond them the result decays to 0 as 1 / shift^2."""
    clipped: Float64Array = shifts * (limits / np.maximum(np.abs(shifts), limits)) ** 3
    return clipped


def _build_tilt_node(terms: Sequence[TiltTerm], coefficients: Float64Array, features: Sequence[Feature]) -> Sum:
    """Return constant + coefficients . terms, as a sum of one piecewise-linear curve for each column.

    `terms` must be sorted by column, and include no ramps.
    """
    active_pairs = compress(zip(terms, coefficients[1:].tolist(), strict=True), coefficients[1:])
    curves = []
    for column, pairs in groupby(active_pairs, key=lambda pair: pair[0].column):
        knots = np.arange(max(features[column].n_codes, 1), dtype=np.float64)
        values, missing_value = np.zeros_like(knots), 0.0
        for term, coefficient in pairs:
            if term.level is None:
                bounds = np.array([term.low, term.high])
                knots, values = term.center + term.scale * bounds, coefficient * bounds
            elif np.isnan(term.level):
                missing_value = coefficient
            else:
                values[int(term.level)] = coefficient
        curves.append(Curve(column, knots, values, missing_value))
    factors = np.arange(len(curves), dtype=np.int32)[:, None]
    return Sum((Polynomial(factors, np.ones(len(curves)), Curves.from_curves(curves)),), (1.0,), float(coefficients[0]))
