// A vector is any type with size() and operator[], except a string.
template <class T, class = void>
struct IsVector : std::false_type {};

template <class T>
struct IsVector<T, std::void_t<decltype(std::declval<const T&>().size()), decltype(std::declval<const T&>()[0])>>
    : std::negation<std::is_convertible<const T&, std::string_view>> {};

// The class template of T with elements of type double, if it can be constructed with a size.
template <class T>
struct RebindVector {
  using type = std::vector<double>;
};

template <template <class...> class Vector, class... Parameters>
struct RebindVector<Vector<Parameters...>> {
  using type =
      std::conditional_t<std::is_constructible_v<Vector<double>, std::size_t>, Vector<double>, std::vector<double>>;
};

template <class First, class... Rest>
constexpr const auto& find_first_vector(const First& first, [[maybe_unused]] const Rest&... rest) {
  if constexpr (IsVector<First>::value) {
    return first;
  } else {
    return find_first_vector(rest...);
  }
}

template <class T>
void check_size([[maybe_unused]] const T& x, [[maybe_unused]] std::size_t size) {
  if constexpr (IsVector<T>::value) {
    if (static_cast<std::size_t>(x.size()) == size) return;
    throw std::invalid_argument("vector arguments must have equal sizes, got " + std::to_string(size) + " and " +
                                std::to_string(x.size()));
  }
}

template <class T>
decltype(auto) get_element(const T& x, [[maybe_unused]] std::size_t index) {
  if constexpr (IsVector<T>::value) {
    return x[index];
  } else {
    return x;
  }
}

// Calls `function` for each element of the vector arguments, or once if there are none. If it returns an array, the
// result is an array of vectors.
template <class Result, class... Parameters, class... Arguments>
auto broadcast(Result (*function)(Parameters...), const Arguments&... arguments) {
  const auto call = [&](std::size_t i) { return function(static_cast<Parameters>(get_element(arguments, i))...); };
  if constexpr (!(IsVector<Arguments>::value || ...)) {
    return call(0);
  } else {
    using Vector = typename RebindVector<std::decay_t<decltype(find_first_vector(arguments...))>>::type;
    const auto size = static_cast<std::size_t>(find_first_vector(arguments...).size());
    (check_size(arguments, size), ...);
    if constexpr (std::is_same_v<Result, double>) {
      Vector results(size);
      for (std::size_t i = 0; i < size; ++i) results[i] = call(i);
      return results;
    } else {
      std::array<Vector, std::tuple_size_v<Result>> results;
      results.fill(Vector(size));
      for (std::size_t i = 0; i < size; ++i) {
        const Result values = call(i);
        for (std::size_t k = 0; k < values.size(); ++k) results[k][i] = values[k];
      }
      return results;
    }
  }
}
