// caffe._caffe: the C++ API for the Python package, which gives it pycaffe's form.
#include <nanobind/stl/optional.h>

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

bool CanReadImage(const string& path) {
  const WithoutGil released;
  caffe::Datum datum;
  return caffe::ReadImageToDatum(path, 0, &datum);
}

void InitLog(int level, bool to_stderr) {
  FLAGS_minloglevel = level;
  FLAGS_logtostderr = to_stderr;
  if (!google::IsGoogleLoggingInitialized()) google::InitGoogleLogging("pycaffe");
}

}  // namespace

NB_MODULE(_caffe, module) {      // NOLINT(performance-unnecessary-value-param)
  nb::set_leak_warnings(false);  // Scripts end with their nets alive.
  FLAGS_log_year_in_prefix = false;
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
      .def("can_read_image", CanReadImage, "path"_a)
      .def("has_nccl", caffe::Ranks::HasNccl)
      .def("new_nccl_id", [] { return Bytes(caffe::Ranks::NewId()); })
      .def("load_plugin", caffe::LoadPlugin, "path"_a)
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
