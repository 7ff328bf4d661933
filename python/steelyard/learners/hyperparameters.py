"""Hyperparameters of the default classifier and their trade-offs. docs/classifiers.md describes the method."""

from dataclasses import dataclass

# Rows
MIN_ROWS = 8  # per class; with fewer rows, the ratio is 1
MAX_ROWS = 2_000_000  # training rows; more cost memory and time for little accuracy
MAX_ELEMENTS = 200_000_000  # training rows x dense inputs: 800 MB of float32
MAX_IMBALANCE = 8  # maximum majority-to-minority row ratio; more majority rows add little information
EXTRA_MAJORITY_ROWS = 25_000  # majority-class rows retained in addition, however small the minority class is
MAX_FOLD_ROWS = 500_000  # per fold, for products and trees; three times as many improved the blend by only 5%
COVARIANCE_ROWS = 3_000  # rows on which all folds' models are evaluated, to estimate their covariance
RESCALING_GAIN = 1.5  # minimum factor gained in ESS for dividing the weights by their local scale
MIN_DISPERSION = 1e-5  # floor for soft labels, relative to Bernoulli noise: the resolution of float32 logits
DESIGN_EFFECT_INPUTS = 16  # leading inputs on which the correlation within events is measured

# Encoding
ENCODING_ROWS = 40_000  # subsample size that estimates a quantile level to 0.25%
BINS = 240  # per column, for products and trees; with tail and point-mass bins, the codes fit in uint8
TAIL_LEVELS = (0.0005, 0.001, 0.002)  # extra cuts in each tail, where ratios can diverge
KNOTS = 32  # per curve; the core's knot search is twice as fast for up to 32 knots
MAX_DISCRETE_VALUES = 64  # a column with at most this many distinct values gets one parameter per value
MIN_SMOOTH_VALUES = 13  # a column with fewer distinct values gets no smooth features
MASS_FRACTION = 0.005  # minimum row fraction of a point mass, which must also far exceed its neighbors'
MAX_MASSES = 4  # point masses per column; each adds one input
MAX_COSINE_ORDER = 8  # features are the quantile u and cos(k pi u) up to this k; more fit maps, overfit the rest
MAX_INPUTS = 320  # wider tables get fewer cosine features, since network time grows with the input count
WHITENING_FLOOR = 0.0005  # ridge on the correlation matrix; limits the amplification of low-variance directions
PIVOTS = 64  # inputs ordered by pivoting before whitening; the others keep the column order
MAX_RESIDUALS = 12  # each adds a network input and a column to the product scan
MAX_PARENT_COLUMNS = 6  # conditioning columns per residual; more slow down the deployed model
RESIDUAL_ROWS = 20_000  # subsample size for fitting the residuals
RESIDUAL_GAIN = 0.02  # minimum reduction of log(std); below it, a residual duplicates its column
MAX_CODES = 4_096  # maximum number of cells in the table of a column or a column pair
CROSSED_COLUMNS = 10  # discrete columns whose pairs are tested for an interaction
CROSSED_CELLS = 40  # minimum cells of a pair; the network learns smaller tables from the two columns
MAX_CROSSES = 3  # each adds a table lookup to every network
CELL_GAIN = 12.0  # minimum log-likelihood gain of a cell table; probability 1e-6 under the null hypothesis

# The logistic learner
LOGISTIC_ROUNDS = ((50, 1), (30, 1), (15, 4), *[(5, 4)] * 5)  # (new terms, maximum Newton steps) per round
ENTRY_Z = 1.8  # minimum |z| for a term to enter; weaker terms would be shrunk to zero
HESSIAN_ROWS = 6_000  # subsample size; Hessian error slows convergence but does not bias the solution
PAIRED_INPUTS = 128  # only this many leading inputs get pairwise products
NULL_COUNT = 2.0  # pseudo-count of null terms per group, so that pure noise shrinks to nearly zero

