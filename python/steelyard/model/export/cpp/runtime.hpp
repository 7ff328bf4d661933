using std::min, std::max;
inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double missing = std::numeric_limits<double>::quiet_NaN();

[[noreturn]] inline void throw_error(std::string_view column, const char* problem) {
  throw std::domain_error("column '" + std::string(column) + "' has " + problem + ", for which no ratio was learned");
}

inline double check_input(double x, bool allow_nan, bool allow_inf, std::string_view column) {
  if (std::isnan(x) && !allow_nan) throw_error(column, "a missing value");
  if (std::isinf(x) && !allow_inf) throw_error(column, "an infinity or an unknown category");
  return x;
}

inline double check_logit(double logit) {
  if (!std::isfinite(logit)) throw std::domain_error("the classifier has no finite output for these values");
  return logit;
}

inline double mask_range(double x, double low, double high) { return low <= x && x <= high ? missing : x; }

inline double is_equal(double x, double value) { return (std::isnan(value) ? std::isnan(x) : x <= value && x >= value); }

inline double log_sigmoid(double f) { return min(f, 0.0) - std::log1p(std::exp(-std::abs(f))); }

// Rounds x to float, then to a decimal within the tolerance, so that float and double inputs agree.
inline double round_input(double x, double scale, double tolerance, double limit) {
  const double single = static_cast<double>(static_cast<float>(x));
  if (!(std::abs(single) < limit)) return x;
  const double decimal = std::rint(single * scale) / scale;
  return std::abs(decimal - single) <= tolerance * std::abs(single) ? decimal : single;
}

// `texts` is sorted. A variant of an entry in case or surrounding whitespace gives infinity.
template <std::size_t N>
double find_code(std::string_view text, const std::array<std::string_view, N>& texts,
                 const std::array<double, N>& codes, double fallback) {
  const auto it = std::lower_bound(texts.begin(), texts.end(), text);
  if (it != texts.end() && *it == text) return codes[static_cast<std::size_t>(it - texts.begin())];
  std::string folded(text);
  folded.erase(0, folded.find_first_not_of(" \t\r\n"));
  folded.erase(folded.find_last_not_of(" \t\r\n") + 1);
  for (char& c : folded) c = 'A' <= c && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return !folded.empty() && std::binary_search(texts.begin(), texts.end(), folded) ? infinity : fallback;
}

// Returns the number of sorted cuts <= x, or n + 1 for NaN. The search is branchless.
inline std::size_t find_bin(double x, const double* cuts, std::size_t n) {
  if (std::isnan(x)) return n + 1;
  if (n == 0) return 0;
  std::size_t first = 0;
  for (; n > 1; n -= n / 2) first += cuts[first + n / 2] <= x ? n / 2 : 0;
  return first + (cuts[first] <= x ? 1 : 0);
}

// A position on a piecewise-linear curve, valid for all curves with the same knots.
struct Position {
  std::size_t segment;
  double offset;
};

inline Position find_knot(double x, const double* knots, std::size_t n) {
  const std::size_t segment = find_bin(x, knots + 1, n - 1);
  return {segment, segment < n ? std::clamp(x, knots[0], knots[n - 1]) - knots[segment] : 0.0};
}

// `lines` has the value and slope of each segment, then those for NaN.
inline double eval_curve(Position p, const double* lines) {
  return lines[2 * p.segment] + lines[2 * p.segment + 1] * p.offset;
}

// Evaluates a polynomial whose n terms have `Degree` factors each.
template <std::size_t Degree>
double sum_terms(const double* values, const std::uint32_t* factors, const double* coefficients, std::size_t n) {
  double sum = 0;
  for (std::size_t term = 0; term < n; ++term) {
    double product = coefficients[term];
    for (std::size_t k = 0; k < Degree; ++k) product *= values[factors[term * Degree + k]];
    sum += product;
  }
  return sum;
}

template <class T, std::size_t N>
std::array<T, N> gather(const double* values, const std::array<std::uint32_t, N>& slots) {
  std::array<T, N> x{};
  for (std::size_t i = 0; i < N; ++i) x[i] = static_cast<T>(values[slots[i]]);
  return x;
}

template <class T>
void store(const T* x, std::size_t n, double* values) {
  for (std::size_t i = 0; i < n; ++i) values[i] = static_cast<double>(x[i]);
}

