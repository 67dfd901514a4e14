#include "formats/hdf5.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iomanip>

#include "core/error.h"
#include "core/os.h"
#include "formats/disk.h"

namespace doppio {
namespace {

using Blobs = google::protobuf::RepeatedPtrField<caffe::BlobProto>;

// Holds the fields of a solver state that Caffe lacks, as a binary SolverState.
constexpr const char* kMoreState = "doppio";
// Holds the names of layers that could not name their group: empty, repeated or with a slash.
constexpr const char* kLayerNames = "layer_names";

std::unique_ptr<Hdf5File> Load(const std::string& path, bool create) {
  return std::unique_ptr<Hdf5File>(LoadOptional<Hdf5File::Open>("doppio_hdf5", "DoppioOpenHdf5",
                                                                path, "USE_HDF5")(path, create));
}

// The datasets "0", "1", ... of a group.
void ReadBlobs(Hdf5File& file, const std::string& path, const std::string& group, Blobs& blobs) {
  constexpr int kMostMissing = 1024;
  const std::vector<std::string> names = file.List(group);
  for (const std::string& name : names) {
    const std::string dataset = Str(group, "/", name);
    int index = -1;
    std::from_chars(name.data(), name.data() + name.size(), index);
    Require(index >= 0 && Str(index) == name && index < std::ssize(names) + kMostMissing, path,
            ": ", Quoted(dataset), " is not named by the number of a blob");
    const Shape shape = file.ShapeOf(dataset);
    Require(shape.Count() <= kMaxCount, path, ": ", Quoted(dataset), " has the shape ", shape,
            ", and a blob holds at most ", kMaxCount, " values");
    while (blobs.size() <= index) blobs.Add();
    blobs[index].mutable_shape()->mutable_dim()->Add(shape.begin(), shape.end());
    blobs[index].mutable_data()->Resize(static_cast<int>(shape.Count()), 0);
    file.Read(dataset, DType::kFloat, blobs[index].mutable_data()->mutable_data());
  }
}

void WriteBlobs(Hdf5File& file, const std::string& group, const Blobs& blobs, bool diff = false) {
  file.AddGroup(group);
  for (int i = 0; i < blobs.size(); ++i) {
    if (!blobs[i].has_shape() && blobs[i].data().empty()) continue;  // Its owner stores it.
    const Shape shape(blobs[i].shape().dim().begin(), blobs[i].shape().dim().end());
    const auto& values = diff ? blobs[i].diff() : blobs[i].data();
    Require(values.size() == shape.Count(), "blob ", i, " of ", Quoted(group), " has ",
            values.size(), " values for the shape ", shape);
    file.Write(Str(group, "/", i), shape, DType::kFloat, values.data());
  }
}

template <class T = int32_t>
T ReadNumber(Hdf5File& file, const std::string& path, const char* name) {
  T value = 0;
  Require(file.ShapeOf(name).Count() == 1, path, ": ", name, " is not a single number");
  file.Read(name, std::is_integral_v<T> ? DType::kInt : DType::kFloat, &value);
  return value;
}

}  // namespace

bool IsHdf5(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;  // A pipe reads only once.
  std::string start(8, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == "\x89HDF\r\n\x1A\n";
}

std::unique_ptr<Hdf5File> OpenHdf5(const std::string& path) {
  if (!Exists(path)) Fail("cannot read ", Quoted(path), ": ", NotFound(path));
  return Load(path, /*create=*/false);
}

std::unique_ptr<Hdf5File> CreateHdf5(const std::string& path) {
  return Load(path, /*create=*/true);
}

caffe::NetParameter ReadHdf5Weights(const std::string& path) {
  const auto file = OpenHdf5(path);
  Require(!file->Has("history"), path, " is a solver state, which goes with --snapshot");
  Require(file->Has("data"), path,
          " is an HDF5 file, but lacks the group \"data\" of Caffe's weights");
  std::vector<std::string> groups = file->List("data");
  const auto named_itself = [&](const std::string& group) {
    return !file->Has(Str(kLayerNames, "/", group));
  };
  // Layers of one name stay in their order.
  std::stable_partition(groups.begin(), groups.end(), named_itself);
  caffe::NetParameter weights;
  for (const std::string& group : groups) {
    caffe::LayerParameter& layer = *weights.add_layer();
    layer.set_name(named_itself(group) ? group : file->ReadText(Str(kLayerNames, "/", group)));
    ReadBlobs(*file, path, "data/" + group, *layer.mutable_blobs());
  }
  return weights;
}

void WriteHdf5(const caffe::NetParameter& weights, const std::string& path) {
  const auto file = CreateHdf5(path);
  file->AddGroup("data");
  for (int i = 0; i < weights.layer_size(); ++i) {
    const caffe::LayerParameter& layer = weights.layer(i);
    std::string group = layer.name();
    if (group.empty() || group == "." || group.find('/') != std::string::npos ||
        file->Has("data/" + group)) {
      group = Str("layer #", std::setfill('0'), std::setw(8), i);
      file->WriteText(Str(kLayerNames, "/", group), layer.name());
    }
    WriteBlobs(*file, "data/" + group, layer.blobs());
    if (std::ranges::any_of(layer.blobs(), &caffe::BlobProto::diff_size)) {
      WriteBlobs(*file, "diff/" + group, layer.blobs(), /*diff=*/true);
    }
  }
  file->Finish();
}

caffe::SolverState ReadHdf5State(const std::string& path) {
  const auto file = OpenHdf5(path);
  Require(file->Has("iter"), path,
          " is not a solver state (a .solverstate.h5); weights go with --weights");
  caffe::SolverState state;
  if (file->Has(kMoreState)) {
    std::string bytes(file->ShapeOf(kMoreState).Count(), '\0');
    file->Read(kMoreState, DType::kByte, bytes.data());
    Require(state.ParsePartialFromString(bytes), path, ": its dataset ", kMoreState, " is damaged");
  }
  state.set_iter(ReadNumber(*file, path, "iter"));
  state.set_current_step(ReadNumber(*file, path, "current_step"));
  if (file->Has("iter_last_event")) {  // SSD's.
    state.set_iter_last_event(ReadNumber(*file, path, "iter_last_event"));
    state.set_minimum_loss(ReadNumber<float>(*file, path, "minimum_loss"));
  }
  if (file->Has("learned_net")) state.set_learned_net(file->ReadText("learned_net"));
  ReadBlobs(*file, path, "history", *state.mutable_history());
  return state;
}

void WriteHdf5(const caffe::SolverState& state, const std::string& path) {
  const auto file = CreateHdf5(path);
  const int32_t iter = state.iter();
  const int32_t step = state.current_step();
  file->Write("iter", {1}, DType::kInt, &iter);
  file->Write("current_step", {1}, DType::kInt, &step);
  file->WriteText("learned_net", state.learned_net());
  WriteBlobs(*file, "history", state.history());
  caffe::SolverState more = state;
  more.clear_history();
  const std::string bytes = more.SerializePartialAsString();
  file->Write(kMoreState, {std::ssize(bytes)}, DType::kByte, bytes.data());
  file->Finish();
}

}  // namespace doppio
