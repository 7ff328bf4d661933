#include "core/isa.hpp"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace steelyard {
namespace {

constexpr const char* names[] = {"baseline", "avx2", "avx512"};

Isa detect_widest_isa() {
#ifdef STEELYARD_X86
  __builtin_cpu_init();
  const bool v3 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool v4 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
  if (v3) return v4 ? Isa::avx512 : Isa::avx2;
#endif
  return Isa::baseline;
}

std::atomic<Isa> active{detect_widest_isa()};

}  // namespace

Isa get_active_isa() { return active.load(std::memory_order_relaxed); }

std::string get_active_isa_name() { return names[static_cast<int>(get_active_isa())]; }

std::vector<std::string> list_supported_isas() { return {names, names + static_cast<int>(detect_widest_isa()) + 1}; }

void use_isa(const std::string& name) {
  const auto supported = list_supported_isas();
  const auto match = std::find(supported.begin(), supported.end(), name);
  if (match == supported.end()) {
    std::string message = "instruction set '" + name + "' is not available; this processor runs:";
    for (const auto& other : supported) message += " " + other;
    throw std::invalid_argument(message);
  }
  active = static_cast<Isa>(match - supported.begin());
}

}  // namespace steelyard
