#include "ops/resample.h"

#include <algorithm>
#include <numeric>

#include "core/storage.h"

namespace doppio {

Value Resampled(Graph& graph, Value x, int axis, int64_t size, std::vector<Resample::Term> terms) {
  std::ranges::stable_sort(terms, {}, &Resample::Term::to);
  std::vector<int> starts(size + 1);
  for (const Resample::Term& term : terms) ++starts[term.to + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const auto constant = [&]<class T>(const std::vector<T>& values) {
    const size_t bytes = values.size() * sizeof(T);
    Value value =
        graph.Bind(std::make_shared<Storage>(), {static_cast<int64_t>(bytes)}, DType::kByte);
    value->storage->Assign(values.data(), bytes, nullptr);
    value->constant = true;
    return value;
  };
  Value y = graph.NewTensor(x->shape.With(axis, size));
  graph.Add(Resample{axis, terms, constant(terms), constant(starts), x, y});
  return y;
}

}  // namespace doppio
