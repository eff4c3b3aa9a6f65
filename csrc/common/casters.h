// Python values to kernel arguments. Tensors are read through their Python attributes, so that the
// extension needs no libtorch and one build serves every torch release.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <chrono>
#include <string>
#include <type_traits>

#include "common/conve_kernels.h"
#include "common/path_kernels.h"
#include "common/propagation_kernels.h"

namespace kgfast {

template <class T>
constexpr const char* dtype_name() {
  if constexpr (std::is_same_v<T, float>) return "torch.float32";
  if constexpr (std::is_same_v<T, double>) return "torch.float64";
  if constexpr (std::is_same_v<T, Index>) return "torch.int64";
  if constexpr (std::is_same_v<T, std::int32_t>) return "torch.int32";
  if constexpr (std::is_same_v<T, std::int16_t>) return "torch.int16";
  if constexpr (std::is_same_v<T, Bfloat16>) return "torch.bfloat16";
  return "torch.bool";
}

// Creating an attribute name for each tensor would cost more than a small kernel.
inline pybind11::handle intern_string(const char* name) { return PyUnicode_InternFromString(name); }

template <class T>
bool is_dtype(pybind11::object dtype) {
  static pybind11::handle cached_dtype;  // torch has one object for each
  if (!cached_dtype && std::string(pybind11::str(dtype)) == dtype_name<T>())
    cached_dtype = dtype.inc_ref();
  return dtype.is(cached_dtype);
}

// A vector is read as a matrix of one row.
template <class T>
Matrix<T> read_tensor(pybind11::handle tensor, std::size_t dimensions) {
  if (tensor.is_none()) return {};
  const auto require = [](bool condition, const char* requirement) {
    if (!condition)
      throw pybind11::type_error(std::string("a kernel needs a tensor with ") + requirement);
  };
  static const pybind11::handle kDtype = intern_string("dtype"),
                                kIsOnDevice = intern_string(KG_TENSOR_IS_HERE),
                                kShape = intern_string("shape"), kStride = intern_string("stride"),
                                kAddress = intern_string("data_ptr");
  using Element = std::remove_const_t<T>;
  require(is_dtype<Element>(tensor.attr(kDtype)), dtype_name<Element>());
  require(tensor.attr(kIsOnDevice).template cast<bool>(), KG_TENSOR_IS_HERE);
  const pybind11::tuple shape = tensor.attr(kShape), strides = tensor.attr(kStride)();
  require(shape.size() == dimensions, dimensions == 1 ? "one dimension" : "two dimensions");
  const auto address = tensor.attr(kAddress)().template cast<std::uintptr_t>();
  require(address % alignof(T) == 0, "aligned elements");
  const Matrix<T> matrix{reinterpret_cast<T*>(address),
                         dimensions == 1 ? 1 : shape[0].cast<Index>(),
                         shape[dimensions - 1].cast<Index>(), strides[0].cast<Index>()};
  require(matrix.rows == 0 || matrix.columns <= 1 || strides[dimensions - 1].cast<Index>() == 1,
          "contiguous rows");
  return matrix;
}

// Checks at most ten times a second, since acquiring the GIL may block.
inline void check_interrupt() {
  thread_local std::chrono::steady_clock::time_point next_check;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_check || !PyGILState_GetThisThreadState()) return;
  next_check = now + std::chrono::milliseconds(100);
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

// Converts a tuple to the struct whose fields it lists.
template <class Struct, class... Fields>
struct StructCaster {
  PYBIND11_TYPE_CASTER(Struct, pybind11::detail::const_name("tuple"));
  bool load(pybind11::handle source, bool) {
    value = std::apply([](Fields... fields) { return Struct{fields...}; },
                       source.cast<std::tuple<Fields...>>());
    return true;
  }
};

}  // namespace kgfast

