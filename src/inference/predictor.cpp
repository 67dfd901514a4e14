// Each call borrows a worker, which has a net of its own on the model's weights.
#include "caffe/predictor.hpp"

#include <bit>

#include "core/threads.h"
#include "data/prefetch.h"
#include "inference/deployed_model.h"
#include "inference/findings.h"
#include "inference/region_detector.h"
#include "net/network.h"
#include "ops/thread_settings.h"
#include "plan/options.h"

namespace doppio {
namespace {

// While the net works on one batch, the other is filled and sent.
struct TwoBatches final : Source {
  const Batch& Read(int64_t /*number*/, const Order& /*order*/) override { return now; }
  Batch now, next;
};

struct Worker {
  explicit Worker(const DeployedModel& model) : net(model.NewNet()) {
    Node& node = net->network().model().nodes[0];
    batches = static_cast<TwoBatches*>((node.source = std::make_unique<TwoBatches>()).get());
    model.feeder->Fill({}, model.input_shape[0], nullptr, batches->now);
    node.SetFeeds(batches->now, nullptr);
    net->Reshape();  // Finds what is wrong with the mean.
    // A blob that has been read once is stored by every pass.
    for (const std::string& name : model.arrays) net->blob_by_name(name)->cpu_data();
    net->blob_by_name(model.results)->cpu_data();
  }

  std::unique_ptr<caffe::Net<float>> net;
  TwoBatches* batches;
};

// The thread has these settings for as long as it lives.
class SettingsScope {
 public:
  SettingsScope(const Settings& settings, bool tunes)
      : outer_(std::exchange(ThreadSettings(), settings)),
        outer_tunes_(std::exchange(ThreadPlanOptions().tune, tunes)) {}
  SettingsScope(const SettingsScope&) = delete;
  SettingsScope& operator=(const SettingsScope&) = delete;
  ~SettingsScope() {
    ThreadSettings() = std::move(outer_);
    ThreadPlanOptions().tune = outer_tunes_;
  }

 private:
  Settings outer_;
  bool outer_tunes_;
};

// A blob's values for one row of a batch. If its first axis is not the batch, it is cut evenly.
std::pair<Shape, const float*> RowOf(const Blob& blob, int64_t row, int64_t rows) {
  const Shape shape = ShapeOf(blob);
  const int64_t first = shape.empty() ? 1 : shape[0];
  if (shape.empty() || first % rows != 0) return {shape, blob.cpu_data()};
  return {first == rows ? shape.Sub(1) : shape.With(0, first / rows),
          blob.cpu_data() + shape.Count() / rows * row};
}

}  // namespace
}  // namespace doppio

namespace caffe {

class Predictor::Impl {
 public:
  Impl(const string& file, const string& weights, const PredictorOptions& options)
      : model(file, weights, options), options_(options) {
    doppio::Require(options.top > 0, "top must be at least 1");
    doppio::Require(options.threshold <= 1, "threshold is a score from 0 to 1, such as 0.5");
    const doppio::SettingsScope scope(settings_, tunes_);
    if (!options.precision.empty()) Caffe::set_precision(options.precision);
    settings_ = doppio::ThreadSettings();
    if (options.gpu >= 0)
      settings_ = {Caffe::GPU, options.gpu, settings_.engine, settings_.precision};
    // About 5 million values suit a CPU's caches, and it takes 20 million to fill a large GPU.
    const int64_t values = settings_.mode == Caffe::GPU ? 20'000'000 : 5'000'000;
    const uint64_t fitting = std::clamp<int64_t>(values / model.input_shape.Count(1), 1, 256);
    batch_size =
        model.fixed_batch > 0 ? model.fixed_batch : static_cast<int>(std::bit_floor(fitting));
    idle_.push_back(std::make_unique<doppio::Worker>(model));
  }

  // The state locks keep a fork from finding anything half done.
  vector<Prediction> Predict(std::span<const Image> images) {
    const doppio::SettingsScope scope(settings_, tunes_);
    std::unique_ptr<doppio::Worker> worker;
    const doppio::StateLock working(&worker);
    if (const doppio::StateLock lock(this); !idle_.empty()) {
      worker = std::move(idle_.back());
      idle_.pop_back();
    }
    if (!worker) worker = std::make_unique<doppio::Worker>(model);
    vector<Prediction> predictions(images.size());
    Run(*worker, images, predictions);
    {
      const doppio::StateLock lock(this);
      idle_.push_back(std::move(worker));
    }
    for (size_t i = 0; i < images.size(); ++i) {
      string& error = predictions[i].error;
      if (error.empty()) continue;
      if (images[i].path.empty()) error = doppio::Str("picture ", i, ": ", error);
      doppio::Require(options_.keep_going, error);
    }
    return predictions;
  }

