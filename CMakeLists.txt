cmake_minimum_required(VERSION 3.20...4.5)
project(steelyard LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # it could move code between instruction sets

find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

find_package(xsimd 14 CONFIG QUIET)
if(NOT xsimd_FOUND)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('pythran').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE pythran_dir COMMAND_ERROR_IS_FATAL ANY)
  # A copy keeps the path stable across pip's temporary build environments, and pythran's other headers out.
  file(COPY "${pythran_dir}/xsimd" DESTINATION "${CMAKE_BINARY_DIR}/include")
  add_library(xsimd INTERFACE)
  target_include_directories(xsimd SYSTEM INTERFACE "${CMAKE_BINARY_DIR}/include")
endif()

include_directories(cpp)
if(NOT MSVC)
  # Fused multiply-adds are written out, so a vector loop and its tail round alike.
  add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
endif()

option(STEELYARD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(STEELYARD_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()

file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS cpp/simd/*.cpp)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS cpp/core/*.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS cpp/bindings/*.cpp)

add_library(steelyard_core STATIC ${core_sources})
if(OpenMP_CXX_FOUND)
  target_link_libraries(steelyard_core PUBLIC OpenMP::OpenMP_CXX)
endif()

# Compiles cpp/simd for one instruction set. Renaming xsimd's namespace keeps the linker from
# sharing an out-of-line helper between sets.
function(add_instruction_set name)
  add_library(simd_${name} OBJECT ${simd_sources})
  target_compile_definitions(simd_${name} PRIVATE STEELYARD_ISA=${name} xsimd=xsimd_${name})
  target_compile_options(simd_${name} PRIVATE ${ARGN})
  target_link_libraries(simd_${name} PRIVATE xsimd)
  target_sources(steelyard_core PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT MSVC AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_compile_definitions(STEELYARD_X86)
  add_instruction_set(avx2 -march=x86-64-v3)
  add_instruction_set(avx512 -march=x86-64-v4 -mprefer-vector-width=512)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # GCC 12 warns about its own AVX-512 headers.
    target_compile_options(simd_avx512 PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
endif()

pybind11_add_module(_core OPT_SIZE ${binding_sources})
target_link_libraries(_core PRIVATE steelyard_core)
install(TARGETS _core LIBRARY DESTINATION steelyard)
