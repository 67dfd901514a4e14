#include "formats/upgrade.h"

#include <glog/logging.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cctype>
#include <unordered_map>

#include "caffe/util/upgrade_proto.hpp"
#include "core/error.h"

namespace doppio {
namespace {

namespace pb = google::protobuf;
using V1 = caffe::V1LayerParameter;

// A V0 type is its V1 type in lower case, but for these.
const std::unordered_map<std::string, std::string> kV0Types = {{"conv", "convolution"},
                                                               {"images", "image_data"},
                                                               {"innerproduct", "inner_product"},
                                                               {"pool", "pooling"}};

// Today's name for a V0 field or a V1 type, where no rule gives it.
const std::unordered_map<std::string, std::string> kRenamed = {
    {"batchsize", "batch_size"},
    {"biasterm", "bias_term"},
    {"cropsize", "crop_size"},
    {"kernelsize", "kernel_size"},
    {"meanfile", "mean_file"},
    {"shuffle_images", "shuffle"},
    {"ABSVAL", "AbsVal"},
    {"ARGMAX", "ArgMax"},
    {"BNLL", "BNLL"},
    {"HDF5_DATA", "HDF5Data"},
    {"HDF5_OUTPUT", "HDF5Output"},
    {"LRN", "LRN"},
    {"MVN", "MVN"},
    {"NONE", ""},
    {"RELU", "ReLU"},
    {"SOFTMAX_LOSS", "SoftmaxWithLoss"},
    {"TANH", "TanH"},
};

std::vector<const pb::FieldDescriptor*> SetFields(const pb::Message& message) {
  std::vector<const pb::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

// Moves a field to the one of `to` that has `name`, if there is one. Going by way of text matches
// enums by their names, and lets a single value become a list.
bool MoveField(pb::Message& from, const pb::FieldDescriptor* field, pb::Message& to,
               const std::string& name) {
  if (to.GetDescriptor()->FindFieldByName(name) == nullptr) return false;
  const int count = field->is_repeated() ? from.GetReflection()->FieldSize(from, field) : 1;
  for (int i = 0; i < count; ++i) {
    std::string value;
    pb::TextFormat::Printer printer;
    printer.SetHideUnknownFields(true);
    printer.PrintFieldValueToString(from, field, field->is_repeated() ? i : -1, &value);
    if (field->message_type() != nullptr) value = Str("{", value, "}");
    if (!pb::TextFormat::MergeFromString(Str(name, ":", value), &to)) return false;
  }
  from.GetReflection()->ClearField(&from, field);
  return true;
}

// A V0 padding layer disappears into the convolution or pooling that reads it.
void FoldPadding(NetDefinition& net) {
  std::unordered_map<std::string, V1> padded;  // By the name of the padding's top.
  auto& layers = *net.param.mutable_layers();
  int kept = 0;
  for (int i = 0; i < layers.size(); ++i) {
    V1& layer = layers[i];
    const std::string& type = layer.layer().type();
    for (std::string& bottom : *layer.mutable_bottom()) {
      const auto padding = padded.find(bottom);
      if (padding == padded.end()) continue;
      Require(type == "conv" || type == "pool", net.Place(i), "layer ",
              Quoted(layer.layer().name()), " reads a padding layer, as only conv and pool can");
      layer.mutable_layer()->set_pad(padding->second.layer().pad());
      bottom = padding->second.bottom(0);
    }
    for (const std::string& top : layer.top()) padded.erase(top);
    if (type == "padding") {
      Require(layer.bottom_size() == 1 && layer.top_size() == 1, net.Place(i), "padding layer ",
              Quoted(layer.layer().name()), " needs one bottom and one top");
      padded[layer.top(0)] = layer;
      continue;
    }
    if (!net.lines.empty()) net.lines[kept] = net.lines[i];
    layers.SwapElements(kept++, i);
  }
  layers.DeleteSubrange(kept, layers.size() - kept);
  if (!net.lines.empty()) net.lines.resize(kept);
}

void UpgradeV0(V1& layer, const std::string& place) {
  caffe::V0LayerParameter old = std::move(*layer.mutable_layer());
  layer.clear_layer();
  const std::string who = Str(place, "layer ", Quoted(old.name()), ": ");
  const std::string type = kV0Types.contains(old.type()) ? kV0Types.at(old.type()) : old.type();
  std::string upper = type;
  std::ranges::transform(type, upper.begin(), [](unsigned char c) { return std::toupper(c); });
  V1::LayerType known{};
  Require(V1::LayerType_Parse(upper, &known), who, "the V0 format has no type ", Quoted(type));
  layer.set_type(known);
  old.clear_type();
  layer.mutable_blobs()->Swap(old.mutable_blobs());

  const pb::FieldDescriptor* block = V1::descriptor()->FindFieldByName(
      known == V1::IM2COL ? "convolution_param" : type + "_param");
  for (const pb::FieldDescriptor* field : SetFields(old)) {
    std::string name(field->name().substr(field->name().starts_with("det_") ? 4 : 0));
    if (kRenamed.contains(name)) name = kRenamed.at(name);
    const bool moved =
        MoveField(old, field, layer, name) ||
        (block != nullptr && block->message_type()->FindFieldByName(name) != nullptr &&
         MoveField(old, field, *V1::GetReflection()->MutableMessage(&layer, block), name));
    LOG_IF(WARNING, !moved) << who << field->name() << " does not suit its type, and is dropped";
  }
}

// INNER_PRODUCT becomes InnerProduct.
std::string TypeName(V1::LayerType type) {
  const std::string& old = V1::LayerType_Name(type);
  if (kRenamed.contains(old)) return kRenamed.at(old);
  std::string name;
  for (size_t i = 0; i < old.size(); ++i) {
    const bool starts_word = i == 0 || old[i - 1] == '_';
    if (old[i] != '_') name += starts_word ? old[i] : static_cast<char>(std::tolower(old[i]));
  }
  return name;
}

void MoveTransform(pb::Message& block, V1& layer) {
  for (const pb::FieldDescriptor* field : SetFields(block)) {
    // WindowData reads its scale from its own block. Caffe moves it, and so loses it.
    if (layer.type() == V1::WINDOW_DATA && field->name() == "scale") continue;
    if (caffe::TransformationParameter::descriptor()->FindFieldByName(field->name()) == nullptr)
      continue;
    MoveField(block, field, *layer.mutable_transform_param(), Str(field->name()));
  }
}

void MoveTransform(V1& old) {
  if (old.has_data_param()) MoveTransform(*old.mutable_data_param(), old);
  if (old.has_image_data_param()) MoveTransform(*old.mutable_image_data_param(), old);
  if (old.has_window_data_param()) MoveTransform(*old.mutable_window_data_param(), old);
}

void UpgradeV1(V1& old, caffe::LayerParameter& layer) {
  MoveTransform(old);
  if (old.has_type()) layer.set_type(TypeName(old.type()));
  layer.mutable_blobs()->Swap(old.mutable_blobs());

  const auto spec = [&](int index) {
    while (layer.param_size() <= index) layer.add_param();
    return layer.mutable_param(index);
  };
  for (int i = 0; i < old.param_size(); ++i) spec(i)->set_name(old.param(i));
  for (int i = 0; i < old.blobs_lr_size(); ++i) spec(i)->set_lr_mult(old.blobs_lr(i));
  for (int i = 0; i < old.weight_decay_size(); ++i) spec(i)->set_decay_mult(old.weight_decay(i));
  for (int i = 0; i < old.blob_share_mode_size(); ++i) {
    spec(i)->set_share_mode(static_cast<caffe::ParamSpec::DimCheckMode>(old.blob_share_mode(i)));
  }
  old.clear_type();
  old.clear_param();
  for (const pb::FieldDescriptor* field : SetFields(old))
    MoveField(old, field, layer, Str(field->name()));
}

void UpgradeInputs(NetDefinition& net, int line) {
  caffe::NetParameter& param = net.param;
  const int inputs = param.input_size();
  const int shapes = param.input_shape_size();
  const int dims = param.input_dim_size();
  if (inputs > 0 && shapes + dims > 0) {
    if (!net.lines.empty() || line > 0) net.lines.insert(net.lines.begin(), line);
    Require(dims == 0 ? shapes == inputs || shapes == 1 : shapes == 0 && dims == 4 * inputs,
            net.Place(0), "there are ", inputs, " input, ", shapes, " input_shape and ", dims,
            " input_dim; give each input either one input_shape or four input_dim");
    caffe::LayerParameter& layer = *param.add_layer();
    layer.set_name("input");
    layer.set_type("Input");
    *layer.mutable_top() = param.input();
    auto& shape = *layer.mutable_input_param()->mutable_shape();
    shape = param.input_shape();
    for (int i = 0; i < dims; ++i)
      (i % 4 == 0 ? *shape.Add() : shape[i / 4]).add_dim(param.input_dim(i));
    auto& layers = *param.mutable_layer();
    std::rotate(layers.pointer_begin(), layers.pointer_end() - 1, layers.pointer_end());
  }
  param.clear_input();
  param.clear_input_shape();
  param.clear_input_dim();
}

void UpgradeLayers(NetDefinition& net) {
  if (net.param.layers().empty()) return;
  Require(net.param.layer().empty(), net.Place(0),
          "the net mixes the old \"layers\" with \"layer\"; write all of them one way");
  FoldPadding(net);
  for (int i = 0; i < net.param.layers_size(); ++i) {
    V1& old = *net.param.mutable_layers(i);
    if (old.has_layer()) UpgradeV0(old, net.Place(i));
    UpgradeV1(old, *net.param.add_layer());
  }
  net.param.clear_layers();
}

}  // namespace

void RefuseForkFields(const pb::Message& settings, const char* reader) {
  constexpr int kFirstForkNumber = 100000000;  // As in cmake/layers/merge_proto.cpp.
  const pb::Reflection& values = *settings.GetReflection();
  for (const pb::FieldDescriptor* field : SetFields(settings)) {
    const bool is_single = !field->is_repeated();
    const bool is_enum = is_single && field->enum_type() != nullptr;
    Require(std::max(field->number(), is_enum ? values.GetEnumValue(settings, field) : 0) <
                kFirstForkNumber,
            "this ", field->name(), " comes from the caffe.proto in LAYERS, and ", reader,
            " would ignore it; remove it, or put the fork's own code for the layer in LAYERS");
    if (is_single && field->message_type() != nullptr)
      RefuseForkFields(values.GetMessage(settings, field), reader);
  }
}

void UpgradeNet(NetDefinition& net, int input_line) {
  UpgradeLayers(net);
  UpgradeInputs(net, input_line);
  for (caffe::LayerParameter& layer : *net.param.mutable_layer()) {
    if (layer.type() != "BatchNorm" || layer.param_size() != 3) continue;
    for (caffe::ParamSpec& spec : *layer.mutable_param()) {
      spec.set_lr_mult(0);
      spec.set_decay_mult(0);
    }
  }
}

}  // namespace doppio

namespace caffe {

string UpgradeV1LayerType(V1LayerParameter::LayerType type) { return doppio::TypeName(type); }

void UpgradeV0PaddingLayers(const NetParameter& old, NetParameter* upgraded) {
  doppio::NetDefinition net{old, "", {}};
  doppio::FoldPadding(net);
  *upgraded = net.param;
}

bool UpgradeV0Net(const NetParameter& old, NetParameter* upgraded) {
  UpgradeV0PaddingLayers(old, upgraded);
  for (V1LayerParameter& layer : *upgraded->mutable_layers()) {
    doppio::UpgradeV0(layer, "");
    doppio::MoveTransform(layer);
  }
  return true;
}

bool UpgradeV1Net(const NetParameter& old, NetParameter* upgraded) {
  doppio::NetDefinition net{old, "", {}};
  doppio::UpgradeLayers(net);
  *upgraded = net.param;
  return true;
}

bool UpgradeNetAsNeeded(const string& file, NetParameter* param) {
  doppio::NetDefinition net{*param, file, {}};
  doppio::UpgradeNet(net, 0);
  *param = std::move(net.param);
  return true;
}

bool UpgradeSolverType(SolverParameter* param) {
  if (!param->has_solver_type()) return false;
  doppio::Require(!param->has_type(),
                  "both type and the old solver_type are given; remove solver_type");
  param->set_type(doppio::kSolverTypes[param->solver_type()]);
  param->clear_solver_type();
  return true;
}

}  // namespace caffe
