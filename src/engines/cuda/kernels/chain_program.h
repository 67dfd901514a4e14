// A MapChain as instructions for the kernel of chain.cu.
//
// That kernel is an interpreter with one accumulator, which is in registers. Registers cannot be
// indexed as a kernel runs, so all other values are in shared memory: each thread has its own
// slots, and the block has a table of the values that depend only on the item and the channel.
#pragma once

#include "engines/cuda/kernels.h"
#include "ops/chain.h"

namespace doppio::cuda {

struct ChainProgram {
  using Step = MapChain::Step;

  static constexpr int kThreads = 128;
  static constexpr int kMostLanes = 16;  // Threads that cover neighbouring vectors of a pixel.
  static constexpr int kRows = 2;        // A thread takes each instruction for this many pixels.
  static constexpr int kStages = 2;      // Slots for each input: one fills while the other is read.
  static constexpr int kSlotBytes = kRows * kThreads * kVectorBytes;
  static constexpr int kTableRowBytes = kMostLanes * 8 * sizeof(float);
  // A kernel's arguments may take 4 KiB.
  static constexpr int kMostInstructions = 20, kMostImages = 4, kMostEntries = 8, kMostSums = 4;

  // A normalising step's rows in the table: ChannelNorm's, then the means of NormalizeSums'.
  enum NormRow { kMean, kInverseDeviation, kGain, kShift, kMeanSum, kMeanDot, kNormRows };

  struct Location {
    enum Kind { kNowhere, kAccumulator, kInput, kSlot, kTable };
    Kind kind = kNowhere;
    int index = 0;  // Of the input's first slot, the slot, or the table's row.
  };

  // Leaves its result in the accumulator, or for a store or a sum its operand. Only the first
  // operand may come from there.
  struct Instruction {
    Step::Kind kind = Step::kMap;
    int arity = 0;
    Location x[3];
    int target = 0;      // A normalising step's first row, a store's output, or a sum's slot.
    int kept_slot = -1;  // Where the result also goes, if a later instruction needs it.
    Function f;
  };

  // A step, and its first row in the table or its slot.
  struct Placed {
    Step step;
    int index;
  };

  Shape domain;
  DType type = DType::kFloat;  // Of all inputs and outputs.
  std::vector<Instruction> instructions;
  std::vector<Value> inputs, outputs;  // Input i has the slots from kStages * i on.
  std::vector<Placed> entries, sums;
  int slots = 0, table_rows = 0;
  bool varies_by_item = false;  // Whether an entry or a sum does.

  int shared_bytes() const { return slots * kSlotBytes + table_rows * kTableRowBytes; }
};

// Nothing if the chain's images lack vectors or differ in type, or if it is too long.
std::optional<ChainProgram> CompileChain(const MapChain& chain);
std::optional<Kernel> MakeChain(const MapChain& chain);

}  // namespace doppio::cuda
