// Element-wise ops take as long as their bytes take to move, so this pass counts the images that
// are read and written. It starts with a group for each op, and takes two steps:
//
// 1. From the last op back, a result that only groups read is computed again within each of them
//    and never stored, unless they would then read more than is saved. So the backward pass of
//    BatchNorm and Swish starts from BatchNorm's input, which it reads anyway.
// 2. From the first group on, one that shares an image with an earlier group joins that, if its
//    other inputs are ready by then. So PReLU's two gradients read dy and x once.
#include "plan/chains.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <unordered_map>
#include <unordered_set>

namespace doppio {
namespace {

bool Contains(const std::vector<Value>& values, Value value) {
  return std::ranges::find(values, value) != values.end();
}

// Ops that run as one chain, where `anchor` is now.
struct OpGroup {
  std::vector<const Op*> ops;  // In their order. Empty once the group has joined another.
  const Op* anchor;
  Shape domain;

  // What the ops write, or read from outside the group.
  std::vector<Value> Values(Access access) const {
    std::vector<Value> written, read;
    for (const Op* op : ops) {
      for (const Operand& operand : op->operands()) {
        if (Contains(written, operand.value()) || Contains(read, operand.value())) continue;
        (operand.access == Access::kRead ? read : written).push_back(operand.value());
      }
    }
    return access == Access::kRead ? read : written;
  }

  // Those of them that have the whole domain.
  std::vector<Value> Images(Access access) const {
    std::vector<Value> images = Values(access);
    std::erase_if(images, [&](Value value) { return value->shape != domain; });
    return images;
  }
};

class ChainPass {
 public:
  ChainPass(Graph& graph, const std::function<bool(const MapChain&)>& accepts)
      : graph_(graph), accepts_(accepts) {
    for (const Op* op : graph.ops()) {
      const int place = static_cast<int>(place_.size());
      place_[op] = place;
      for (const Operand& operand : op->operands()) {
        const Storage* storage = operand.value()->storage.get();
        if (storage == nullptr) continue;
        if (operand.access == Access::kUpdate) updates_[storage].push_back(place);
        if (operand.access == Access::kWrite) written_.insert(storage);
      }
    }
  }

  void Run() {
    for (auto op = graph_.ops().rbegin(); op != graph_.ops().rend(); ++op) Admit(**op);
    for (auto group = groups_.rbegin(); group != groups_.rend(); ++group) JoinEarlier(*group);
    ReplaceGroups();
  }

 private:
  void Admit(const Op& op) {
    // Once views are placed, an earlier op may write such a storage, so nothing may move past it.
    const auto is_written = [&](const Operand& operand) {
      return written_.contains(operand.value()->storage.get());
    };
    const std::optional<MapChain> alone = ChainOf({&op}, [](Value /*value*/) { return true; });
    if (!alone || std::ranges::any_of(op.operands(), is_written) || !accepts_(*alone)) return;
    OpGroup own{{&op}, &op, alone->domain};
    if (RecomputeInReaders(own)) return;
    OpGroup* group = &groups_.emplace_back(std::move(own));
    groups_of_[&op] = {group};
    home_[&op] = group;
  }

  bool RecomputeInReaders(const OpGroup& own) {
    const std::vector<Value> results = own.Images(Access::kWrite);
    if (results.empty() || results[0]->readers.empty()) return false;
    std::vector<OpGroup*> readers;
    for (const Op* reader : results[0]->readers) {
      const auto found = groups_of_.find(reader);
      if (found == groups_of_.end()) return false;
      for (OpGroup* group : found->second) {
        if (std::ranges::count(readers, group) == 0) readers.push_back(group);
      }
    }
    const std::vector<Value> inputs = own.Images(Access::kRead);
    int64_t saved = std::ssize(inputs) + 1 + std::ssize(readers);
    for (const OpGroup* group : readers) {
      const std::vector<Value> loaded = group->Images(Access::kRead);
      const int64_t more =
          std::ranges::count_if(inputs, [&](Value input) { return !Contains(loaded, input); });
      // The backward pass must not keep more images alive than it did.
      if (more > 1 && group->anchor->stage != own.anchor->stage) return false;
      saved -= more;
      if (saved < 0 || !CanJoin(own, *group)) return false;
    }
    for (OpGroup* group : readers) group->ops = Merged(own, *group);
    groups_of_[own.anchor] = readers;
    return true;
  }

