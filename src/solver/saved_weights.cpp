#include "solver/saved_weights.h"

#include <glog/logging.h>

#include <algorithm>
#include <bit>
#include <filesystem>

#include "core/error.h"
#include "formats/disk.h"
#include "formats/files.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;

// "good.caffemodel.h5" for "good.solverstate.h5", or nothing for a state that is named otherwise.
std::string NamedAfter(const fs::path& state_file) {
  constexpr std::string_view kEnding = ".solverstate";
  std::string name = state_file.filename().string();
  const size_t ending = name.rfind(kEnding);
  if (ending == std::string::npos) return "";
  return (state_file.parent_path() / name.replace(ending, kEnding.size(), ".caffemodel")).string();
}

}  // namespace

// FNV-1a over the characters and values of each layer. Layers are summed, since HDF5 sorts them.
uint64_t ChecksumOf(const caffe::NetParameter& weights) {
  uint64_t sum = 0;
  for (const caffe::LayerParameter& layer : weights.layer()) {
    uint64_t hash = 0xCBF29CE484222325;
    const auto add = [&](uint32_t word) { hash = (hash ^ word) * 0x100000001B3; };
    for (const char c : layer.name()) add(static_cast<uint8_t>(c));
    for (const caffe::BlobProto& blob : layer.blobs()) {
      for (const float value : blob.data()) add(std::bit_cast<uint32_t>(value));
    }
    if (std::ranges::any_of(layer.blobs(), &caffe::BlobProto::data_size)) sum += hash;
  }
  return sum;
}

bool HoldsWeights(const std::string& path, uint64_t checksum) try {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && ChecksumOf(ReadWeights(path)) == checksum;
} catch (const caffe::Error&) {
  return false;
}

std::string FindWeights(const caffe::SolverState& state, const std::string& state_file,
                        bool accepts_edited) {
  const std::string& recorded = state.learned_net();
  const std::string beside =
      fs::path(state_file).replace_filename(fs::path(recorded).filename()).string();
  if (!state.has_weights_checksum()) return Exists(beside) ? beside : recorded;

  const std::array files{NamedAfter(state_file), beside, recorded};
  for (const std::string& file : files) {
    if (HoldsWeights(file, state.weights_checksum())) return file;
  }
  const auto other = std::ranges::find_if(files, Exists);
  if (other == files.end()) return recorded;
  ReadWeights(*other);  // Says what is wrong with a damaged file.
  Require(accepts_edited, Quoted(*other),
          " does not hold the weights that were saved with this state, so another run or an edit "
          "has replaced them; put them back, or go on with these by --accept_edited_weights, or "
          "accept_edited_weights: true in the solver");
  LOG(WARNING) << "Resuming with the edited weights of " << *other;
  return *other;
}

}  // namespace doppio
