// Training in fp16, where small gradients would round to 0. The backward pass runs on gradients
// multiplied by a scale, which creeps up until they overflow; that step is skipped, and it halves.
#pragma once

#include "net/model.h"

namespace doppio {

// What a solver starts with.
constexpr float kFirstLossScale = 1024;

void SetLossScale(Model& model, float scale);

// These return their argument unless the model has a scale and the precision is fp16.
Value Scaled(Graph& graph, const Model& model, Value gradient);
Value Unscaled(Graph& graph, const Model& model, Value gradient);

bool ScalesLoss(const Model& model);

// Moves the scale. Returns the sum for Update: as it was, or negative after an overflow.
Value AdjustLossScale(Graph& graph, const Model& model, Value sum_of_squares);

}  // namespace doppio
