// Training in fp16, where small gradients would round to 0. The backward pass runs on gradients
// multiplied by a scale, which creeps up until they overflow; that step is skipped, and it halves.
#pragma once

#include "net/model.h"

namespace doppio {

// What a solver starts with.
constexpr float kFirstLossScale = 1024;

void SetLossScale(Model& model, float scale);

// These return their argument if the scale is null.
using LossScale = std::shared_ptr<Storage>;
Value Scaled(Graph& graph, const LossScale& scale, Value gradient);
Value Unscaled(Graph& graph, const LossScale& scale, Value gradient);

// Moves the scale. Returns the sum for Update: as it was, or negative after an overflow.
Value AdjustLossScale(Graph& graph, const LossScale& scale, Value sum_of_squares);

}  // namespace doppio