# The product learner
TERM_PENALTY = 1.0  # multiplies 2 log(similar terms), the expected maximum chi-square under the null hypothesis
FACTOR_PENALTY = 3.0  # the part of that penalty for selecting a factor's column
TERM_RIDGE = 5.0  # corresponds to a prior std of about 0.45 per coefficient
TERM_SHRINKAGE = 0.15  # fraction of the penalty; offsets the selection bias of marginally significant terms
MAX_FACTORS = 5  # per term; higher orders are rarely reached before the last round
MAX_PARENTS = 160  # terms extended per round; the scan time is proportional to it
MAX_PRODUCT_COLUMNS = 24  # columns scanned per round; the scan time is proportional to it
NEW_PRODUCTS = 72  # candidates that get the exact test per round
# Row fractions of the first rounds, since strong terms are detectable in small subsamples.
EARLY_FRACTIONS = (1 / 16, 1 / 16, 1 / 4, 1 / 4, 1 / 2, 1 / 2)
EARLY_ROWS = 30_000  # minimum rows of such a round
CURVATURE_ROWS = 20_000  # minimum effective size of the subsample for a scan's curvature; its gradients use all rows
CURVATURE_FRACTION = 0.25  # minimum row fraction of that subsample, so that it contains rows of narrow terms
ROUNDS = 8  # each can add one factor to a term, and scans the rows once
FULL_ROUNDS = 4  # minimum number of rounds on all rows
ROUND_GAIN = 10.0  # stop after a round whose chi-square gain is below this


# The networks
@dataclass(frozen=True)
class SamplerConfig:
    """Settings of the Langevin sampler for one network architecture."""

    depth: int
    """Number of hidden layers, of 32 units each."""
    min_epochs: float
    """Minimum number of epochs. It overrides `ROW_BUDGET` in large samples."""
    rate: float
    """Initial Adam learning rate."""
    temperature: float
    """Posterior temperature. Lower values overfit smooth ratios, and higher values miss fine structure."""
    warmup_fraction: float
    """Warm-up fraction for the prior and the Langevin noise. Smaller values drive hidden units to zero early."""
    hidden_precision: float
    """Prior precision of the hidden-layer weights."""
    relevance: float
    """An input's next precision is relevance * temperature / mean square. Above 1, irrelevant inputs decay."""
    link_curvature: float
    """Initial curvature k of the link function, which saturates at a log ratio of 1 / k."""
    burn_in: float
    """Fraction of the chain that is excluded from the average."""
    samples: int
    """Number of phases averaged. More only increase the evaluation time."""


# Two layers on all inputs: best on real tables. Some tables favor its early phases, and others its late ones.
ALL_INPUTS = SamplerConfig(
    depth=2,
    min_epochs=3,
    rate=0.007,
    temperature=0.8,
    warmup_fraction=1.0,
    hidden_precision=2.0,
    relevance=1.3,
    link_curvature=1.3,
    burn_in=0.15,
    samples=8,
)
# Three layers on the normal scores, the residuals and the logistic logit: best on smooth ratios in large samples.
DEEP = SamplerConfig(
    depth=3,
    min_epochs=12,
    rate=0.005,
    temperature=0.3,
    warmup_fraction=0.7,
    hidden_precision=7.0,
    relevance=1.1,
    link_curvature=0.15,
    burn_in=0.55,
    samples=4,
)
PHASES = 20  # per chain; the prior is refitted after each
ROW_BUDGET = 850_000  # total rows processed over all steps, at 10,000 training rows
SHRINKAGE_THRESHOLD = 0.003  # inputs whose mean square is below this fraction of the largest are also shrunk directly
ROW_BUDGET_POWER = 0.4  # the row budget scales with the training row count to this power
FULL_BUDGET_COLUMNS = 7  # with fewer columns the budget falls in proportion, since the other learners suffice
MAX_EPOCHS = 45  # more would overfit a small sample before the prior's warm-up ends
BATCH_ROWS = 192  # at 10,000 training rows
BATCH_POWER = 0.25  # the batch size scales likewise: minibatch noise would widen a large sample's narrow posterior
LAST_RATE_FRACTION = 0.35  # final learning rate / initial learning rate
TABLE_RELEVANCE = 1.0  # `SamplerConfig.relevance` of a cell table, whose mostly sparse cells would otherwise decay
MIN_PRECISION = 1.0  # lower bound on the prior precision of an input's weights
MIN_BASE_LOGIT_STD = 0.1  # floor when standardizing the logistic logit; a smaller std is mostly noise
COSINE_INITIAL_SCALE = 0.2  # initial std of the cosine features' weights, relative to the other inputs'
CELL_INITIAL_STD = 0.1  # initial std of a cell's weights; larger values would dominate the dense inputs
OUTPUT_INITIAL_STD = 0.03  # initial std of the output weights, so that the initial ratio is near 1
STUDENT_ROWS = 200_000  # distillation rows for the deployed network; their labels are noise-free
STUDENT_ROW_BUDGET = 450_000  # at 10,000 training rows
STUDENT_DEPTH = 3  # one more than ALL_INPUTS, since the student must represent an average of many networks
PRUNED_POWER = 0.005  # the student omits the cosine features that together have this fraction of the squared weights
STUDENT_RATE = (0.008, 0.003)  # (with a new layer, with a full warm start), which a higher rate would undo
STUDENT_PRECISION = 0.1  # just enough to shrink unused weights to zero


