// The passes, in the order in which a Plan runs them. Each keeps the graph's results.
#pragma once

#include <functional>
#include <vector>

#include "ops/engine.h"
#include "ops/gradients.h"
#include "ops/training.h"

namespace doppio {

// Merges BatchNorm, Scale and Bias, and folds those with fixed statistics into the weights before.
void FoldNormalizations(Graph& graph);

// Moves sums, ReLUs and their gradients into the epilogues of the ops that feed them.
void FuseEpilogues(Graph& graph);

// Has a convolution compute only the pixels that the strided 1 x 1 convolutions after it read.
void HoistStrides(Graph& graph);

// Unpooling by the mask of windows that do not overlap is that Pool's gradient, and needs no mask.
void UnpoolByArgmax(Graph& graph);

// Where a backward pass starts and ends.
struct BackwardGoal {
  // The gradients that come from outside, to be made in the backward stage.
  std::vector<std::pair<Value, std::function<Value()>>> seeds;
  std::vector<Value> wanted;
  // Adds what uses the gradients: exports and updates.
  std::function<void(const Gradients&)> finish;
};

void AddBackward(Graph& graph, const BackwardGoal& goal, const Engine& engine);

// Drops FusionBarriers, which have served once the gradients exist.
void RemoveBarriers(Graph& graph);

// Drops the ops on which no storage depends.
void Prune(Graph& graph);

// Gives each tensor its strides and type by the Roles of its ops, with copies where they differ.
void ChooseLayouts(Graph& graph, const Engine::Traits& traits);

// Whether the ops that make it will run only after a parameter has changed.
bool IsConstant(Value value);

// Moves the ops that read only constants to the stage that runs when one of those has changed.
void HoistConstants(Graph& graph);

// Turns the ops on shapes into copies between views. With `share`, a tensor lives in
// such a view wherever its ops allow, and the copy goes.
void PlaceViews(Graph& graph, bool share);

// Joins each Update and the op that makes its gradient, if `restate` takes that op. It is for the
// engines' rewrites.
void JoinUpdates(Graph& graph,
                 const std::function<std::optional<UpdatingMatMul>(const Op&)>& restate);

// Updates each large parameter as soon as it can be, which frees its gradient while that is still
// in cache, and all the small ones in one op.
void ScheduleUpdates(Graph& graph);

}  // namespace doppio