  void JoinEarlier(OpGroup& group) {
    for (Value image : group.Images(Access::kRead)) {
      const auto found = last_to_touch_.find(image);
      if (found == last_to_touch_.end()) continue;
      OpGroup& earlier = *found->second;
      const auto is_ready = [&](Value value) { return PlaceOf(value) <= place_[earlier.anchor]; };
      if (earlier.anchor->stage != group.anchor->stage ||
          !std::ranges::all_of(group.Values(Access::kRead), is_ready) || !CanJoin(group, earlier))
        continue;
      earlier.ops = Merged(group, earlier);
      home_[group.anchor] = &earlier;
      group.ops.clear();
      break;
    }
    OpGroup* home = home_[group.anchor];
    for (const Access access : {Access::kRead, Access::kWrite}) {
      for (Value image : home->Images(access)) last_to_touch_[image] = home;
    }
  }

  // Where in the order a value is written.
  int PlaceOf(Value value) {
    if (value->producer == nullptr) return -1;
    const auto home = home_.find(value->producer);
    return place_[home != home_.end() ? home->second->anchor : value->producer];
  }

  std::vector<const Op*> Merged(const OpGroup& a, const OpGroup& b) {
    std::vector<const Op*> ops;
    const auto place = [&](const Op* op) { return place_[op]; };
    std::ranges::set_union(a.ops, b.ops, std::back_inserter(ops), {}, place, place);
    return ops;
  }

  // Whether `guest` can run within `host`, and would read there what it reads where it is.
  bool CanJoin(const OpGroup& guest, const OpGroup& host) {
    const int first = std::min(place_[guest.anchor], place_[host.anchor]);
    const int last = std::max(place_[guest.anchor], place_[host.anchor]);
    const auto is_between = [&](int place) { return first < place && place < last; };
    for (Value value : guest.Values(Access::kRead)) {
      const auto found = updates_.find(value->storage.get());
      if (found != updates_.end() && std::ranges::any_of(found->second, is_between)) return false;
    }
    const std::optional<MapChain> chain =
        ChainOf(Merged(guest, host), [&](Value value) { return home_.contains(value->producer); });
    return chain && accepts_(*chain);
  }

  void ReplaceGroups() {
    std::unordered_set<Value> loaded;
    for (const OpGroup& group : groups_) {
      for (Value value : group.Values(Access::kRead)) loaded.insert(value);
    }
    const auto is_stored = [&](Value value) {
      const auto is_outside = [&](const Op* reader) { return !groups_of_.contains(reader); };
      return loaded.contains(value) || std::ranges::any_of(value->readers, is_outside);
    };
    std::vector<std::pair<const OpGroup*, MapChain>> chains;
    std::unordered_set<const Op*> replaced;
    for (const OpGroup& group : groups_) {
      const std::optional<MapChain> chain = ChainOf(group.ops, is_stored);
      if (group.ops.size() < 2 || !chain) continue;
      chains.emplace_back(&group, *chain);
      replaced.insert(group.ops.begin(), group.ops.end());
    }
    for (const auto& [group, chain] : chains) {
      graph_.InsertBefore(*group->anchor);
      std::vector<int>& layers = graph_.Add(chain).layers;
      for (const Op* op : group->ops) std::ranges::copy(op->layers, std::back_inserter(layers));
      std::ranges::sort(layers);
      layers.erase(std::unique(layers.begin(), layers.end()), layers.end());
    }
    graph_.ForEach([&](Op& op) {
      if (replaced.contains(&op)) graph_.Erase(op);
    });
  }

  Graph& graph_;
  const std::function<bool(const MapChain&)>& accepts_;
  std::unordered_map<const Op*, int> place_;
  std::unordered_map<const Storage*, std::vector<int>> updates_;  // The places of their ops.
  std::unordered_set<const Storage*> written_;
  std::deque<OpGroup> groups_;  // From the last.
  std::unordered_map<const Op*, std::vector<OpGroup*>> groups_of_;
  std::unordered_map<const Op*, OpGroup*> home_;  // Of each op whose result may be stored.
  std::unordered_map<Value, OpGroup*> last_to_touch_;
};

}  // namespace

void FuseChains(Graph& graph, const std::function<bool(const MapChain&)>& accepts) {
  ChainPass(graph, accepts).Run();
}

}  // namespace doppio
