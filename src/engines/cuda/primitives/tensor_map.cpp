#include "engines/cuda/primitives/tensor_map.h"

#include <algorithm>

#include "core/error.h"
#include "engines/cuda/kernels.h"

namespace doppio::cuda {
namespace {

CUtensorMapDataType TypeOf(Value tensor) {
  if (tensor->type == DType::kByte) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (tensor->type == DType::kFloat) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  return tensor->type == DType::kHalf ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                      : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
}

CUtensorMapSwizzle SwizzleOf(int row_bytes) {
  if (row_bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  return row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

// How far the traversal's last pixel is beyond the image's.
int Overhang(Value image, const std::array<Traversal, 2>& axes, int axis) {
  const auto [start, stride, count] = axes[axis];
  return start + (count - 1) * stride + 1 - static_cast<int>(image->shape[2 + axis]);
}

}  // namespace

std::optional<std::array<Traversal, 2>> TraversalOf(const Window& window, Value x,
                                                    const Shape& results, bool halo) {
  constexpr int kMostOffset = 127, kMostStride = 8;
  std::array<Traversal, 2> axes{};
  for (const int i : {0, 1}) {
    const auto [kernel, stride, pad, dilation] = window.axis[i];
    const auto inputs = static_cast<int>(x->shape[2 + i]), outputs = static_cast<int>(results[i]);
    const int reach = (kernel - 1) * dilation;
    if (halo && (stride > 1 || pad < 0 || window.taps() == 1)) return std::nullopt;
    axes[i] = {-pad, stride,
               halo ? std::max({outputs, inputs + pad, outputs + reach - pad}) : outputs};
    if (stride > kMostStride ||
        std::max({reach, std::abs(pad), std::abs(Overhang(x, axes, i))}) > kMostOffset) {
      return std::nullopt;
    }
  }
  if (x->items() * axes[0].count * axes[1].count > kMaxCount / 2) return std::nullopt;
  return axes;
}

CUtensorMap PixelMap(Value image, const std::array<Traversal, 2>& axes, int pixels, int row_bytes) {
  static auto* const encode =
      DriverFunction<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(image->shape[axis]); };
  const cuuint64_t sizes[] = {size(1), size(3), size(2), size(0)};
  const cuuint64_t pitch = RoundUp(image->pitch() * SizeOf(image->type), kVectorBytes);
  const cuuint64_t strides[] = {pitch, pitch * size(3), pitch * size(3) * size(2)};
  const int lower[] = {axes[1].start, axes[0].start};
  const int upper[] = {Overhang(image, axes, 1), Overhang(image, axes, 0)};
  const cuuint32_t steps[] = {1, static_cast<cuuint32_t>(axes[1].stride),
                              static_cast<cuuint32_t>(axes[0].stride), 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, TypeOf(image), 4, image->data, sizes, strides, lower, upper,
      row_bytes / SizeOf(image->type), pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      SwizzleOf(row_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Require(status == CUDA_SUCCESS, "CUDA failed to map an image of ", image->shape, ": error ",
          status);
  return map;
}

CUtensorMap BoxMap(Value tensor, const std::vector<MapAxis>& axes) {
  static auto* const encode =
      DriverFunction<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  std::vector<cuuint64_t> sizes, strides;
  std::vector<cuuint32_t> box, steps(axes.size(), 1);
  for (const MapAxis& axis : axes) {
    sizes.push_back(axis.size);
    strides.push_back(axis.stride_bytes);
    box.push_back(axis.box);
  }
  CUtensorMap map;
  const CUresult status = encode(
      &map, TypeOf(tensor), axes.size(), tensor->data, sizes.data(), strides.data() + 1, box.data(),
      steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, SwizzleOf(axes[0].box * SizeOf(tensor->type)),
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Require(status == CUDA_SUCCESS, "CUDA failed to map a tensor of ", tensor->shape, ": error ",
          status);
  return map;
}

}  // namespace doppio::cuda
