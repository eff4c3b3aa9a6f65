# The CUDA back end. Where it cannot be built, the reason is installed for `kgfast info`.
set(KGFAST_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON (or fail) or OFF")

include(CheckLanguage)
include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)

set(cuda_flags --extended-lambda -Wno-deprecated-gpu-targets --threads=0)
set(CMAKE_CUDA_STANDARD 17)
# A static runtime needs only the driver, whichever CUDA release torch brings.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

if(NOT KGFAST_CUDA)
  set(cuda_problem "this build was made with KGFAST_CUDA=OFF")
else()
  set(requested_architectures "$ENV{CUDAARCHS}")
  if(DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(requested_architectures "${CMAKE_CUDA_ARCHITECTURES}")
  endif()
  unset(ENV{CUDAARCHS}) # or check_language would fail on `native` where there is no GPU
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(cuda_problem "no working nvcc was found when kgfast was built")
  else()
    select_cuda_architectures(CMAKE_CUDA_ARCHITECTURES "${requested_architectures}")
    enable_language(CUDA)
    # The probe has the kernels' own architectures and flags.
    try_compile(probe_compiles ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_LIST_DIR}/cuda_probe.cu
                COMPILE_DEFINITIONS -DKG_CUDA ${cuda_flags}
                CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/csrc
                OUTPUT_VARIABLE probe_output)
    if(NOT probe_compiles)
      message(STATUS "${probe_output}")
      string(REGEX MATCH "(error|fatal) *:[^\n]*" first_error "${probe_output}")
      string(CONCAT cuda_problem "nvcc ${CMAKE_CUDA_COMPILER_VERSION} could not compile the "
                    "kernels for architectures ${CMAKE_CUDA_ARCHITECTURES} (${first_error})")
    endif()
  endif()
  if(cuda_problem AND NOT KGFAST_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "KGFAST_CUDA is ON, but ${cuda_problem}")
  endif()
endif()

if(cuda_problem)
  message(STATUS "No CUDA kernels: ${cuda_problem}")
  file(WRITE ${PROJECT_BINARY_DIR}/no_cuda.txt "${cuda_problem}")
  install(FILES ${PROJECT_BINARY_DIR}/no_cuda.txt DESTINATION _kgfast)
  return()
endif()

message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
# One translation unit, so that CUB is parsed once per architecture.
file(GLOB cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu)
list(TRANSFORM cuda_sources REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
list(JOIN includes "" includes)
set(cuda_unit ${PROJECT_BINARY_DIR}/cuda_kernels.cu)
file(CONFIGURE OUTPUT ${cuda_unit} CONTENT "${includes}")

add_bindings(cuda_bindings is_cuda)
target_compile_definitions(cuda_bindings PUBLIC KG_CUDA)
add_back_end(cuda cuda_bindings ${cuda_unit})
target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
