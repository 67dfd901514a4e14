#include "layers/pairing.h"

#include <glog/logging.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <numeric>
#include <optional>
#include <set>

#include "core/error.h"
#include "data/sequence.h"

namespace doppio {
namespace {

using caffe::LayerParameter;

// A data layer that may have partners.
struct Candidate {
  int index = 0;
  std::string name;
  std::string source;  // Equal for layers that read the same items.
  uint32_t batch_size = 0;
  bool is_random = false;
  Survey (*take_survey)(const LayerParameter&) = nullptr;
  Survey survey{};
};

std::string Canonical(const std::string& path) {
  std::error_code ignored;
  const auto absolute = std::filesystem::absolute(path.empty() ? "." : path, ignored);
  return (std::filesystem::weakly_canonical(absolute, ignored) / "").string();
}

std::optional<Candidate> AsCandidate(const LayerParameter& layer, int index) {
  if (!layer.paired()) return std::nullopt;
  const caffe::TransformationParameter& transform = layer.transform_param();
  const bool trains = layer.phase() == caffe::TRAIN;
  const bool moves_pixels = transform.mirror() || (trains && transform.crop_size() > 0);
  const auto candidate = [&](const auto& param, auto take_survey) {
    return Candidate{.index = index,
                     .name = layer.name(),
                     .source = Canonical(param.source()),
                     .batch_size = param.batch_size(),
                     .is_random = moves_pixels || param.shuffle(),
                     .take_survey = take_survey};
  };
  if (layer.type() == "Data") return candidate(layer.data_param(), SurveyDatabase);
  if (layer.type() == "HDF5Data") return candidate(layer.hdf5_data_param(), SurveyHdf5);
  if (layer.type() != "ImageData") return std::nullopt;
  const caffe::ImageDataParameter& param = layer.image_data_param();
  Candidate list = candidate(param, SurveyImageList);
  list.source += Canonical(param.root_folder());  // One list may name both images and masks.
  list.is_random = list.is_random || param.rand_skip() > 0 || ShufflesImages(layer, layer.phase());
  return list;
}

// Whether some of these layers would fall out of step on their own.
bool NeedPairing(const std::vector<Candidate>& layers) {
  return layers.size() > 1 && std::ranges::any_of(layers, &Candidate::is_random);
}

// If one layer shuffles or skips, all do. A block ends wherever a block of any of them ends, so
// that none has to go back and forth between files.
Sequence CommonSequence(const std::vector<Candidate>& partners) {
  Sequence common{.blocks = {}, .leader = partners[0].index};
  std::set<int64_t> ends;
  for (const Candidate& partner : partners) {
    const Sequence& own = partner.survey.sequence;
    std::partial_sum(own.blocks.begin(), own.blocks.end(), std::inserter(ends, ends.end()));
    common.shuffles = common.shuffles || own.shuffles;
    common.rand_skip = std::max(common.rand_skip, own.rand_skip);
  }
  std::adjacent_difference(ends.begin(), ends.end(), std::back_inserter(common.blocks));
  for (const Candidate& partner : partners) {
    if (partner.survey.can_shuffle || !std::exchange(common.shuffles, false)) continue;
    LOG(WARNING) << "Layer " << Quoted(partner.name)
                 << " reads a LevelDB, which cannot be shuffled, so the layers paired with it are "
                    "not shuffled either; convert it with --backend=lmdb";
  }
  return common;
}

void LogPairing(const std::vector<Candidate>& partners, int64_t count) {
  std::vector<std::string> names(partners.size());
  std::ranges::transform(partners, names.begin(),
                         [](const Candidate& partner) { return Quoted(partner.name); });
  LOG(INFO) << "Layers " << Joined(names) << " each read " << count
            << " items, so they are paired: they shuffle, crop and mirror in step. If their data "
               "are unrelated, set paired: false in them";
}

}  // namespace

std::vector<std::shared_ptr<const Sequence>> PairDataLayers(
    const std::vector<const LayerParameter*>& layers) {
  // Two layers on one source stay independent: the second can pair only with other seconds.
  std::map<std::pair<uint32_t, std::string>, int> uses;
  std::map<std::pair<uint32_t, int>, std::vector<Candidate>> by_batch_and_use;
  for (int index = 0; index < std::ssize(layers); ++index) {
    if (const std::optional<Candidate> layer = AsCandidate(*layers[index], index)) {
      const int use = uses[{layer->batch_size, layer->source}]++;
      by_batch_and_use[{layer->batch_size, use}].push_back(*layer);
    }
  }

  std::vector<std::shared_ptr<const Sequence>> sequences(layers.size());
  for (auto& [key, candidates] : by_batch_and_use) {
    if (!NeedPairing(candidates)) continue;
    std::map<int64_t, std::vector<Candidate>> by_count;
    for (Candidate& candidate : candidates) {
      try {
        candidate.survey = candidate.take_survey(*layers[candidate.index]);
      } catch (const caffe::Error&) {
        continue;  // The layer reports it when it is set up.
      }
      const std::vector<int64_t>& blocks = candidate.survey.sequence.blocks;
      by_count[std::reduce(blocks.begin(), blocks.end())].push_back(candidate);
    }
    for (const auto& [count, partners] : by_count) {
      if (count == 0 || !NeedPairing(partners)) continue;
      LogPairing(partners, count);
      const auto common = std::make_shared<const Sequence>(CommonSequence(partners));
      for (const Candidate& partner : partners) sequences[partner.index] = common;
    }
  }
  return sequences;
}

}  // namespace doppio
