// What the MPI module supplies, and small exchanges between ranks.
#pragma once

#include <memory>
#include <string>

#include "core/storage.h"
#include "ops/group.h"

namespace doppio {

struct Model;

struct MpiWorld {
  std::shared_ptr<Group> group;  // For the CPU. MPI ends with it.
  int local_rank = 0;
  int cores = 1;  // This rank's share of those on its machine.
};

// One rank's contents, on all.
void Broadcast(Group& group, Storage& storage, int from_rank = 0);

template <class T>
T FromFirstRank(Group& group, const T& value) {
  Storage storage;
  storage.Assign(&value, sizeof value, nullptr);
  Broadcast(group, storage);
  const T first = *static_cast<const T*>(storage.Read(nullptr));
  group.RequireIntact();
  return first;
}

// Fails on a rank that was given another net, state or solver than the first.
void RequireSameRun(const Model& model, int iteration, const std::string& snapshot_prefix);

// Sets each of the two that any rank has set.
void SetIfAnyRankHas(Group& group, bool& first, bool& second);

}  // namespace doppio

extern "C" void DoppioStartMpi(doppio::MpiWorld& world);