// x @ weights + biases, unrolled by four inputs to reduce loads and stores of the sums.
template <class T, std::size_t In, std::size_t Out>
std::array<T, Out> eval_dense(const std::array<T, In>& x, const T* weights, const std::array<T, Out>& biases) {
  std::array<T, Out> sums = biases;
  for (std::size_t i = 0; i + 4 <= In; i += 4) {
    const T* w = weights + i * Out;
    for (std::size_t j = 0; j < Out; ++j) {
      sums[j] += (x[i] * w[j] + x[i + 1] * w[Out + j]) + (x[i + 2] * w[2 * Out + j] + x[i + 3] * w[3 * Out + j]);
    }
  }
  for (std::size_t i = In - In % 4; i < In; ++i) {
    for (std::size_t j = 0; j < Out; ++j) sums[j] += x[i] * weights[i * Out + j];
  }
  return sums;
}

enum class Activation { identity, relu, tanh, logistic, smooth };

template <Activation A, class T, std::size_t N>
std::array<T, N> activate(std::array<T, N> layer) {
  for (T& z : layer) {
    if constexpr (A == Activation::relu) z = z < 0 ? 0 : z;
    if constexpr (A == Activation::tanh) z = std::tanh(z);
    if constexpr (A == Activation::logistic) z = 1 / (1 + std::exp(-z));
    if constexpr (A == Activation::smooth) z = z * (1 + z / std::sqrt(1 + z * z)) / 2;
  }
  return layer;
}

// x @ matrix @ x + linear @ x
template <std::size_t N>
double eval_quadratic(const std::array<double, N>& x, const double* matrix, const std::array<double, N>& linear) {
  const std::array<double, N> slopes = eval_dense(x, matrix, linear);
  double sum = 0;
  for (std::size_t i = 0; i < N; ++i) sum += x[i] * slopes[i];
  return sum;
}

// A split continues at node `left` if its input is <= `value`, or else at `left` + 1. A leaf has the input -infinity,
// its index as `left`, and its output as `value`.
struct TreeNode {
  double value;
  std::uint32_t input, left;
};

// The first `n_trees` nodes are roots. Eight trees are interleaved to hide load latency.
template <std::size_t N>
double eval_forest(const std::array<double, N>& x, const TreeNode* nodes, std::size_t n_trees) {
  // Each input is stored twice: unchanged (NaN goes right), and with -infinity for NaN (NaN goes left).
  std::array<double, 2 * N + 1> inputs{-infinity};
  for (std::size_t i = 0; i < N; ++i) {
    inputs[2 * i + 1] = x[i];
    inputs[2 * i + 2] = std::isnan(x[i]) ? -infinity : x[i];
  }
  double sum = 0;
  for (std::uint32_t first = 0; first < n_trees; first += 8) {
    std::uint32_t indices[8], any_split = 1;
    for (std::uint32_t k = 0; k < 8; ++k) indices[k] = first + k;
    while (any_split) {
      any_split = 0;
      for (std::uint32_t& index : indices) {
        const TreeNode& node = nodes[index];
        index = node.left + (inputs[node.input] <= node.value ? 0u : 1u);
        any_split |= nodes[index].input;
      }
    }
    for (const std::uint32_t index : indices) sum += nodes[index].value;
  }
  return sum;
}

// Split 256 i + k is true if input i has a bin above k. Each tree has a split per level, and 2^depth leaves.
template <std::size_t N, std::size_t... Level>
double eval_oblivious_forest(const std::size_t (&bins)[N], const std::uint32_t* splits, const std::int8_t* leaves,
                             std::size_t n_trees, std::index_sequence<Level...>) {
  constexpr std::size_t depth = sizeof...(Level);
  std::array<std::uint8_t, 256 * N> is_true{};
  for (std::size_t i = 0; i < N; ++i) std::fill_n(is_true.data() + 256 * i, bins[i], std::uint8_t{1});
  std::int32_t sum = 0;
  for (std::size_t tree = 0; tree < n_trees; ++tree, splits += depth, leaves += 1 << depth) {
    std::size_t leaf = 0;
    ((leaf = 2 * leaf + is_true[splits[depth - 1 - Level]]), ...);
    sum += leaves[leaf];
  }
  return sum;
}
