#include "caffe/layer_factory.hpp"

#include <iterator>
#include <map>
#include <mutex>
#include <regex>
#include <set>

#include "caffe/layers/memory_data_layer.hpp"
#include "core/os.h"
#include "layers/layer.h"

namespace caffe {
namespace {

using Creators = LayerRegistry<float>::CreatorRegistry;

std::mutex creators_mutex;

// Never destroyed: a creator may belong to a Python that has already ended.
Creators& OwnCreators() {
  static auto& creators = *new Creators;
  return creators;
}

LayerRegistry<float>::Creator FindCreator(const string& type) {
  const std::lock_guard lock(creators_mutex);
  const auto found = OwnCreators().find(type);
  return found != OwnCreators().end() ? found->second : nullptr;
}

void LoadPython() {
  if (FindCreator("Python")) return;
  doppio::LoadOptional<void()>("doppio_python", "ImportCaffe", "a Python layer", "USE_PYTHON")();
}

// The settings of py-faster-rcnn's layer: YAML in param_str, and that project's limits.
LayerParameter AsProposal(LayerParameter layer) {
  ProposalParameter& param = *layer.mutable_proposal_param();
  const string& text = layer.python_param().param_str();
  const auto numbers = [&](const string& key) {
    std::smatch match;
    std::regex_search(text, match, std::regex(key + R"(['"]?\s*:[^\d:]*([-\d.,\s]*))"));
    std::istringstream words(std::regex_replace(match.str(1), std::regex(",|-"), " "));
    return vector<float>(std::istream_iterator<float>(words), {});
  };
  doppio::Require(text.size() < 1000, "param_str is too long for rpn.proposal_layer");
  for (const float stride : numbers("feat_stride"))
    param.set_feat_stride(static_cast<int>(std::min(stride, 1e6F)));
  for (const float scale : numbers("scales")) param.add_scale(scale);
  for (const float ratio : numbers("ratios")) param.add_ratio(ratio);
  if (layer.phase() == TRAIN) {
    param.set_pre_nms_topn(12000);
    param.set_post_nms_topn(2000);
  }
  return layer;
}

}  // namespace

template <typename Dtype>
void LayerRegistry<Dtype>::AddCreator(const string& type, Creator creator) {
  const std::lock_guard lock(creators_mutex);
  OwnCreators()[type] = std::move(creator);
}

template <typename Dtype>
Shared<Layer<Dtype>> LayerRegistry<Dtype>::CreateLayer(const LayerParameter& param) {
  const string& type = param.type();
  const doppio::LayerTraits traits = doppio::TraitsOf(type);
  const bool is_python = traits.role == LayerRole::kPython;
  const bool is_proposal = is_python && param.python_param().module() == "rpn.proposal_layer";
  try {
    if (is_python) LoadPython();
  } catch (const Error&) {
    if (!is_proposal) throw;
  }
  // Python's creator gives null where Faster R-CNN's own module is absent.
  if (const Creator creator = FindCreator(type)) {
    if (auto layer = creator(param); layer || !is_proposal) return layer;
  }
  if (is_proposal) return std::make_shared<BuiltinLayer<Dtype>>(AsProposal(param), "Proposal");
  if (traits.reads_memory) return std::make_shared<MemoryDataLayer<Dtype>>(param);
  if (doppio::FindLayerType(type) != nullptr)
    return std::make_shared<BuiltinLayer<Dtype>>(param, type);
  const string nearest = doppio::DidYouMean(type, LayerTypeList());
  doppio::Fail("there is no layer type ", doppio::Quoted(type), nearest,
               nearest.empty() ? ". " : " ",
               "If it is a fork's, build it in with `make LAYERS=folder` or load it with --plugin",
               nearest.empty() ? ". The known types are " + doppio::Joined(LayerTypeList()) : "");
}

template <typename Dtype>
vector<string> LayerRegistry<Dtype>::LayerTypeList() {
  const vector<string> built_in = doppio::LayerTypeNames();
  std::set<string> types(built_in.begin(), built_in.end());
  const std::lock_guard lock(creators_mutex);
  for (const auto& [type, creator] : OwnCreators()) types.insert(type);
  return {types.begin(), types.end()};
}

template <typename Dtype>
auto LayerRegistry<Dtype>::Registry() -> CreatorRegistry& {
  thread_local CreatorRegistry registry;
  for (const string& type : LayerTypeList()) registry[type] = CreateLayer;
  return registry;
}

template class LayerRegistry<float>;

void LoadPlugin(const string& path) { doppio::LoadSharedLibrary(path); }

}  // namespace caffe
