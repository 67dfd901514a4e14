// caffe._caffe: the C++ API for the Python package, which gives it pycaffe's form.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "caffe/util/db.hpp"
#include "caffe/util/messages.hpp"
#include "python_layer.h"

namespace {

using namespace doppio::python;
using namespace nb::literals;

// The names of the classes; then each image's path and label, less a share that comes last.
nb::list ReadClassFolders(const string& folder, std::optional<double> share, uint64_t seed) {
  vector<string> classes;
  std::array<vector<caffe::ListedImage>, 2> parts{caffe::ReadImageList(folder, "", &classes)};
  if (share) parts[1] = caffe::SplitOff(parts[0], *share, seed);
  nb::list names, result;
  for (const string& name : classes) names.append(Bytes(name));
  result.append(names);
  for (const vector<caffe::ListedImage>& part : parts) {
    nb::list images;
    for (const caffe::ListedImage& image : part)
      images.append(nb::make_tuple(Bytes(image.name), image.label));
    result.append(images);
  }
  return result;
}

// The height and width of an image that decodes. Of another, the log has the reason.
std::optional<std::pair<int, int>> ImageSize(const string& path) {
  const WithoutGil released;
  caffe::Datum datum;
  if (!caffe::ReadImageToDatum(path, 0, &datum)) return std::nullopt;
  return std::pair(datum.height(), datum.width());
}

nb::bytes ImageDatum(const string& path, int height, int width, bool is_color,
                     const string& encoding) {
  caffe::Datum datum;
  if (const WithoutGil released;
      !caffe::ReadImageToDatum(path, 0, height, width, is_color, encoding, &datum))
    throw Error("cannot convert " + path + ", for the reason above");
  return Bytes(datum.SerializeAsString());
}

// `records` gives keys and values. If it raises, no database appears.
void WriteDatabase(const string& backend, const string& path, const nb::iterable& records) {
  constexpr int kRecordsInTransaction = 100;
  const std::unique_ptr<caffe::db::DB> db(caffe::db::GetDB(backend));
  db->Open(path, caffe::db::NEW);
  const std::unique_ptr<caffe::db::Transaction> transaction(db->NewTransaction());
  for (int64_t count = 0; const nb::handle record : records) {
    const auto [key, value] = nb::cast<std::pair<nb::bytes, nb::bytes>>(record);
    transaction->Put({key.c_str(), key.size()}, {value.c_str(), value.size()});
    if (++count % kRecordsInTransaction == 0) transaction->Commit();
  }
  transaction->Commit();
  db->Close();
}

void InitLog(int level, bool to_stderr) {
  FLAGS_minloglevel = level;
  FLAGS_logtostderr = to_stderr;
  caffe::LogsSetUp() = true;
  if (!google::IsGoogleLoggingInitialized()) google::InitGoogleLogging("pycaffe");
}

}  // namespace

NB_MODULE(_caffe, module) {      // NOLINT(performance-unnecessary-value-param)
  nb::set_leak_warnings(false);  // Scripts end with their nets alive.
  FLAGS_log_year_in_prefix = false;
  // Nets are set up quietly unless a program or the environment has asked for a log.
  caffe::LogsSetUp() = google::IsGoogleLoggingInitialized() || FLAGS_logtostderr ||
                       FLAGS_alsologtostderr || std::getenv("GLOG_minloglevel") != nullptr;
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  // Daemon threads must not compute while the process destroys its libraries.
  if (Py_AtExit(doppio::StopOtherThreads) != 0)
    throw Error("Python has no room for another exit function");
  caffe::LayerRegistry<float>::AddCreator("Python", NewPythonLayer);

  module.def("set_mode_cpu", [] { Caffe::set_mode(Caffe::CPU); })
      .def("set_mode_gpu",
           [] {
             // If there is no such GPU, SetDevice says why. Else CUDA's device must stay as it is.
             const int gpu = Caffe::current_device();
             if (!Caffe::CheckDevice(gpu)) Caffe::SetDevice(gpu);
             Caffe::set_mode(Caffe::GPU);
           })
      .def("set_device", Caffe::SetDevice, "device_id"_a)
      .def("set_engine", Caffe::set_engine, "engine"_a)
      .def("set_precision", Caffe::set_precision, "precision"_a)
      .def("set_threads", Caffe::set_threads, "count"_a)
      .def("set_deterministic", Caffe::set_deterministic, "on"_a)
      .def("set_random_seed", Caffe::set_random_seed, "seed"_a)
      .def("describe", Caffe::Describe)
      .def("layer_type_list", caffe::LayerRegistry<float>::LayerTypeList)
      .def("read_class_folders", ReadClassFolders, "folder"_a, "share"_a.none(), "seed"_a)
      .def("image_size", ImageSize)
      .def("image_datum", ImageDatum)
      .def("write_database", WriteDatabase)
      .def("solver_count", Caffe::solver_count)
      .def("solver_rank", Caffe::solver_rank)
      .def("set_solver_count", Caffe::set_solver_count)
      .def("set_solver_rank", Caffe::set_solver_rank)
      .def("has_nccl", caffe::Ranks::HasNccl)
      .def("new_nccl_id", [] { return Bytes(caffe::Ranks::NewId()); })
      .def("load_plugin", caffe::LoadPlugin, "path"_a)
      .def("drop_log_prefix", [] { FLAGS_log_prefix = false; })
      .def("init_log", InitLog, "level"_a = 0, "stderr"_a = true)
      .def(
          "log", [](const string& text) { LOG(INFO) << text; }, "text"_a);
  nb::class_<caffe::Timer>(module, "Timer")
      .def(nb::init<>())
      .def("start", &caffe::Timer::Start)
      .def("stop", &caffe::Timer::Stop)
      .def_prop_ro("ms", &caffe::Timer::MilliSeconds);
  nb::class_<caffe::LayerParameter>(module, "LayerParameter")
      .def_prop_ro("name", [](const caffe::LayerParameter& param) { return param.name(); });
  BindAssemble(module);
  BindBlob(module);
  BindNet(module);
  BindPredictor(module);
  BindSolver(module);
}
