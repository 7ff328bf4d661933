// Run-time dispatch to the inner loops of the active instruction set.
//
// A topic's header in this directory declares a table of function pointers with STEELYARD_DECLARE_KERNELS. Its source
// is compiled once per instruction set, keeps its loops in an unnamed namespace inside steelyard::STEELYARD_ISA, and
// defines the table there.
//
// Those sources take pointers and lengths only. A standard container, or an inline function shared with the core, emits
// a weak AVX-512 symbol that the linker may select for every caller.
#pragma once

namespace steelyard {

enum class Isa { baseline, avx2, avx512 };

Isa get_active_isa();

}  // namespace steelyard

#if defined(STEELYARD_ISA)
#define STEELYARD_DECLARE_KERNELS(Table, name) \
  namespace STEELYARD_ISA {                    \
  extern const Table name;                     \
  }
#elif defined(STEELYARD_X86)
#define STEELYARD_DECLARE_KERNELS(Table, name)                                                 \
  namespace baseline {                                                                         \
  extern const Table name;                                                                     \
  }                                                                                            \
  namespace avx2 {                                                                             \
  extern const Table name;                                                                     \
  }                                                                                            \
  namespace avx512 {                                                                           \
  extern const Table name;                                                                     \
  }                                                                                            \
  inline const Table& name() {                                                                 \
    const Isa isa = get_active_isa();                                                          \
    return isa == Isa::avx512 ? avx512::name : isa == Isa::avx2 ? avx2::name : baseline::name; \
  }
#else
#define STEELYARD_DECLARE_KERNELS(Table, name) \
  namespace baseline {                         \
  extern const Table name;                     \
  }                                            \
  inline const Table& name() { return baseline::name; }
#endif
