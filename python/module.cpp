// caffe._caffe: the C++ API for the Python package, which gives it pycaffe's form.
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>

#include <chrono>
#include <list>

#include "caffe/util/deploy.hpp"
#include "python_layer.h"

namespace {

using namespace doppio::python;
using namespace nb::literals;
using Rows = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

nb::bytes Bytes(const string& text) { return nb::bytes(text.data(), text.size()); }

template <class T, class Result, class... Arguments>
auto Method(Result (T::*method)(Arguments...)) {
  return [method](const Held<T>& self, Arguments... arguments) {
    return self.Run(method, arguments...);
  };
}

template <class T, class Result, class... Arguments>
auto Getter(Result (T::*getter)(Arguments...) const) {
  return [getter](const Held<T>& self, Arguments... arguments) {
    return (self.Get().*getter)(arguments...);
  };
}

template <class T>
Held<T> Make(const std::function<shared_ptr<T>()>& make) {
  const nb::gil_scoped_release release;
  return {make()};
}

// Blobs

template <class Framework>
nb::ndarray<Framework, float> View(const Held<Blob>& self, Blob::Part part, bool on_gpu) {
  vector<size_t> shape;
  auto lease = std::make_unique<shared_ptr<float>>(self.Run([&](Blob& blob) {
    shape.assign(blob.shape().begin(), blob.shape().end());
    return blob.lease(part, on_gpu);
  }));
  float* values = lease->get();
  const nb::capsule owner(
      lease.release(), [](void* held) noexcept { delete static_cast<shared_ptr<float>*>(held); });
  return nb::ndarray<Framework, float>(values, shape.size(), shape.data(), owner, nullptr,
                                       nb::dtype<float>(),
                                       on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
                                       on_gpu ? Caffe::current_device() : 0);
}

// A blob's data or diff, for DLPack, on the device that is current when it is taken.
struct Tensor {
  Held<Blob> blob;
  Blob::Part part;

  static bool OnGpu() { return Caffe::mode() == Caffe::GPU; }
  static nb::tuple Device(nb::handle /*self*/) {
    return OnGpu() ? nb::make_tuple(+nb::device::cuda::value, Caffe::current_device())
                   : nb::make_tuple(+nb::device::cpu::value, 0);
  }

