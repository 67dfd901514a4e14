// Weights, solver states and single blobs.
#include <ostream>

#include "core/error.h"
#include "formats/disk.h"
#include "formats/files.h"
#include "formats/hdf5.h"
#include "formats/upgrade.h"

namespace doppio {
namespace {

constexpr const char* kWholeNet = "a net (a .caffemodel)";

// Protobuf skips fields that it does not expect, so one kind of file often parses as another.
template <class Net>
bool Parse(const std::string& bytes, Net& net) {
  return net.ParsePartialFromString(bytes) && (net.layer_size() + net.layers_size() > 0 ||
                                               (net.has_name() && net.unknown_fields().empty()));
}

bool Parse(const std::string& bytes, caffe::SolverState& state) {
  return state.ParsePartialFromString(bytes) && state.has_iter() &&
         (state.has_learned_net() || !state.history().empty());
}

bool Parse(const std::string& bytes, caffe::BlobProto& blob) {
  return blob.ParsePartialFromString(bytes) &&
         (blob.data_size() + blob.double_data_size() > 0 || blob.has_raw_data());
}

template <class Message>
bool Holds(const std::string& bytes) {
  Message message;
  return Parse(bytes, message);
}

// Says what the file holds instead of `wanted`.
[[noreturn]] void Explain(const std::string& path, const std::string& bytes,
                          const std::string& wanted) {
  RefuseStandIn(path, bytes);
  const auto refuse_if = [&](bool found, const char* what) {
    Require(!found, path, " should hold ", wanted, ", but ", what);
  };
  refuse_if(bytes.empty(), "is empty; copy or download it again");
  refuse_if(path.ends_with(".onnx"), "is an ONNX model, which Doppio writes but does not read");
  refuse_if(Holds<caffe::SolverState>(bytes), "is a solver state, which goes with --snapshot");
  refuse_if(
      Holds<caffe::StoredWeights>(bytes) && wanted == kWholeNet,
      "its layers' settings are under the field numbers of a fork; only its weights can be read");
  refuse_if(Holds<caffe::StoredWeights>(bytes), "holds a net's weights, which go with --weights");
  refuse_if(Holds<caffe::BlobProto>(bytes), "holds a single blob, such as a mean image");
  refuse_if(bytes.starts_with("\x93NUMPY"), "is a NumPy array; convert it to a BlobProto");
  refuse_if(IsText(bytes), "is a text file; are two arguments swapped?");
  Fail(path, " should hold ", wanted, ", but its ", bytes.size(),
       " bytes are cut short, damaged or of another format; copy or download it again");
}

template <class Message>
Message Read(const std::string& path, const char* wanted) {
  const std::string bytes = ReadFile(path);
  Message message;
  if (!Parse(bytes, message)) Explain(path, bytes, wanted);
  return message;
}

}  // namespace

void ReadBinary(const std::string& path, google::protobuf::Message& message) {
  const std::string bytes = ReadFile(path);
  if (!message.ParsePartialFromString(bytes))
    Explain(path, bytes, Str("a ", message.GetTypeName()));
}

caffe::NetParameter ReadWeights(const std::string& path) {
  return IsHdf5(path) ? ReadHdf5Weights(path) : ParseWeights(path, ReadFile(path));
}

caffe::NetParameter ParseWeights(const std::string& path, const std::string& bytes) {
  caffe::StoredWeights stored;
  if (!Parse(bytes, stored)) Explain(path, bytes, "weights (a .caffemodel)");
  caffe::NetParameter weights;
  const auto take = [&](auto& from) {
    caffe::LayerParameter& layer = *weights.add_layer();
    layer.set_name(from.name());
    layer.mutable_blobs()->Swap(from.mutable_blobs());
  };
  for (auto& layer : *stored.mutable_layer()) take(layer);
  for (auto& layer : *stored.mutable_layers())
    layer.has_layer() ? take(*layer.mutable_layer()) : take(layer);
  return weights;
}

caffe::NetParameter ReadBinaryNet(const std::string& path) {
  if (IsHdf5(path)) return ReadHdf5Weights(path);
  NetDefinition net{Read<caffe::NetParameter>(path, kWholeNet), path, {}};
  UpgradeNet(net, 0);
  return std::move(net.param);
}

caffe::SolverState ReadSolverState(const std::string& path) {
  if (IsHdf5(path)) return ReadHdf5State(path);
  return Read<caffe::SolverState>(path, "a solver state (a .solverstate)");
}

caffe::BlobProto ReadBlob(const std::string& path) {
  auto blob = Read<caffe::BlobProto>(path, "a blob (a .binaryproto)");
  if (blob.has_width()) {  // Scripts that write one image often leave out the axes of size 1.
    if (!blob.has_num()) blob.set_num(1);
    if (!blob.has_channels()) blob.set_channels(1);
  }
  return blob;
}

void WriteBinary(const google::protobuf::Message& message, const std::string& path) {
  const size_t size = message.ByteSizeLong();
  Require(size <= kMaxBinaryBytes, "cannot write ", Quoted(path), ": it would take ",
          ByteSize(size), ", and protobuf's limit is 2 GiB; use snapshot_format: HDF5");
  WriteFile(path, [&](std::ostream& file) {
    if (!message.SerializePartialToOstream(&file)) FailToWrite(path);
  });
}

}  // namespace doppio