namespace pybind11::detail {

template <class T>
struct type_caster<kgfast::Matrix<T>> {
  PYBIND11_TYPE_CASTER(kgfast::Matrix<T>, const_name("Tensor"));
  bool load(handle source, bool) {
    value = kgfast::read_tensor<T>(source, 2);
    return true;
  }
};

template <class T>
struct type_caster<kgfast::Vector<T>> {
  PYBIND11_TYPE_CASTER(kgfast::Vector<T>, const_name("Tensor"));
  bool load(handle source, bool) {
    const auto row = kgfast::read_tensor<T>(source, 1);
    value = {row.data, row.columns};
    return true;
  }
};

template <class T>
struct type_caster<kgfast::OwnedArray<T>> {
  PYBIND11_TYPE_CASTER(kgfast::OwnedArray<T>, const_name("ndarray"));
  static handle cast(const kgfast::OwnedArray<T>& array, return_value_policy, handle) {
    using Pointer = std::shared_ptr<T>;
    const capsule owner(new Pointer(array.data), [](void* p) { delete static_cast<Pointer*>(p); });
    return array_t<T>(array.size, array.data.get(), owner).release();
  }
};

template <>
struct type_caster<kgfast::Launch> {
  PYBIND11_TYPE_CASTER(kgfast::Launch, const_name("tuple"));
  bool load(handle source, bool) {
    const auto [faults, threads, device, stream] =
        source.cast<std::tuple<std::uintptr_t, int, int, std::uintptr_t>>();
    value = {{reinterpret_cast<kgfast::Index*>(faults)},
             threads,
             device,
             reinterpret_cast<void*>(stream),
             kgfast::check_interrupt};
    return true;
  }
};

}  // namespace pybind11::detail

#define KG_STRUCT(Struct, ...)                              \
  namespace kgfast {                                        \
  using Struct##Caster = StructCaster<Struct, __VA_ARGS__>; \
  }                                                         \
  template <>                                               \
  struct pybind11::detail::type_caster<kgfast::Struct> : kgfast::Struct##Caster {}

KG_STRUCT(Dropout, float, Ids, Index);
KG_STRUCT(Targets, Matrix<const Index>, Index, Vector<const float>, float, Ids, Matrix<const bool>);
KG_STRUCT(RowLosses, Vector<float>, Vector<float>);
KG_STRUCT(Ragged, Ids, Ids);
KG_STRUCT(Filter, Vector<const float>, Vector<const bool>, Ragged);
KG_STRUCT(Edges, Ids, Nodes, Vector<const float>, Nodes);
KG_STRUCT(WalkTables, Ids, Nodes, Vector<const std::int16_t>, Matrix<const double>);
KG_STRUCT(WalkOptions, double, double, Ids, bool, Index, Index);
KG_STRUCT(SkipgramOptions, Index, Index, Index, Ids, float, float, Index, Index);
KG_STRUCT(MarginBatch, Input, Input, Matrix<const Index>, Ids, Vector<const bool>, Input);
KG_STRUCT(MarginOptions, float, int, float, bool, float);
KG_STRUCT(MarginGradients, Output, Output, Output, Vector<Index>, Vector<Index>);
KG_STRUCT(SparseTable, Output, Output, Vector<std::int32_t>);
KG_STRUCT(Pooling, Edges, Input, Ids, Ids, Input, bool);
KG_STRUCT(Bases, Input, Input, bool);
KG_STRUCT(CellStep, Output, Input, Dropout);
KG_STRUCT(Frontier, Ids, Nodes);
KG_STRUCT(Traversal, Edges, Index, Frontier, Ids, Index, Matrix<const Index>);
KG_STRUCT(RowIndex, Matrix<const std::int32_t>, Matrix<const Index>);
KG_STRUCT(MessageFactors, Input, Input);
KG_STRUCT(MessageGradients, Output, Output, Vector<float>);
#ifdef KG_CUDA
KG_STRUCT(SweepState, Input, Output, Matrix<double>, Matrix<double>, Matrix<double>);
#else
KG_STRUCT(TransposedGraph, Edges, Vector<const float>, Nodes, Nodes);
KG_STRUCT(Seeds, Ragged, Vector<const float>, double, double);
KG_STRUCT(RwrOutputs, Output, Matrix<Index>, Vector<const bool>, Vector<float>);
KG_STRUCT(PathGraph, Edges, Edges, Vector<const double>, Index);
KG_STRUCT(PathQueries, Ragged, Ragged, Vector<const double>);
KG_STRUCT(PathOptions, Matrix<const Index>, Index);
KG_STRUCT(PathWeights, Vector<const float>, int);
KG_STRUCT(NegativeOptions, Ragged, Ragged, Vector<const float>, Vector<const bool>, Index, Index);
KG_STRUCT(Convolution, Input, Index, Input);
KG_STRUCT(BatchNorm, Input, Vector<const float>, Vector<const float>, Vector<float>, Vector<float>,
          bool, float, bool, Dropout);
KG_STRUCT(NodeUpdate, Input, Ids, Input, Vector<const float>, Input, Input);
KG_STRUCT(NodeUpdateGradients, Output, Output, Output, Output);
KG_STRUCT(Operand, Input, bool);
KG_STRUCT(Gradients, Output, Output, Vector<float>, bool);
KG_STRUCT(Sampling, float, Ids, Index);
#endif