  const doppio::DeployedModel model;
  int batch_size = 1;

 private:
  void Run(doppio::Worker& worker, std::span<const Image> images,
           std::span<Prediction> predictions) const {
    doppio::Device* device = doppio::Context::Current().device();
    const auto part = [&](auto all, size_t first) {
      return all.subspan(first, std::min<size_t>(batch_size, all.size() - first));
    };
    // A GPU tunes its kernels for each size of batch, so it gets few sizes.
    const auto prepare = [&](size_t first) {
      if (first >= images.size()) return;
      const size_t count = part(images, first).size();
      const size_t rows = model.fixed_batch > 0 ? batch_size
                          : device != nullptr   ? std::bit_ceil(count)
                                                : count;
      model.feeder->Fill(part(images, first), static_cast<int64_t>(rows), &predictions[first],
                         worker.batches->next);
      doppio::StartUpload(worker.batches->next, device);
    };
    prepare(0);
    for (size_t first = 0; first < images.size(); first += batch_size) {
      std::swap(worker.batches->now, worker.batches->next);
      const std::span<Prediction> batch = part(predictions, first);
      const bool runs = std::ranges::count(batch, "", &Prediction::error) > 0;
      if (runs && model.proposes_regions)
        doppio::regions::DescribeImage({batch[0].height, batch[0].width}, *worker.net);
      if (runs) worker.net->Forward();  // It does not wait for a GPU.
      prepare(first + batch_size);
      if (runs) Collect(*worker.net, worker.batches->now[doppio::kPixels].shape[0], batch);
    }
  }

  void Collect(const Net<float>& net, int64_t rows, std::span<Prediction> batch) const {
    Blob<float> boxes;
    if (model.proposes_regions)
      doppio::regions::FindBoxes(net, {batch[0].height, batch[0].width}, options_.threshold, boxes);
    const Blob<float>& results = model.proposes_regions ? boxes : *net.blob_by_name(model.results);
    const std::span<const float> values(results.cpu_data(), results.count());
    for (const string& name : model.arrays) net.blob_by_name(name)->cpu_data();
    const auto classes = static_cast<int>(model.names.size());
    const auto collect = [&](int64_t row, int /*thread*/) {
      Prediction& prediction = batch[row];
      if (!prediction.error.empty()) return;
      const float* scores = values.data() + std::ssize(values) / rows * row;
      if (model.task == kClassify) doppio::FindClasses(scores, classes, options_.top, prediction);
      if (model.task == kDetect)
        doppio::FindBoxes(values, static_cast<int>(row), options_.threshold, prediction);
      if (model.task == kSegment)
        doppio::FindMask(scores, doppio::ShapeOf(results).Sub(1), classes, prediction);
      for (Finding& found : prediction.findings) found.name = model.names.at(found.label);
      for (const string& name : model.arrays) {
        const auto [shape, first] = doppio::RowOf(*net.blob_by_name(name), row, rows);
        prediction.arrays[name] = {{shape.begin(), shape.end()}, {first, first + shape.Count()}};
      }
    };
    doppio::ParallelTasks(std::ssize(batch), collect, doppio::PoolKind::kReaders);
  }

  const PredictorOptions options_;
  doppio::Settings settings_ = doppio::ThreadSettings();
  const bool tunes_ = doppio::ThreadPlanOptions().tune;
  vector<std::unique_ptr<doppio::Worker>> idle_;
};

Predictor::Predictor(const string& model, const string& weights, const PredictorOptions& options) {
  const doppio::StateLock lock(this);
  impl_ = std::make_shared<Impl>(model, weights, options);
}

vector<Prediction> Predictor::Predict(const vector<Image>& images) const {
  return impl_->Predict(images);
}

Predictor::Task Predictor::task() const { return impl_->model.task; }

const vector<string>& Predictor::names() const { return impl_->model.names; }

int Predictor::batch_size() const { return impl_->batch_size; }

string Predictor::preprocessing() const { return impl_->model.feeder->Describe(); }

}  // namespace caffe
