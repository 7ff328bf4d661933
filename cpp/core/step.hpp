// One operation of a model: it maps input columns of a block of rows to one or more output columns.
#pragma once

#include <cstddef>
#include <functional>
#include <new>
#include <span>
#include <stdexcept>
#include <vector>

#include "simd/model.hpp"

namespace steelyard {

struct Step {
  Index n_inputs;
  Index scratch_bytes;
  double nanoseconds_per_row;  // an estimate, used to choose the thread count
  // `out` overlaps no input, and `scratch` is aligned to 64 bytes. It may be called from several threads at once.
  std::function<void(const double* const* inputs, Index n_rows, double* out, std::byte* scratch)> run;

  // The index of an input among `knots`. `run` receives both outputs of each `make_position_step` after its inputs, so
  // that steps share their searches.
  struct Position {
    Index input;
    std::vector<double> knots;
  };
  std::vector<Position> positions = {};
  Index n_outputs = 1;  // output k goes to out + k * slot_pitch
};

// A model may come from a corrupt file, so every step validates its arrays before it uses an index.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
struct CacheLineAllocator {
  using value_type = T;
  CacheLineAllocator() = default;
  template <class U>
  CacheLineAllocator(const CacheLineAllocator<U>&) {}
  T* allocate(std::size_t n) { return static_cast<T*>(::operator new(n * sizeof(T), std::align_val_t{64})); }
  void deallocate(T* data, std::size_t) { ::operator delete(data, std::align_val_t{64}); }
  bool operator==(const CacheLineAllocator&) const = default;
};

template <class T>
using Aligned = std::vector<T, CacheLineAllocator<T>>;

}  // namespace steelyard
