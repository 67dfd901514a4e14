// The table of plain kernels. See backend.h.
#pragma once

#include <vector>

#include "engines/plain/classes.h"
#include "engines/plain/elementwise.h"
#include "engines/plain/indexing.h"
#include "engines/plain/matching.h"
#include "engines/plain/normalization.h"
#include "engines/plain/pooling.h"
#include "engines/plain/products.h"
#include "engines/plain/recurrence.h"
#include "engines/plain/regions.h"
#include "ops/group.h"

namespace doppio {
namespace plain {

template <class Backend>
void Run(const Backend& /*backend*/, const KernelContext& context, const AllReduce& op) {
  std::vector<Group::Term> terms;
  terms.reserve(op.entries.size());
  for (const auto& [x, y] : op.entries) terms.push_back({DataOf(x), DataOf(y), x->count()});
  op.group->Sum(terms, context.stream);
}

template <class T, class Backend>
Implementation ImplementationOf(const Backend& backend) {
  return Implement<T>(std::string("plain ") + T::kKind, [backend](const T& op) {
    Kernel kernel{[backend, &op](const KernelContext& context) { Run(backend, context, op); }};
    if constexpr (requires { ScratchBytes(op); }) kernel.scratch_bytes = ScratchBytes(op);
    return kernel;
  });
}

template <class... Ops, class Backend>
std::vector<Implementation> ImplementationsOf(const Backend& backend) {
  return {ImplementationOf<Ops>(backend)...};
}

}  // namespace plain

// The kernels keep copies of the backend.
template <class Backend>
std::vector<Implementation> PlainImplementations(const Backend& backend) {
  return plain::ImplementationsOf<
      Map, Reduce, Copy, Random, MatMul, Conv, ConvDataGrad, ConvWeightGrad, Pool, PoolGrad, Lrn,
      LrnGrad, Moments, Normalize, NormalizeSums, NormalizeGrad, Softmax, SoftmaxLoss,
      SoftmaxLossGrad, Rank, TopK, Gather, ScatterAdd, RegionPool, RegionPoolGrad, Resample, Unpool,
      MatchPriors, Recurrence, RecurrenceGrad, Transform, Tick, Update, AllReduce>(backend);
}

}  // namespace doppio
