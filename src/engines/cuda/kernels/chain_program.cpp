#include "engines/cuda/kernels/chain_program.h"

#include <algorithm>

namespace doppio::cuda {
namespace {

using Step = MapChain::Step;
using Location = ChainProgram::Location;

class ChainCompiler {
 public:
  explicit ChainCompiler(const MapChain& chain)
      : program_{chain.domain}, locations_(chain.steps.size()), makers_(chain.steps.size()) {
    program_.slots = ChainProgram::kStages *
                     static_cast<int>(std::ranges::count(chain.steps, Step::kLoad, &Step::kind));
    for (int index = 0; index < std::ssize(chain.steps); ++index) Add(index, chain.steps[index]);
  }

  ChainProgram Take() { return std::move(program_); }

 private:
  void Add(int index, const Step& step) {
    if (step.kind == Step::kBroadcast || step.kind == Step::kSum)
      program_.varies_by_item |= step.tensor->rank() > 1 && step.tensor->items() > 1;
    if (step.kind == Step::kLoad) {
      locations_[index] = {Location::kInput,
                           ChainProgram::kStages * static_cast<int>(program_.inputs.size())};
      program_.inputs.push_back(step.tensor);
    } else if (step.kind == Step::kBroadcast) {
      locations_[index] = {Location::kTable, AddEntry(step, 1)};
    } else {
      AddInstruction(index, step);
    }
  }

  void AddInstruction(int index, const Step& step) {
    ChainProgram::Instruction instruction{.kind = step.kind, .f = step.f};
    for (int k = 0; k < 3 && step.x[k] >= 0; ++k) {
      const bool is_at_hand = k == 0 && step.x[k] == accumulated_;
      instruction.x[instruction.arity++] =
          is_at_hand ? Location{Location::kAccumulator} : Find(step.x[k]);
    }
    if (step.kind == Step::kStore) {
      instruction.target = static_cast<int>(program_.outputs.size());
      program_.outputs.push_back(step.tensor);
    } else if (step.kind == Step::kSum) {
      instruction.target = program_.slots++;
      program_.sums.push_back({step, instruction.target});
    } else if (step.kind != Step::kMap) {
      instruction.target = AddEntry(step, ChainProgram::kNormRows);
    }
    accumulated_ = step.kind == Step::kStore || step.kind == Step::kSum ? step.x[0] : index;
    makers_[index] = program_.instructions.size();
    program_.instructions.push_back(instruction);
  }

  int AddEntry(const Step& step, int rows) {
    program_.entries.push_back({step, program_.table_rows});
    program_.table_rows += rows;
    return program_.entries.back().index;
  }

  // A result gets a slot only once it is needed from somewhere else than the accumulator.
  Location Find(int step) {
    Location& location = locations_[step];
    if (location.kind == Location::kNowhere) {
      location = {Location::kSlot, program_.slots++};
      program_.instructions[makers_[step]].kept_slot = location.index;
    }
    return location;
  }

  ChainProgram program_;
  std::vector<Location> locations_;  // Of each step's result.
  std::vector<size_t> makers_;       // Each step's instruction.
  int accumulated_ = -1;             // The step whose result is in the accumulator.
};

bool Fits(const ChainProgram& program) {
  constexpr int kMostSharedBytes = 48 << 10;  // What every GPU gives a block.
  constexpr int64_t kMostChannels = 1 << 20;  // A grid has at most 65,535 blocks along y.
  constexpr int64_t kLeastPixels = 8;         // A block then stays within one item.
  return program.instructions.size() <= ChainProgram::kMostInstructions &&
         std::max(program.inputs.size(), program.outputs.size()) <= ChainProgram::kMostImages &&
         program.entries.size() <= ChainProgram::kMostEntries &&
         program.sums.size() <= ChainProgram::kMostSums &&
         program.shared_bytes() <= kMostSharedBytes && program.domain[1] <= kMostChannels &&
         (!program.varies_by_item || program.domain.Count(2) >= kLeastPixels);
}

}  // namespace

std::optional<ChainProgram> CompileChain(const MapChain& chain) {
  ChainProgram program = ChainCompiler(chain).Take();
  std::vector<Value> images = program.inputs;
  images.insert(images.end(), program.outputs.begin(), program.outputs.end());
  if (!HasVectors(chain) || !Fits(program)) return std::nullopt;
  if (!images.empty()) program.type = images[0]->type;
  if (program.type == DType::kByte || program.type == DType::kInt ||
      std::ranges::count(images, program.type, &Tensor::type) != std::ssize(images))
    return std::nullopt;
  return program;
}

}  // namespace doppio::cuda
