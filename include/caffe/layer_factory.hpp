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
  static shared_ptr<Layer<Dtype>> CreateLayer(const LayerParameter& param);
  static vector<string> LayerTypeList();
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

#define INSTANTIATE_CLASS(name) template class name<float>

#define INSTANTIATE_LAYER_GPU_FUNCS(name)                                   \
  template void name<float>::Forward_gpu(const std::vector<Blob<float>*>&,  \
                                         const std::vector<Blob<float>*>&); \
  template void name<float>::Backward_gpu(const std::vector<Blob<float>*>&, \
                                          const std::vector<bool>&,         \
                                          const std::vector<Blob<float>*>&)

#define NOT_IMPLEMENTED throw ::caffe::Error(std::string(__func__) + " is not implemented")

// Defines a layer's _gpu pair in a build without its .cu file.
#define STUB_GPU(name)                                                      \
  template <typename Dtype>                                                 \
  void name<Dtype>::Forward_gpu(const std::vector<Blob<Dtype>*>& bottom,    \
                                const std::vector<Blob<Dtype>*>& top) {     \
    Forward_cpu(bottom, top);                                               \
  }                                                                         \
  template <typename Dtype>                                                 \
  void name<Dtype>::Backward_gpu(const std::vector<Blob<Dtype>*>& top,      \
                                 const std::vector<bool>& down,             \
                                 const std::vector<Blob<Dtype>*>& bottom) { \
    Backward_cpu(top, down, bottom);                                        \
  }
