// The plans of one net, for the shapes and kinds of pass that may come again.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <vector>

namespace doppio {

// An Entry has bytes() and layers(). Those that were used longest ago go first.
template <class Entry>
class PlanCache {
 public:
  using Key = std::vector<int64_t>;

  explicit PlanCache(size_t net_layers) : net_layers_(net_layers) {}

  // Null if there is none.
  std::shared_ptr<Entry> Find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  // Whatever their size, it keeps the plans for the few passes of one loop, which with hooks or
  // Python layers are many short ones.
  void Add(Key key, std::shared_ptr<Entry> entry) {
    constexpr size_t kMostBytes = 16 << 20, kLeastPasses = 5;
    layers_ += entry->layers();
    bytes_ += entry->bytes();
    const auto place = index_.try_emplace(std::move(key)).first;
    place->second = entries_.emplace(entries_.begin(), &place->first, std::move(entry));
    for (; bytes_ > kMostBytes && layers_ > kLeastPasses * net_layers_; entries_.pop_back()) {
      layers_ -= entries_.back().second->layers();
      bytes_ -= entries_.back().second->bytes();
      index_.erase(index_.find(*entries_.back().first));
    }
  }

 private:
  using Entries = std::list<std::pair<const Key*, std::shared_ptr<Entry>>>;

  Entries entries_;  // The latest first.
  std::map<Key, typename Entries::iterator> index_;
  size_t net_layers_, layers_ = 0, bytes_ = 0;
};

}  // namespace doppio