# Trees
@dataclass(frozen=True)
class BoosterConfig:
    """Settings of the boosted oblivious trees."""

    rate: float
    """Initial learning rate. Lower values give smoother ratios, and need more trees."""
    column_factor: float
    """Each level tries this times the square root of the column count. The time per tree is proportional to it."""
    split_rows: int
    """Maximum number of rows that choose a tree's splits. Leaves use all rows."""
    max_trees: int
    stopping_rounds: int
    """Consecutive rounds without a validation gain after which boosting stops."""


DEFAULT_TREES = BoosterConfig(rate=0.08, column_factor=1.35, split_rows=60_000, max_trees=600, stopping_rounds=4)
FAST_TREES = BoosterConfig(rate=0.2, column_factor=0.8, split_rows=30_000, max_trees=200, stopping_rounds=2)
TREE_DEPTH = 6  # shallower trees need more rounds for the same accuracy
TREES_PER_ROUND = 10  # between two evaluations of the validation loss
RATE_GROWTH_TREES = 200  # each this many trees add the initial rate once more, which bounds the size of a complex model
SPLIT_PRIOR_COUNT = 10.0  # added to the split count of each column; lower values abandon a column sooner
STOPPING_ROWS = 100_000  # validation rows for early stopping; more only cost time
TREE_RIDGE = 3.0  # L2 penalty on a leaf; higher values miss small regions with a large effect
MAX_LEAF_STEP = 2.0  # a Newton step from a saturated logit would overshoot
CATEGORY_RIDGE = 5.0  # shrinks a rare category's effect before the categories are ranked


@dataclass(frozen=True)
class Effort:
    """The learners that are tried beside the logistic one."""

    trees: BoosterConfig
    has_products: bool
    has_network: bool


DEFAULT_EFFORT = Effort(DEFAULT_TREES, has_products=True, has_network=True)
FAST_EFFORT = Effort(FAST_TREES, has_products=False, has_network=False)

# The blend
BLEND_PRECISION = 2.0  # precision of the prior with mean 1 for the logistic learner and 0 for the others
TRIAL_WEIGHT = 0.2  # drop a learner whose first-fold weight w has w + stderr below this, and w < stderr
NEGATIVE_WEIGHT_SIGMAS = 4.0  # z-score of another learner's weight from which the logistic weight may be negative
SIGNIFICANT_SIGMAS = 8.0  # joint z-score of the weights from which the shift is significant
MIN_SIGMAS = (3.0, 1.0)  # minimum z-score of a weight (below, above) that; averaging learners beats selecting one
BLEND_ROWS = 400_000  # subsample size at which the weights' estimation error costs 1e-5 nats
AVERAGE_RIDGE = 0.05  # shrinks the weights of the fold average towards the single-fold weights
TAIL_ROWS = 5  # clipping starts where this many rows of a class remain, or 2% of a small class
TAIL_GAIN = 2.0  # log-likelihood gain needed to widen the clip limit: two standard deviations
