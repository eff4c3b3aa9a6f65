cmake_minimum_required(VERSION 3.24)
project(kgfast LANGUAGES CXX)

option(KGFAST_WERROR "Treat warnings as errors" OFF)
set(KGFAST_LEVELS "avx2;avx512;amx" CACHE STRING "The instruction levels to build beside baseline")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
# Link-time optimisation could move wide instructions into code that must run everywhere.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(CheckCXXCompilerFlag)

add_library(openmp INTERFACE)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang") # see csrc/cpu/openmp.h
  # A simd directive is a hint, and clang warns of each loop that it leaves scalar.
  target_compile_options(openmp INTERFACE -fopenmp-simd -Wno-pass-failed)
  target_link_libraries(openmp INTERFACE gomp)
else()
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(openmp INTERFACE OpenMP::OpenMP_CXX)
endif()

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${KGFAST_WERROR})

# The bindings for one device, whose tensors have `tensor_attribute` set.
function(add_bindings name tensor_attribute)
  add_library(${name} OBJECT csrc/common/module.cpp)
  target_link_libraries(${name} PRIVATE pybind11::module)
  target_compile_definitions(${name} PRIVATE KG_TENSOR_IS_HERE="${tensor_attribute}")
  # They do no arithmetic, and compile in half the time with -O1.
  target_compile_options(${name} PRIVATE -O1 -fvisibility=hidden)
endfunction()

# The modules go to a package of their own, which a checkout's kgfast/ directory does not shadow.
function(add_back_end name bindings)
  pybind11_add_module(${name} csrc/common/entry_point.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE ${bindings})
  target_compile_definitions(${name} PRIVATE KG_ENTRY_POINT=PyInit_${name})
  install(TARGETS ${name} LIBRARY DESTINATION _kgfast)
endfunction()

add_bindings(cpu_bindings is_cpu)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
function(add_cpu_level name)
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("${flags}" compiles_${name})
  if(compiles_${name} AND (name STREQUAL "baseline" OR name IN_LIST KGFAST_LEVELS))
    add_back_end(${name} cpu_bindings ${cpu_sources})
    target_compile_options(${name} PRIVATE ${ARGN} -fno-math-errno -fno-trapping-math
                                           -ffp-contract=fast)
    target_link_libraries(${name} PRIVATE openmp)
  endif()
endfunction()

add_cpu_level(baseline -fopenmp-simd)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mtune=haswell)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
             -mprefer-vector-width=512)
  add_cpu_level(avx2 ${avx2})
  add_cpu_level(avx512 ${avx512})
  add_cpu_level(amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
endif()

include(cmake/cuda.cmake)

install(FILES _kgfast_main.py DESTINATION .)
