// The torch side of every operator: the device, and checked access to tensors' memory.
//
// Python gives users their error messages. The checks here keep a direct caller of
// torch.ops.fusedet from making a kernel read or write out of bounds.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <optional>
#include <vector>

#include "kernels/common.h"

#ifdef FUSEDET_CUDA
#define FUSEDET_DISPATCH_KEY CUDA
#else
#define FUSEDET_DISPATCH_KEY CPU
#endif

// The tests register the CUDA kernels, compiled for the host, under another name.
#ifndef FUSEDET_NAMESPACE
#define FUSEDET_NAMESPACE fusedet
#endif

// Opens a block that binds functions to the schemas in ops/schemas.py.
#define FUSEDET_BIND(library) \
  STABLE_TORCH_LIBRARY_IMPL(FUSEDET_NAMESPACE, FUSEDET_DISPATCH_KEY, library)

namespace fusedet {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::vector<int64_t>;

// Kernels index within one image's plane in 32 bits, and everything else in 64.
constexpr int64_t kMaxSide = 1 << 24, kMaxPixels = INT32_MAX;

inline Sizes sizes_of(const Tensor& tensor) { return tensor.sizes().vec(); }

inline Sizes image_sizes(const char* name, const Tensor& tensor) {
  const Sizes sizes = sizes_of(tensor);
  STD_TORCH_CHECK(sizes.size() == 4, "fusedet: ", name, " must have rank 4");
  STD_TORCH_CHECK(sizes[2] <= kMaxSide && sizes[3] <= kMaxSide && sizes[2] * sizes[3] <= kMaxPixels,
                  "fusedet: ", name, " is too large");
  return sizes;
}

// Whether the tensor is dense with dimension 1 innermost and the others in their order.
inline bool is_channels_last(const Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  int64_t expected = 1;
  const auto comes_next = [&](int64_t dim) {
    const bool fits = tensor.size(dim) == 1 || tensor.stride(dim) == expected;
    expected *= tensor.size(dim);
    return fits;
  };
  bool dense = comes_next(1);
  for (int64_t dim = tensor.dim() - 1; dim >= 2; --dim) dense &= comes_next(dim);
  return dense && comes_next(0);
}

// A large result is fresh memory, and faulting it in 4 KB at a time costs more than computing it.
inline Tensor prefer_huge_pages(Tensor tensor) {
#if defined(__linux__) && !defined(FUSEDET_CUDA)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  const uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (start + tensor.numel() * tensor.element_size()) / kHugePage * kHugePage;
  // Only advice: it may be refused.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return tensor;
}

// In torch 2.11 the stable ABI gives no cause for a failure, so the others are ruled out here.
template <typename Allocate>
Tensor allocated(const Sizes& sizes, const Allocate& allocate) {
  try {
    return prefer_huge_pages(allocate());
  } catch (const std::runtime_error& error) {
    int64_t bytes = sizeof(double);
    for (const int64_t size : sizes) {
      STD_TORCH_CHECK(size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes),
                      "fusedet: a result's size is negative or beyond 64 bits");
    }
    check_device();
    throw std::runtime_error(std::string("fusedet: out of memory: ") + error.what());
  }
}

inline void* memory_of(const Tensor& result) {
  return result.numel() ? result.data_ptr() : nullptr;
}

// One call of an operator. Its main input sets the element type and the current device.
class Call {
 public:
  explicit Call(const Tensor& input)
      : input_(input)
#ifdef FUSEDET_CUDA
        ,
        guard_(input.get_device_index())
#endif
  {
    STD_TORCH_CHECK(input.dim() >= 2, "fusedet: expected a tensor of rank 2 or more, got rank ",
                    input.dim());
  }

