// Layers by the name of their type.
#pragma once

#include <functional>

#include "caffe/common.hpp"
#include "caffe/proto/caffe.pb.h"

namespace caffe {

template <typename Dtype>
class Layer;

template <typename Dtype>
class LayerRegistry {
 public:
  using Creator = std::function<shared_ptr<Layer<Dtype>>(const LayerParameter&)>;

  // The type may be a built-in one, which it then replaces.
  static void AddCreator(const string& type, Creator creator);
  static Shared<Layer<Dtype>> CreateLayer(const LayerParameter& param);
  static vector<string> LayerTypeList();
  using CreatorRegistry = map<string, Creator>;
  static CreatorRegistry& Registry();  // This thread's copy, to be read.
};

extern template class LayerRegistry<float>;

template <typename Dtype>
struct LayerRegisterer {
  LayerRegisterer(const string& type, typename LayerRegistry<Dtype>::Creator creator) {
    LayerRegistry<Dtype>::AddCreator(type, std::move(creator));
  }
};

// Loads a shared library, and with it the layers that it registers.
void LoadPlugin(const string& path);

}  // namespace caffe

#define REGISTER_LAYER_CREATOR(type, creator) \
  static const ::caffe::LayerRegisterer<float> registerer_of_##type(#type, creator<float>)

// For a class template named <type>Layer.
#define REGISTER_LAYER_CLASS(type)                                   \
  static const ::caffe::LayerRegisterer<float> registerer_of_##type( \
      #type, [](const ::caffe::LayerParameter& param) {              \
        return std::make_shared<type##Layer<float>>(param);          \
      })
