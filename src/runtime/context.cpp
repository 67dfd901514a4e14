#include "runtime/context.h"

#include <atomic>
#include <random>

#include "caffe/common.hpp"
#include "core/random.h"
#include "core/threads.h"
#include "plan/options.h"

namespace doppio {
namespace {

std::atomic<uint64_t> seedings = 0;  // By all threads.

// This thread's latest. The nets that exist take the seeds that new nets would, one each.
struct Seeding {
  uint64_t number = 0;
  std::mt19937_64 seeds;
};
thread_local Seeding seeding;

}  // namespace

Context Context::Current() { return {&CurrentEngine(), ThreadCount(), !ThreadPlanOptions().tune}; }

SeedWatch::SeedWatch() : seen_(seedings) {}

std::optional<uint64_t> SeedWatch::TakeNewSeed() {
  if (seeding.number <= seen_) return std::nullopt;
  seen_ = seeding.number;
  return seeding.seeds();
}

}  // namespace doppio

namespace caffe {

void Caffe::set_deterministic(bool deterministic) {
  doppio::ThreadPlanOptions().tune = !deterministic;
}

void Caffe::set_threads(int count) { doppio::SetThreadCount(count); }

void Caffe::set_random_seed(uint64_t seed) {
  doppio::RestartSeeds(seed);
  doppio::seeding = {++doppio::seedings, std::mt19937_64(seed)};
}

}  // namespace caffe
