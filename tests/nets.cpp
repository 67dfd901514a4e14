#include "nets.h"

#include <google/protobuf/text_format.h>

#include <cmath>
#include <set>

#include "caffe/util/db.hpp"
#include "engines/registry.h"

namespace doppio {
namespace {

template <class Message>
void Merge(const std::string& text, Message& message) {
  Require(google::protobuf::TextFormat::MergeFromString(text, &message), "cannot parse: ", text);
  [[maybe_unused]] static const int quiet = FLAGS_minloglevel =
      std::max<int>(FLAGS_minloglevel, google::GLOG_WARNING);
}

std::string Fields(const char* field, const std::string& words) {
  std::istringstream list(words);
  std::string text;
  for (std::string word; list >> word;) text += Str(field, ": '", word, "' ");
  return text;
}

}  // namespace

std::vector<std::string> EngineNames() {
  std::vector<std::string> names{"blas", "cpu"};
#ifndef CPU_ONLY
  names.emplace_back("cuda");
#endif
#ifdef DOPPIO_HAS_CUDNN
  names.emplace_back("cudnn");
#endif
  return names;
}

bool NeedsGpu(const std::string& engine) { return engine.starts_with("cu"); }

UseEngine::UseEngine(const std::string& engine, const std::string& precision,
                     const PlanOptions& options) {
  caffe::Caffe::set_mode(NeedsGpu(engine) ? caffe::Caffe::GPU : caffe::Caffe::CPU);
  caffe::Caffe::set_engine(engine);
  caffe::Caffe::set_precision(precision);
  ThreadPlanOptions() = options;
}

UseEngine::~UseEngine() {
  caffe::Caffe::set_mode(caffe::Caffe::CPU);
  caffe::Caffe::set_engine("auto");
  caffe::Caffe::set_precision("auto");
  ThreadPlanOptions() = {};
}

std::string WhyUnusable(const std::string& engine) {
  const std::string error =
      NeedsGpu(engine) ? ErrorOf([] { caffe::Caffe::SetDevice(0); }) : "no error";
  return error == "no error" ? "" : error;
}

bool GpuIsHopper() {
  const auto names = [](const Engine& engine) {
    std::set<std::string> own;
    for (const Implementation& one : engine.implementations()) own.insert(one.name);
    return own;
  };
  return std::ranges::includes(names(GetEngine("cuda", 0, Precision::kBf16)),
                               names(*Gpus().NewPlanner("cuda", "sm_90", Precision::kBf16)));
}

void EngineTest::SetUp() {
  const std::string reason = WhyUnusable(GetParam());
  if (!reason.empty()) GTEST_SKIP() << reason;
  ScratchTest::SetUp();
  engine_ = std::make_unique<UseEngine>(GetParam());
  caffe::Caffe::set_random_seed(1);
}

std::string LayerText(const std::string& type, const std::string& bottoms, const std::string& tops,
                      const std::string& body) {
  const std::string name =
      body.starts_with("name:") ? "" : Fields("name", tops.substr(0, tops.find(' ')));
  return Str("layer { ", name, "type: '", type, "' ", Fields("bottom", bottoms),
             Fields("top", tops), body, " }\n");
}

std::string ShapeText(const std::vector<int>& shape) {
  std::string text = "shape {";
  for (const int size : shape) text += Str(" dim: ", size);
  return text + " }";
}

std::string InputText(const std::string& top, const std::vector<int>& shape) {
  return LayerText("Input", "", top, "input_param { " + ShapeText(shape) + " }");
}

std::unique_ptr<Net> MakeNet(const std::string& text, caffe::Phase phase) {
  caffe::NetParameter param;
  Merge(text, param);
  param.mutable_state()->set_phase(phase);
  return std::make_unique<Net>(param);
}

std::unique_ptr<Solver> MakeSolver(const std::string& net, const std::string& settings) {
  caffe::SolverParameter param;
  Merge("lr_policy: 'fixed' snapshot_after_train: false net_param { " + net + " }", param);
  Merge(settings, param);
  return std::make_unique<Solver>(param);
}

Floats Data(const caffe::Blob<float>& blob) {
  return {blob.cpu_data(), blob.cpu_data() + blob.count()};
}

Floats Diff(const caffe::Blob<float>& blob) {
  return {blob.cpu_diff(), blob.cpu_diff() + blob.count()};
}

Floats Data(const Net& net, const std::string& blob) {
  Require(net.has_blob(blob), "there is no blob ", blob);
  return Data(*net.blob_by_name(blob));
}

void Set(caffe::Blob<float>& blob, const Floats& values) {
  Require(std::ssize(values) == blob.count(), values.size(), " values for ", blob.shape_string());
  std::ranges::copy(values, blob.mutable_cpu_data());
}

void Randomize(caffe::Blob<float>& blob, std::mt19937& random, float low, float high) {
  std::uniform_real_distribution<float> uniform(low, high);
  std::generate_n(blob.mutable_cpu_data(), blob.count(), [&] { return uniform(random); });
}

double RelativeError(const Floats& got, const Floats& wanted, double floor) {
  if (got.size() != wanted.size()) return INFINITY;
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += std::pow(double{got[i]} - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  if (error == 0) return 0;
  const double ratio = std::sqrt(error) / (std::sqrt(size) + floor * std::sqrt(got.size()));
  return std::isnan(ratio) ? INFINITY : ratio;
}

testing::Matcher<Floats> Near(const Floats& wanted, float tolerance) {
  return testing::Pointwise(testing::FloatNear(tolerance), wanted);
}

void WriteImages(const std::string& path, int count, const std::vector<int>& shape, int classes) {
  const std::unique_ptr<caffe::db::DB> database(caffe::db::GetDB("lmdb"));
  database->Open(path, caffe::db::NEW);
  const std::unique_ptr<caffe::db::Transaction> transaction(database->NewTransaction());
  std::mt19937 random(count);
  for (int i = 0; i < count; ++i) {
    caffe::Datum datum;
    datum.set_channels(shape[0]);
    datum.set_height(shape[1]);
    datum.set_width(shape[2]);
    datum.set_label(i % classes);
    datum.mutable_data()->resize(shape[0] * shape[1] * shape[2]);
    std::ranges::generate(*datum.mutable_data(), [&] { return static_cast<char>(random()); });
    transaction->Put(Str(1000 + i), datum.SerializeAsString());
  }
  transaction->Commit();
  database->Close();
}

}  // namespace doppio
