#include "caffe/layer_factory.hpp"

#include <map>
#include <mutex>
#include <set>

#include "caffe/layers/memory_data_layer.hpp"
#include "core/os.h"
#include "layers/layer.h"

namespace caffe {
namespace {

using Creators = std::map<string, LayerRegistry<float>::Creator>;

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

}  // namespace

template <typename Dtype>
void LayerRegistry<Dtype>::AddCreator(const string& type, Creator creator) {
  const std::lock_guard lock(creators_mutex);
  OwnCreators()[type] = std::move(creator);
}

template <typename Dtype>
shared_ptr<Layer<Dtype>> LayerRegistry<Dtype>::CreateLayer(const LayerParameter& param) {
  const string& type = param.type();
  if (type == "Python" && !FindCreator(type))
    doppio::LoadOptional<void()>("doppio_python", "ImportCaffe", "a Python layer", "USE_PYTHON")();
  if (const Creator creator = FindCreator(type)) return creator(param);
  if (type == "MemoryData") return std::make_shared<MemoryDataLayer<Dtype>>(param);
  if (doppio::FindLayerType(type) != nullptr)
    return std::make_shared<BuiltinLayer<Dtype>>(param, type);
  const string nearest = doppio::DidYouMean(type, LayerTypeList());
  doppio::Fail("there is no layer type ", doppio::Quoted(type),
               !nearest.empty() ? nearest
                                : "; load its library with --plugin, or use one of " +
                                      doppio::Joined(LayerTypeList()));
}

template <typename Dtype>
vector<string> LayerRegistry<Dtype>::LayerTypeList() {
  const vector<string> built_in = doppio::LayerTypeNames();
  std::set<string> types(built_in.begin(), built_in.end());
  const std::lock_guard lock(creators_mutex);
  for (const auto& [type, creator] : OwnCreators()) types.insert(type);
  return {types.begin(), types.end()};
}

template class LayerRegistry<float>;

void LoadPlugin(const string& path) { doppio::LoadSharedLibrary(path); }

}  // namespace caffe