  nb::object Export(const nb::kwargs& options) const {
    const nb::object array = View<nb::array_api>(blob, part, OnGpu()).cast();
    // Stream 1 is CUDA's default, which is in order with Doppio's work; -1 asks for no waiting.
    const nb::object stream = options.attr("get")("stream");
    if (OnGpu() && !stream.is_none() && std::abs(nb::cast<int64_t>(stream)) != 1) {
      const nb::gil_scoped_release release;
      caffe::Timer wait;
      wait.Start();
      wait.Stop();
    }
    return array.attr("__dlpack__")(**options);
  }
};

void BindBlob(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def("__dlpack__", &Tensor::Export)
      .def("__dlpack_device__", &Tensor::Device);

  using Self = const Held<Blob>&;
  nb::class_<Held<Blob>> blob(module, "Blob");
  blob.def(nb::new_([] { return Held<Blob>{std::make_shared<Blob>()}; }))
      .def_prop_ro("shape", [](Self self) { return nb::tuple(nb::cast(self.Get().shape())); })
      .def_prop_ro("count", [](Self self) { return self.Get().count(); })
      .def_prop_ro("num", Getter(&Blob::num))
      .def_prop_ro("channels", Getter(&Blob::channels))
      .def_prop_ro("height", Getter(&Blob::height))
      .def_prop_ro("width", Getter(&Blob::width))
      .def(
          "reshape",
          [](Self self, const nb::args& sizes) {
            vector<int> shape;
            if (!nb::try_cast(sizes, shape))
              throw nb::type_error("reshape takes a 32-bit integer for each axis: reshape(*shape)");
            self.Run([&](Blob& blob) { blob.Reshape(shape); });
          })
      .def("__dlpack__",
           [](Self self, const nb::kwargs& options) {
             return Tensor{self, Blob::kData}.Export(options);
           })
      .def("__dlpack_device__", &Tensor::Device)
      .def_prop_ro("diff_tensor", [](Self self) {
        return Tensor{self, Blob::kDiff};
      });
  for (const auto& [name, part] : {std::pair("data", Blob::kData), {"diff", Blob::kDiff}}) {
    const auto view = [part = part](Self self) {
      return View<nb::numpy>(self, part, false).cast();
    };
    // Python assigns at the end of `blob.data *= 2`.
    blob.def_prop_rw(name, view,
                     [view](Self self, nb::handle values) { view(self)[nb::ellipsis()] = values; });
  }
}

// Nets

vector<Held<Blob>> HoldAll(const Held<Net>& net, const vector<shared_ptr<Blob>>& blobs) {
  vector<Held<Blob>> held;
  held.reserve(blobs.size());
  for (const auto& blob : blobs) held.push_back(net.Hold(blob));
  return held;
}

// Each layer's Python object, or else its type and blobs.
nb::list Layers(const Held<Net>& self) {
  nb::list layers;
  for (const auto& layer : self.Get().layers()) {
    const nb::object* python = PythonObjectOf(*layer);
    layers.append(python != nullptr ? *python
                                    : nb::make_tuple(layer->type(), HoldAll(self, layer->blobs())));
  }
  return layers;
}

// The net copies the rows as it needs them, so the caller keeps the arrays.
void SetInputArrays(const Held<Net>& self, const Rows& data, const Rows& labels) {
  self.Run([&](Net& net) {
    for (const auto& layer : net.layers()) {
      auto* memory = dynamic_cast<caffe::MemoryDataLayer<float>*>(layer.get());
      if (memory == nullptr) continue;
      const vector<int64_t> row{memory->channels(), memory->height(), memory->width()};
      if (data.ndim() != 4 || !std::equal(row.begin(), row.end(), data.shape_ptr() + 1)) {
        throw Error("the data must have shape (rows, " + std::to_string(row[0]) + ", " +
                    std::to_string(row[1]) + ", " + std::to_string(row[2]) + ")");
      }
      if (labels.size() != data.shape(0)) throw Error("there must be one label for each row");
      return memory->Reset(data.data(), labels.data(), static_cast<int>(labels.size()));
    }
    throw Error("set_input_arrays needs a net with a MemoryData layer");
  });
}

Held<Net> Deployed(const string& file, int level, const vector<string>& stages,
                   const vector<int>& shape, bool drops_losses) {
  caffe::DeployOptions options;
  if (level != 0) options.state.set_level(level);
  options.state.mutable_stage()->Add(stages.begin(), stages.end());
  options.shape = shape;
  if (drops_losses) options.losses = caffe::DeployOptions::kDrop;
  return Make<Net>([&] { return caffe::Deploy(file, options); });
}

nb::list LayerParams(const Held<Net>& self) {
  nb::list params;
  for (const auto& layer : self.Get().layers())
    params.append(Bytes(layer->layer_param().SerializeAsString()));
  return params;
}

void BindNet(nb::module_& module) {
  using Self = const Held<Net>&;
  nb::class_<Held<Net>>(module, "Net")
      .def(nb::new_([](const string& file, int phase, int level, const vector<string>& stages) {
        if (!caffe::Phase_IsValid(phase))
          throw Error("the phase must be caffe.TRAIN or caffe.TEST");
        return Make<Net>([&] {
          return std::make_shared<Net>(file, static_cast<caffe::Phase>(phase), level, &stages);
        });
      }))
      .def_static("deployed", Deployed)
      .def("layer_params", LayerParams)
      .def("name", Getter(&Net::name))
      .def("layer_names", Getter(&Net::layer_names))
      .def("blob_names", Getter(&Net::blob_names))
      .def("blob_loss_weights", Getter(&Net::blob_loss_weights))
      .def("inputs", Getter(&Net::input_blob_indices))
      .def("outputs", Getter(&Net::output_blob_indices))
      .def("bottom_ids", Getter(&Net::bottom_ids))
      .def("top_ids", Getter(&Net::top_ids))
      .def("blobs", [](Self self) { return HoldAll(self, self.Get().blobs()); })
      .def("layers", Layers)
      .def("forward",
           [](Self self, int start, int end, bool wants_loss) {
             float loss = 0;
             self.Run(
                 [&](Net& net) { net.ForwardFromTo(start, end, wants_loss ? &loss : nullptr); });
             return loss;
           })
      .def("backward", Method(&Net::BackwardFromTo))
      .def("reshape", Method(&Net::Reshape))
      .def("clear_param_diffs", Method(&Net::ClearParamDiffs))
      .def("copy_from",
           [](Self self, const string& file) {
             self.Run([&](Net& net) { net.CopyTrainedLayersFrom(file); });
           })
      .def("warn_of_missing_weights", [](Self self) { self.Run(&Net::WarnOfMissingWeights); })
      .def("share_with",
           [](Self self, Self other) { self.Run(&Net::ShareTrainedLayersWith, &other.Get()); })
      .def("save",
           [](Self self, const string& file) {
             self.Run([&](Net& net) {
               caffe::NetParameter weights;
               net.ToProto(&weights);
               caffe::WriteProtoToBinaryFile(weights, file);
             });
           })
      .def("save_hdf5", [](Self self, const string& file) { self.Run(&Net::ToHDF5, file, false); })
      .def("set_input_arrays", SetInputArrays, "data"_a.noconvert(), "labels"_a.noconvert())
      .def("add_hook", [](Self self, int moment, std::function<void(int)> hook) {
        self.Run(&Net::AddHook, static_cast<Net::Moment>(moment), std::move(hook));
      });
}

// Solvers

// A signal's exception, such as Ctrl-C's, stops training as SIGINT stops `caffe train`, and is
// raised after that.
template <class Work>
void Interruptible(const Held<Solver>& self, Work work) {
  // Taking the GIL from a busy thread costs Python's switch interval of 5 ms.
  constexpr std::chrono::milliseconds kBetweenLooks(100);
  std::exception_ptr raised;
  auto looked = std::chrono::steady_clock::now();
  const auto look = [&] {
    if (const auto now = std::chrono::steady_clock::now(); now - looked > kBetweenLooks) {
      looked = now;
      const nb::gil_scoped_acquire acquire;
      if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(nb::python_error());
    }
    return raised ? caffe::SolverAction::STOP : caffe::SolverAction::NONE;
  };
  self.Run([&](Solver& solver) {
    const std::unique_ptr<Solver, void (*)(Solver*)> forget_look(
        &solver, [](Solver* ended) { ended->SetActionFunction(nullptr); });
    solver.SetActionFunction(std::ref(look));
    work(solver);
  });
  if (raised) std::rethrow_exception(raised);
}

struct SolverWithCallbacks : Solver {
  struct Pair final : Callback {
    std::function<void()> start, gradients_ready;
    void on_start() override { start(); }
    void on_gradients_ready() override { gradients_ready(); }
  };
  using Solver::Solver;
  std::list<Pair> pairs;
};

void BindSolver(nb::module_& module) {
  using Self = const Held<Solver>&;
  nb::class_<Held<Solver>>(module, "Solver")
      .def(nb::new_([](const string& file, const string& type) {
        return Make<Solver>([&] {
          return std::make_shared<SolverWithCallbacks>(file, [&](caffe::SolverParameter& param) {
            if (!type.empty()) param.set_type(type);
          });
        });
      }))
      .def("net", [](Self self) { return self.Hold(self.Get().net()); })
      .def("test_nets",
           [](Self self) {
             vector<Held<Net>> nets;
             for (const auto& net : self.Get().test_nets()) nets.push_back(self.Hold(net));
             return nets;
           })
      .def("iter", Getter(&Solver::iter))
      .def("type", Getter(&Solver::type))
      .def("param", [](Self self) { return Bytes(self.Get().param().SerializeAsString()); })
      .def("step",
           [](Self self, int iterations) {
             Interruptible(self, [&](Solver& solver) { solver.Step(iterations); });
           })
      .def("solve", [](Self self) { Interruptible(self, [](Solver& solver) { solver.Solve(); }); })
      .def("restore", Method(&Solver::Restore))
      .def("snapshot", Method(&Solver::Snapshot))
      .def("join",
           [](Self self, int rank, int count, const nb::bytes& id) {
             self.Run(&Solver::Join, caffe::Ranks(rank, count, {id.c_str(), id.size()}));
           })
      .def("add_callback", [](Self self, std::function<void()> start, std::function<void()> ready) {
        self.Run([&](Solver& solver) {
          auto& pair = static_cast<SolverWithCallbacks&>(solver).pairs.emplace_back();
          pair.start = std::move(start);
          pair.gradients_ready = std::move(ready);
          solver.add_callback(&pair);
        });
      });
}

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
  const nb::gil_scoped_release release;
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
  caffe::LayerRegistry<float>::AddCreator("Python", NewPythonLayer);

  module.def("set_mode_cpu", [] { Caffe::set_mode(Caffe::CPU); })
      .def("set_mode_gpu",
           [] {
             Caffe::SetDevice(Caffe::current_device());  // Fails now if there is no GPU.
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
  BindBlob(module);
  BindNet(module);
  BindSolver(module);
}
