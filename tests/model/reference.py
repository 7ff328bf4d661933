"""Random model nodes, and a NumPy reference implementation of each."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from steelyard.data.schema import Feature, Schema
from steelyard.model.metadata import FitMetadata
from steelyard.model.nodes import (
    ComputedInput,
    Curve,
    Curves,
    Factor,
    Forest,
    Grid,
    Indicator,
    Mapped,
    Network,
    ObliviousForest,
    Polynomial,
    Quadratic,
    RatioSpec,
    Scaled,
    Sum,
)
from steelyard.model.predict import RatioModel

ACTIVATIONS = {
    "relu": lambda h: np.maximum(h, 0),
    "tanh": np.tanh,
    "logistic": expit,
    "identity": lambda h: h,
    "smooth": lambda h: h * (1 + h / np.sqrt(1 + h**2)) / 2,
}


def evaluate_reference(node, rows):
    match node:
        case Scaled():
            return (rows[:, node.column] - node.shift) / node.scale
        case Curve():
            x = rows[:, node.column]
            return np.where(np.isnan(x), node.missing, np.interp(x, node.knots, node.values))
        case Indicator():
            x = rows[:, node.column]
            return 1.0 * (np.isnan(x) if np.isnan(node.value) else x == node.value)
        case ComputedInput():
            return evaluate_reference(node.child, rows)
        case Mapped():
            return evaluate_reference(
                node.child, np.column_stack([evaluate_reference(transform, rows) for transform in node.inputs])
            )
        case Sum():
            total = sum(
                (w * evaluate_reference(p, rows) for p, w in zip(node.children, node.weights, strict=True)),
                np.zeros(len(rows)),
            )
            return np.clip(node.offset + total, node.low, node.high)
        case Quadratic():
            x = rows[:, : len(node.linear)]
            return ((x @ node.matrix) * x).sum(1) + x @ node.linear
        case Polynomial():
            curves = [evaluate_reference(curve, rows) for curve in node.curves.to_curves()]
            return np.column_stack([*curves, rows, np.ones(len(rows))])[:, node.factors].prod(2) @ node.coefficients
        case Network():
            h = rows[:, : len(node.weights[0])] @ node.weights[0] + node.biases[0]
            for weights, biases in zip(node.weights[1:], node.biases[1:], strict=True):
                h = ACTIVATIONS[node.activation](h) @ weights + biases
            return h[:, 0]
        case Grid():
            bins = [
                np.where(np.isnan(rows[:, c]), len(cuts) + 1, np.searchsorted(cuts, rows[:, c], "right"))
                for c, cuts in zip(node.columns, node.cuts, strict=True)
            ]
            return node.values[tuple(bins)]
        case ObliviousForest():
            leaf = ~(rows[:, node.column] <= node.threshold) @ 2 ** np.arange(node.column.shape[1])
            return node.leaves[np.arange(len(node.leaves)), leaf].sum(1, dtype=float)
        case Forest():
            return evaluate_reference_forest(node, rows)


def evaluate_reference_forest(forest, rows):
    node = np.tile(forest.roots, (len(rows), 1))
    while (is_split := forest.column[node] >= 0).any():
        x = np.take_along_axis(rows, forest.column[node], 1)
        right = x > forest.threshold[node]
        for owner, flip in zip(forest.flip_node, forest.flip_at, strict=True):
            right ^= (node == owner) & (x > flip)
        right = np.where(np.isnan(x), ~forest.missing_left[node], right)
        node = np.where(is_split, np.where(right, forest.right[node], forest.left[node]), node)
    return forest.value[node].sum(1, dtype=float)


def random_forest(rng, leaves_per_tree, n_columns=3, *, thresholds=None, dtype=np.float64, n_flipped=0, chain=False):
    roots, left, right = [], [], []
    for n_leaves in leaves_per_tree:
        roots.append(len(left))
        leaves = [len(left)]
        left.append(0)
        right.append(0)
        for _ in range(n_leaves - 1):
            node = leaves.pop(-1 if chain else rng.integers(len(leaves)))
            left[node], right[node] = len(left), len(left) + 1
            leaves += [len(left), len(left) + 1]
            left += [0, 0]
            right += [0, 0]
    n, is_split = len(left), np.array(left) > 0
    threshold = rng.normal(size=n) if thresholds is None else rng.choice(thresholds, n)
    flipped = np.sort(rng.permutation(np.flatnonzero(is_split & (np.abs(threshold) < 10)))[:n_flipped])
    return Forest(
        np.array(roots, np.int32),
        np.where(is_split, rng.integers(n_columns, size=n), -1).astype(np.int32),
        threshold,
        rng.random(n) < 0.5,
        np.array(left, np.int32),
        np.array(right, np.int32),
        rng.normal(0, 0.1, n).astype(dtype),
        np.repeat(flipped, 3).astype(np.int32),
        (threshold[flipped, None] + [0.25, 0.5, 1]).ravel(),
    )


def random_oblivious_forest(rng, tree_count, depth, column_count=3, threshold_count=255):
    thresholds = np.r_[rng.normal(size=threshold_count - 1), np.inf]
    return ObliviousForest(
        rng.integers(column_count, size=(tree_count, depth), dtype=np.int32),
        rng.choice(thresholds, (tree_count, depth)),
        rng.integers(-127, 128, (tree_count, 2**depth), np.int8),
    )


def random_network(rng, sizes, activation="relu", dtype=np.float64):
    shapes = list(zip(sizes, [*sizes[1:], 1], strict=True))
    weights = tuple(rng.normal(0, shape[0] ** -0.5, shape).astype(dtype) for shape in shapes)
    return Network(weights, tuple(rng.normal(0, 0.3, shape[1]).astype(dtype) for shape in shapes), activation)


def random_curve(rng, column, n_knots):
    return Curve(column, np.sort(rng.normal(size=n_knots)), rng.normal(size=n_knots), rng.normal())


def random_quadratic(rng, n):
    matrix = rng.normal(0, 0.1, (n, n))
    return Quadratic(matrix + matrix.T, rng.normal(0, 0.3, n))


def random_polynomial(rng, n_terms, degree, knots=(), n_columns=3):
    """Its factors are a curve per entry of `knots`, and the first `n_columns` columns."""
    knots_by_count = {n: random_curve(rng, 0, n).knots for n in knots}
    curves = [random_curve(rng, rng.integers(3), n) for n in knots]
    curves = Curves.from_curves(
        [replace(c, knots=knots_by_count[len(c.knots)]) if rng.random() < 0.7 else c for c in curves]
    )
    factors = rng.integers(-1, len(knots) + n_columns, (n_terms, degree), np.int32)
    return Polynomial(factors, rng.normal(0, 0.1, n_terms), curves)


def random_grid(rng, columns, n_cuts):
    return Grid(columns, tuple(np.sort(rng.normal(size=n)) for n in n_cuts), rng.normal(size=np.add(n_cuts, 2)))


def random_rows(rng, n_rows, n_columns=3, missing_fraction=0.1):
    return np.where(rng.random((n_rows, n_columns)) < missing_fraction, np.nan, rng.normal(size=(n_rows, n_columns)))


def random_nested_node(rng):
    """Build a node on three columns that contains every type of node and input, and accepts NaN."""
    smooth = Mapped(
        (Scaled(0), Scaled(1, 0.5, 2.0), Scaled(2), ComputedInput(random_quadratic(rng, 3))),
        Sum(
            (
                random_network(rng, [4, 3, 2], "relu", np.float32),
                random_network(rng, [4, 2], "tanh", np.float32),
                random_network(rng, [3, 2], "logistic"),
                random_network(rng, [4]),
            ),
            (0.5, 0.25, 0.25, 0.1),
        ),
    )
    inputs = (random_curve(rng, 0, 5), random_curve(rng, 1, 3), Indicator(2, np.nan))
    forests = (random_forest(rng, [4, 1], dtype=np.float32), random_forest(rng, [5], n_flipped=1))
    nodes = (Mapped(inputs, smooth), Sum(forests, (1.0, 2.0), 0.1), random_grid(rng, (2, 0), (2, 1)))
    nodes += (random_polynomial(rng, 6, 3, (2, 9, 3), 0), random_oblivious_forest(rng, 3, 4))
    return Sum(nodes, (1.0, 0.7, 0.5, 0.3, 1e-3), -0.2, -1.5, 1.5)


def two_stage_model(rng):
    """Stage 1 reads only the first of its three features."""
    features = (Feature("pt", None, (-999.0,), -2.0, 2.0), Feature("eta", low=-3.0, high=3.0), Feature("n"))
    first, second = Factor("stage1"), Factor("stage2")
    custom = (Factor("stage1", "DeepEfficiency", 2.0, 2.05), Factor("stage2", "direct", power=-0.5, offset=0.1))
    specs = {
        "marginal": RatioSpec((first,)),
        "joint": RatioSpec((first, second), 1.5, 0.9, 1.1),
        "custom": RatioSpec((*custom, Factor("stage1", "inverse-LR"), Factor("stage2", "identity", stage_max=0.5))),
    }
    stages = {"stage1": random_forest(rng, [3, 4], 1), "stage2": random_nested_node(rng)}
    replica = {"stage1": random_forest(rng, [2], 1), "stage2": random_grid(rng, (1,), (1,))}
    return RatioModel(Schema(features), stages, specs, 1, (replica,), True, "weight", FitMetadata({"seed": [0]}))