  Context context() const {
    void* stream = nullptr;
#ifdef FUSEDET_CUDA
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(input_.get_device_index(), &stream));
#endif
    return {dtype(), stream};
  }

  ScalarType element_type() const { return input_.scalar_type(); }

  ScalarType math_type() const {
    return dtype() == Dtype::kFloat64 ? ScalarType::Double : ScalarType::Float;
  }

  // The memory of a channels-last tensor of the input's type; null if it is absent.
  void* activation(const char* name, const OptionalTensor& tensor, const Sizes& sizes) const {
    return image(name, tensor, sizes, element_type());
  }

  // The same, for a tensor of another type.
  void* image(const char* name, const OptionalTensor& tensor, const Sizes& sizes,
              ScalarType type) const {
    STD_TORCH_CHECK(!tensor || (tensor->dim() >= 2 && is_channels_last(*tensor)), "fusedet: ", name,
                    " must be dense and channels-last");
    return memory(name, tensor, sizes, type);
  }

  // The memory of a contiguous tensor; null if it is absent.
  void* table(const char* name, const OptionalTensor& tensor, const Sizes& sizes,
              ScalarType type) const {
    STD_TORCH_CHECK(!tensor || tensor->is_contiguous(), "fusedet: ", name, " must be contiguous");
    return memory(name, tensor, sizes, type);
  }

  // The memory of a tensor that is dense in its last dimension, with any other strides.
  void* rows(const char* name, const Tensor& tensor, const Sizes& sizes, ScalarType type) const {
    void* data = memory(name, tensor, sizes, type);
    STD_TORCH_CHECK(
        tensor.numel() == 0 || sizes.back() == 1 || tensor.stride(tensor.dim() - 1) == 1,
        "fusedet: ", name, " must be dense in its last dimension");
    return data;
  }

  Tensor allocate(const Sizes& sizes, ScalarType type) const {
    return allocated(sizes, [&] { return torch::stable::new_empty(input_, sizes, type); });
  }

  // A channels-last [N, C, H, W] tensor of the input's type, which is no view of another.
  Tensor allocate_image(const Sizes& sizes) const {
    const int64_t strides[] = {sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]};
    int32_t type, device;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(input_.get(), &type));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(input_.get(), &device));
    return allocated(sizes, [&] {
      AtenTensorHandle handle;
      TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(4, sizes.data(), strides, type, device,
                                                      input_.get_device_index(), &handle));
      return Tensor(handle);
    });
  }

  // Of the input's type, and channels-last at rank 4. An unwanted result has no elements.
  Tensor allocate_if(bool wanted, const Sizes& sizes) const {
    if (wanted && sizes.size() == 4) return allocate_image(sizes);
    return allocate(wanted ? sizes : Sizes{0}, element_type());
  }

  Tensor allocate_math_if(bool wanted, const Sizes& sizes) const {
    return allocate(wanted ? sizes : Sizes{0}, math_type());
  }

  Tensor allocate_like_input() const {
    return allocated(sizes_of(input_), [&] { return torch::stable::empty_like(input_); });
  }

 private:
  Dtype dtype() const {
    switch (input_.scalar_type()) {
      case ScalarType::Float:
        return Dtype::kFloat32;
      case ScalarType::Double:
        return Dtype::kFloat64;
      case ScalarType::Half:
        return Dtype::kFloat16;
      case ScalarType::BFloat16:
        return Dtype::kBFloat16;
      default:
        throw std::runtime_error("fusedet: expected float16, bfloat16, float32 or float64");
    }
  }

  void* memory(const char* name, const OptionalTensor& tensor, const Sizes& sizes,
               ScalarType type) const {
    if (!tensor) return nullptr;
    STD_TORCH_CHECK(tensor->sizes().equals(sizes), "fusedet: ", name, " has the wrong shape");
    STD_TORCH_CHECK(tensor->scalar_type() == type, "fusedet: ", name, " has the wrong dtype");
    STD_TORCH_CHECK(tensor->device() == input_.device(), "fusedet: ", name,
                    " is on another device");
    return tensor->data_ptr();
  }

  const Tensor& input_;
#ifdef FUSEDET_CUDA
  torch::stable::accelerator::DeviceGuard guard_;
#endif
};

}  // namespace fusedet
