#include "core/random.h"

#include <random>

namespace doppio {
namespace {

std::mt19937_64& Seeds() {
  thread_local std::mt19937_64 seeds(std::random_device{}());
  return seeds;
}

}  // namespace

uint64_t NextSeed() { return Seeds()(); }

void RestartSeeds(uint64_t seed) { Seeds().seed(seed); }

}  // namespace doppio
