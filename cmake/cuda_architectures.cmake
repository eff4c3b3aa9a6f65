# Selects the GPU architectures to compile for.

# The kernels use atomicAdd(double*), which needs compute capability 6.0.
set(KGFAST_MIN_CUDA_ARCHITECTURE 60)

# Sets `result` to the architectures that nvcc supports, from the minimum up, in ascending order.
function(list_supported_architectures result)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE listing)
  string(REGEX MATCHALL "[0-9]+" listed ${listing})
  set(supported "")
  foreach(architecture IN LISTS listed)
    if(architecture GREATER_EQUAL KGFAST_MIN_CUDA_ARCHITECTURE)
      list(APPEND supported ${architecture})
    endif()
  endforeach()
  list(SORT supported COMPARE NATURAL)
  set(${result} ${supported} PARENT_SCOPE)
endfunction()

# Sets `result` to the newest `supported` architecture that each of this machine's GPUs can run.
function(list_present_architectures result supported)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  RESULT_VARIABLE query_failed OUTPUT_VARIABLE listing ERROR_QUIET)
  set(capabilities "")
  if(NOT query_failed)
    string(REPLACE "." "" listing "${listing}")
    string(REGEX MATCHALL "[0-9]+" capabilities "${listing}")
  endif()
  set(present "")
  list(REVERSE supported)
  foreach(capability IN LISTS capabilities)
    foreach(architecture IN LISTS supported)
      if(architecture LESS_EQUAL capability)
        list(APPEND present ${architecture})
        break()
      endif()
    endforeach()
  endforeach()
  set(${result} ${present} PARENT_SCOPE)
endfunction()

# Sets `result` to a value for CMAKE_CUDA_ARCHITECTURES. `requested` is such a value, or empty.
# CMake's own `all` and `all-major` would include architectures below the minimum.
function(select_cuda_architectures result requested)
  list_supported_architectures(supported)
  list(GET supported 0 oldest)
  if(requested STREQUAL "all")
    set(selected ${supported})
  elseif(requested STREQUAL "all-major")
    set(selected ${supported})
    list(FILTER selected INCLUDE REGEX "0$|^${oldest}$")
  elseif(requested STREQUAL "" OR requested STREQUAL "native")
    list_present_architectures(selected "${supported}")
    if(NOT selected)
      set(selected ${oldest}) # its PTX runs on every later GPU
    endif()
  else()
    set(${result} ${requested} PARENT_SCOPE)
    return()
  endif()
  # Machine code for each, and PTX for the newest.
  list(REMOVE_DUPLICATES selected)
  list(SORT selected COMPARE NATURAL)
  list(POP_BACK selected newest)
  list(TRANSFORM selected APPEND "-real")
  set(${result} ${selected} ${newest} PARENT_SCOPE)
endfunction()
