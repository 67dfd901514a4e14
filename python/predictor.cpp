// Predictors. python/caffe/predictor.py gives them their form.
#include "caffe/predictor.hpp"

#include "held.h"

namespace doppio::python {
namespace {

using caffe::Predictor;
using caffe::PredictorOptions;
using Pixels = nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>;

struct Options : PredictorOptions {
  int level = 0;
  vector<string> stages;
  vector<int> shape;
};

Predictor* Open(const string& model, const string& weights, Options options) {
  if (options.level != 0) options.deploy.state.set_level(options.level);
  options.deploy.state.mutable_stage()->Add(options.stages.begin(), options.stages.end());
  options.deploy.shape = options.shape;
  const WithoutGil released;
  return new Predictor(model, weights, options);
}

// The array takes the values over.
template <class T>
nb::object ArrayOf(vector<T>& values, const vector<int>& sizes) {
  const vector<size_t> shape(sizes.begin(), sizes.end());
  auto* owned = new vector<T>(std::move(values));
  const nb::capsule owner(owned, [](void* held) noexcept { delete static_cast<vector<T>*>(held); });
  return nb::ndarray<nb::numpy, T>(owned->data(), shape.size(), shape.data(), owner).cast();
}

// The fields of Python's Prediction, in order.
nb::tuple Fields(caffe::Prediction& prediction) {
  auto& [height, width, findings, scores, mask, arrays, error] = prediction;
  nb::list found;
  for (const auto& [label, score, box, name] : findings)
    found.append(nb::make_tuple(label, score, box[0], box[1], box[2], box[3]));
  nb::dict named;
  for (auto& [name, array] : arrays) named[name.c_str()] = ArrayOf(array.values, array.shape);
  return nb::make_tuple(
      height, width, found,
      scores.empty() ? nb::none() : ArrayOf(scores, {static_cast<int>(scores.size())}),
      mask.empty() ? nb::none() : ArrayOf(mask, {height, width}), named,
      error.empty() ? nb::none() : nb::object(Bytes(error)));
}

// Each picture is a file's bytes, a tuple with a path's bytes, or an N x H x W x C array of
// several.
nb::list Predict(const Predictor& predictor, const nb::list& pictures, bool rgb) {
  vector<caffe::Image> images;
  vector<Pixels> arrays;
  for (const nb::handle picture : pictures) {
    if (nb::isinstance<nb::tuple>(picture)) {
      images.push_back({.path = nb::bytes(nb::object(picture[0])).c_str()});
    } else if (nb::isinstance<nb::bytes>(picture)) {
      const auto file = nb::borrow<nb::bytes>(picture);
      images.push_back({.encoded = string(file.c_str(), file.size())});
    } else {
      const Pixels& array = arrays.emplace_back(nb::cast<Pixels>(picture, /*convert=*/false));
      const auto side = [&](int axis) { return static_cast<int>(array.shape(axis)); };
      for (size_t i = 0; i < array.shape(0); ++i) {
        images.push_back({.pixels = array.data() + i * (array.size() / array.shape(0)),
                          .height = side(1),
                          .width = side(2),
                          .channels = side(3),
                          .rgb = rgb});
      }
    }
  }
  vector<caffe::Prediction> predictions;
  {
    const WithoutGil released;
    predictions = predictor.Predict(images);
  }
  nb::list results;
  for (caffe::Prediction& prediction : predictions) results.append(Fields(prediction));
  return results;
}

}  // namespace

void BindPredictor(nb::module_& module) {
  nb::class_<Options>(module, "PredictorOptions")
      .def(nb::init<>())
      .def_rw("level", &Options::level)
      .def_rw("stages", &Options::stages)
      .def_rw("shape", &Options::shape)
      .def_rw("blob", &Options::blob)
      .def_rw("arrays", &Options::arrays)
      .def_rw("labels", &Options::labels)
      .def_rw("top", &Options::top)
      .def_rw("threshold", &Options::threshold)
      .def_rw("keep_going", &Options::keep_going)
      .def_rw("mean_file", &Options::mean_file)
      .def_rw("mean", &Options::mean)
      .def_rw("scale", &Options::scale)
      .def_rw("rgb", &Options::rgb)
      .def_rw("crop", &Options::crop)
      .def_rw("gpu", &Options::gpu)
      .def_rw("precision", &Options::precision);
  nb::class_<Predictor>(module, "NativePredictor")
      .def(nb::new_(&Open))
      .def("task", [](const Predictor& self) { return static_cast<int>(self.task()); })
      .def("batch_size", &Predictor::batch_size)
      .def("names",
           [](const Predictor& self) {
             nb::list names;
             for (const string& name : self.names()) names.append(Bytes(name));
             return names;
           })
      .def("predict", Predict);
}

}  // namespace doppio::python
