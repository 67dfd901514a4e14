#include "layers/fillers.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/storage.h"
#include "core/threads.h"

namespace doppio {
namespace {

float Fan(const caffe::FillerParameter& param, const Shape& shape) {
  const auto per = [&](int axis) {
    const int64_t size = axis < shape.rank() ? shape[axis] : 1;
    return static_cast<float>(shape.Count()) / static_cast<float>(std::max<int64_t>(size, 1));
  };
  if (param.variance_norm() == caffe::FillerParameter::AVERAGE) return (per(0) + per(1)) / 2;
  return per(param.variance_norm() == caffe::FillerParameter::FAN_IN ? 0 : 1);
}

// w[y, x] = (1 - |x / f - c|) * (1 - |y / f - c|), with f = ceil(k / 2) and c = (k - 1) / 2f.
std::vector<float> BilinearKernel(const Shape& shape) {
  Require(shape.rank() == 4 && shape[2] == shape[3], "the bilinear filler needs a square kernel, ",
          "but the blob's shape is ", shape);
  const int64_t k = shape[3];
  const auto f = static_cast<double>(CeilDiv(k, 2));
  const auto weight = [&](int64_t at) {
    return 1 - std::abs(static_cast<double>(2 * at - (k - 1)) / (2 * f));
  };
  std::vector<float> kernel(k * k);
  for (int64_t i = 0; i < k * k; ++i) kernel[i] = static_cast<float>(weight(i / k) * weight(i % k));
  return kernel;
}

}  // namespace

Filler::Filler(const caffe::FillerParameter& param, const Shape& shape) : shape(shape) {
  RequireValidShape(shape);
  const std::string& type = param.type();
  if (type == "constant") {
    pattern = {param.value()};
  } else if (type == "bilinear") {
    pattern = BilinearKernel(shape);
  } else if (type == "uniform") {
    Require(param.min() <= param.max(), "the uniform filler's min: ", param.min(),
            " is above its max: ", param.max());
    distribution = {Distribution::kUniform, param.min(), param.max()};
  } else if (type == "gaussian") {
    Require(param.std() >= 0, "the gaussian filler's std: ", param.std(), " is negative");
    distribution = {Distribution::kGaussian, param.mean(), param.std()};
  } else if (type == "xavier") {
    const float limit = std::sqrt(3 / Fan(param, shape));
    distribution = {Distribution::kUniform, -limit, limit};
  } else if (type == "msra") {
    distribution = {Distribution::kGaussian, 0, std::sqrt(2 / Fan(param, shape))};
  } else if (type == "positive_unitball") {
    distribution = {Distribution::kUniform, 0, 1};
    rows_sum_to_one = true;
  } else {
    const std::vector<std::string> types{"constant", "bilinear", "uniform",          "gaussian",
                                         "xavier",   "msra",     "positive_unitball"};
    Fail("there is no filler type ", Quoted(type), ChooseOneOf(type, types));
  }
  if (param.sparse() < 0) return;
  Require(type == "gaussian" && shape.rank() > 0, "sparse: ", param.sparse(),
          " is only for the gaussian filler, on a blob with axes; remove it");
  kept_share = static_cast<float>(param.sparse()) / static_cast<float>(shape[0]);
}

void Filler::Fill(uint64_t seed, float* values) const {
  const int64_t count = shape.Count();
  if (!distribution) {
    for (int64_t i = 0; i < count; i += std::ssize(pattern)) std::ranges::copy(pattern, values + i);
    return;
  }
  const Distribution keep{Distribution::kBernoulli, kept_share};
  ParallelFor(CeilDiv(count, 4), 1 << 12, [&](int64_t begin, int64_t end) {
    for (auto quad = static_cast<uint32_t>(begin); quad < end; ++quad) {
      const RandomWords words = Philox(seed, quad, 0, 0, 0);
      const RandomWords coins = kept_share < 1 ? Philox(seed, quad, 1, 0, 0) : RandomWords{};
      for (int k = 0; k < 4 && 4 * quad + k < count; ++k) {
        values[4 * quad + k] = keep.Draw(coins, k) != 0 ? distribution->Draw(words, k) : 0;
      }
    }
  });
  const int64_t width = shape.Count(1);
  for (float* row = values; rows_sum_to_one && row < values + count; row += width) {
    const auto sum = static_cast<float>(std::accumulate(row, row + width, 0.0));
    std::transform(row, row + width, row, [&](float x) { return fn::Ratio{}.Value(x, sum); });
  }
}

Value Filler::Lower(LayerBuilder& layer) const {
  Graph& graph = layer.graph;
  Value values = layer.Draw(shape, *distribution);
  if (kept_share < 1) {
    Value keep = layer.Draw(shape, {Distribution::kBernoulli, kept_share});
    values = Apply(graph, fn::Multiply{}, {values, keep});
  }
  if (!rows_sum_to_one) return values;
  Shape rows(shape.size(), 1);
  if (!rows.empty()) rows[0] = shape[0];
  return Apply(graph, fn::Ratio{},
               {values, ApplyOver(graph, fn::Identity{}, {values}, shape, rows)});
}

void FillOnDemand(Blob& blob, const Shape& shape, const caffe::FillerParameter& filler,
                  uint64_t seed) {
  SetShape(blob, shape);
  blob.storage(Blob::kData)->Reset([values = Filler(filler, shape), seed](void* to) {
    values.Fill(seed, static_cast<float*>(to));
  });
}

caffe::FillerParameter ConstantFiller(float value) {
  caffe::FillerParameter filler;
  filler.set_value(value);
  return filler;
}

}  // namespace doppio
