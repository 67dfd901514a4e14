// Blobs, and their views for NumPy and DLPack.
#include "held.h"

namespace doppio::python {
namespace {

template <class Framework>
nb::ndarray<Framework, float> View(Lease lease, bool on_gpu) {
  const vector<size_t> shape(lease.shape.begin(), lease.shape.end());
  float* values = lease.values.get();
  const nb::capsule owner(new shared_ptr<float>(std::move(lease.values)), [](void* held) noexcept {
    delete static_cast<shared_ptr<float>*>(held);
  });
  return nb::ndarray<Framework, float>(values, shape.size(), shape.data(), owner, nullptr,
                                       nb::dtype<float>(),
                                       on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
                                       on_gpu ? Caffe::current_device() : 0);
}

Lease LeaseOf(const Held<Blob>& self, Blob::Part part, bool on_gpu) {
  return self.Run([&](Blob& blob) { return Lease{blob.lease(part, on_gpu), blob.shape()}; });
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
    const nb::object array = View<nb::array_api>(LeaseOf(blob, part, OnGpu()), OnGpu()).cast();
    // Stream 1 is CUDA's default, which is in order with Doppio's work; -1 asks for no waiting.
    const nb::object stream = options.attr("get")("stream");
    if (OnGpu() && !stream.is_none() && std::abs(nb::cast<int64_t>(stream)) != 1) {
      const WithoutGil released;
      caffe::Timer wait;
      wait.Start();
      wait.Stop();
    }
    return array.attr("__dlpack__")(**options);
  }
};

}  // namespace

nb::object NumpyView(Lease lease) { return View<nb::numpy>(std::move(lease), false).cast(); }

void BindBlob(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def("__dlpack__", &Tensor::Export)
      .def("__dlpack_device__", &Tensor::Device);

  using Self = const Held<Blob>&;
  nb::class_<Held<Blob>> blob(module, "Blob");
  blob.def(nb::new_([] { return Held<Blob>{.object = std::make_shared<Blob>()}; }))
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
    const auto view = [part = part](Self self) { return NumpyView(LeaseOf(self, part, false)); };
    // Python assigns at the end of `blob.data *= 2`.
    blob.def_prop_rw(name, view,
                     [view](Self self, nb::handle values) { view(self)[nb::ellipsis()] = values; });
  }
}

}  // namespace doppio::python
