#include "engines/views.h"

#include <algorithm>

#include "core/error.h"

namespace doppio {

ImageView::ImageView(Value value) : elements(value) {
  if (value == nullptr) return;
  items = static_cast<int>(value->items());
  channels = static_cast<int>(value->channels());
  pixels = static_cast<int>(value->pixels());
  item_stride = value->rank() > 0 ? value->strides[0] : 0;
  channel_stride = channels > 1 ? value->strides[1] : 1;
  for (int axis = 2; axis < value->rank(); ++axis) {
    if (value->shape[axis] > 1) pixel_stride = value->strides[axis];
  }
}

MomentsOutput::MomentsOutput(const Moments& op)
    : mean(DataOf(op.mean)),
      variance(DataOf(op.variance)),
      mean_sum(DataOf(op.running.mean_sum)),
      variance_sum(DataOf(op.running.variance_sum)),
      weight(DataOf(op.running.weight)),
      fraction(op.running.fraction) {
  const auto values = static_cast<double>(RowsOf(op.x));
  unbias = static_cast<float>(values > 1 ? values / (values - 1) : 1);
}

LoopNest::LoopNest(const Shape& domain, std::initializer_list<Value> tensors) {
  struct Axis {
    int64_t size;
    std::array<int64_t, kTensors> stride{};
  };
  std::vector<Axis> axes;
  for (int index = 0; index < domain.rank(); ++index) {
    if (domain[index] == 1) continue;
    Axis& axis = axes.emplace_back(Axis{domain[index]});
    std::ranges::transform(tensors, axis.stride.begin(), [&](Value tensor) {
      return tensor != nullptr && tensor->shape[index] > 1 ? tensor->strides[index] : 0;
    });
  }
  std::ranges::stable_sort(axes, std::greater(), &Axis::stride);

  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    const auto continues = [&](int64_t outer, int64_t inner) { return outer == inner * axis.size; };
    if (!merged.empty() && std::ranges::equal(merged.back().stride, axis.stride, continues)) {
      merged.back() = {merged.back().size * axis.size, axis.stride};
    } else {
      merged.push_back(axis);
    }
  }
  if (merged.empty()) merged.push_back({1});
  Require(merged.size() <= kMaxRank, "a blob of shape ", domain, " is cut or broadcast along over ",
          kMaxRank, " axes; merge some with Reshape first");
  for (const Axis& axis : merged) {
    size[rank] = static_cast<int>(axis.size);
    for (int t = 0; t < kTensors; ++t) stride[t][rank] = axis.stride[t];
    ++rank;
  }
}

}  // namespace doppio
