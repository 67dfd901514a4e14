// Uses Caffe's names as old programs and forks do. It is built as C++11 with Boost, and as C++20
// without. The values are worked by hand.
#include <google/protobuf/text_format.h>

#include "caffe/layers/base_conv_layer.hpp"
#include "caffe/layers/base_data_layer.hpp"
#include "caffe/sgd_solvers.hpp"
#include "caffe/util/db.hpp"
#include "caffe/util/insert_splits.hpp"
#include "caffe/util/rng.hpp"
#include "caffe/util/signal_handler.h"
#include "caffe/vision_layers.hpp"
#include "checks.h"

#ifdef CAFFE_LEAN
namespace pointers = std;
#else
namespace pointers = boost;
#endif

namespace caffe {
namespace {

using Blobs = vector<Blob<float>*>;

template <class Parameter>
Parameter Parse(const string& text) {
  Parameter param;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &param));
  return param;
}

// The loss is w^2 / 2, with w = 4.
const char* const kNet = R"(
    layer { name: "w" type: "Parameter" top: "w" parameter_param { shape { dim: 1 } } }
    layer { name: "zero" type: "MemoryData" top: "zero" top: "label" include { phase: TEST }
            memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 } }
    layer { name: "loss" type: "Reduction" bottom: "w" top: "loss" loss_weight: 0.5
            reduction_param { operation: SUMSQ } })";

void Pointers() {
  pointers::shared_ptr<Blob<float>> blob;
  {
    Net<float> net(Parse<NetParameter>(kNet));
    blob = net.blob_by_name("zero");
    const pointers::shared_ptr<MemoryDataLayer<float>> memory =
        pointers::static_pointer_cast<MemoryDataLayer<float>>(net.layers()[1]);
    float pixel = 7;
    memory->Reset(&pixel, &pixel, 1);
    net.Forward(Blobs());
    CHECK(!pointers::dynamic_pointer_cast<MemoryDataLayer<float>>(net.layer_by_name("w")));
    const vector<pointers::shared_ptr<Layer<float>>>& layers = net.layers();
    CHECK_EQ(layers[1].get(), memory.get());
    const vector<shared_ptr<Blob<float>>>& params = layers[0]->blobs();
    const pointers::shared_ptr<Blob<float>> weight = layers[0]->blobs()[0];
    CHECK_EQ(weight.get(), params[0].get());
    const pointers::shared_ptr<Blob<float>> none = net.blob_by_name("none");
    CHECK(!none);
  }
  EXPECT_VALUES(blob->cpu_data(), 7);
}

template <class T>
void Container(T large) {
  Blob<T> blob(vector<int>{2, 3}), copy;
  blob.mutable_cpu_data()[5] = large;
  BlobProto proto;
  blob.ToProto(&proto);
  CHECK(blob.ShapeEquals(proto) && !copy.ShapeEquals(proto));
  copy.FromProto(proto);
  CHECK_EQ(copy.data_at(vector<int>{1, 2}), large);
  CHECK_EQ(copy.offset(vector<int>{1}), 3);
  ExpectError("has no index 3", [&] { copy.diff_at(vector<int>{0, 3}); });
}

void Memory() {
  Blob<float> blob(1, 1, 1, 2);
  CHECK_EQ(blob.data()->head(), SyncedMemory::UNINITIALIZED);
  float values[] = {1, 2};
  blob.data()->set_cpu_data(values);
  CHECK_EQ(blob.data()->head(), SyncedMemory::HEAD_AT_CPU);
  CHECK_EQ(blob.cpu_data(), values);
  SyncedMemory memory(3);
  caffe_memset(memory.size(), 'a', memory.mutable_cpu_data());
  CHECK_EQ(string(static_cast<const char*>(memory.cpu_data()), 3), "aaa");
}

void Helpers() {
  const float x[] = {-1, 2, -0.0F, 4};
  float y[4];
  caffe_cpu_sgnbit(4, x, y);
  EXPECT_VALUES(y, 1, 0, 1, 0);
  caffe_cpu_fabs(4, x, y);
  EXPECT_VALUES(y, 1, 2, 0, 4);
  CHECK_EQ(caffe_cpu_strided_dot(2, x + 1, 2, x, 1), 6);
  CHECK_EQ(caffe_sign(x[0]), -1);
  CHECK_EQ(caffe_nextafter(1.0F), 1 + std::numeric_limits<float>::epsilon());
  CHECK_EQ(LossLayer<float>::GetNormalizer(LossParameter::VALID, 2, 3, 4), 4);
  CHECK_EQ(LossLayer<float>::GetNormalizer(LossParameter::VALID, 2, 3, -1), 6);
  CHECK_EQ(format_int(12, 4), "0012");
  CHECK_EQ(string(AS_STRING(CAFFE_VERSION)), "1.0.0");
  CHECK(caffe::isnan(std::log(-kLOG_THRESHOLD)));
  ExpectError("CPU_ONLY", [] { NO_GPU; });

  vector<int> first(20);
  std::iota(first.begin(), first.end(), 0);
  vector<int> second = first;
  for (vector<int>* order : {&first, &second}) {
    Caffe::set_random_seed(1);
    shuffle(order->begin(), order->end());
  }
  CHECK(first == second && !std::is_sorted(first.begin(), first.end()));
  Caffe::RNG rng(5489);
  CHECK_EQ((*static_cast<rng_t*>(rng.generator()))(), 3499211612U);  // MT19937's first number.

  CPUTimer timer;
  CHECK(timer.initted() && !timer.has_run_at_least_once());
  timer.Start();
  CHECK(timer.running());
  timer.Stop();
  CHECK(!timer.running() && timer.has_run_at_least_once());
}

void Columns() {
  const Counting image({1, 2, 3});
  float matrix[8], back[6];
  im2col_cpu(image.cpu_data(), 1, 2, 3, 1, 2, 0, 1, 1, 2, 1, 1, matrix);
  EXPECT_VALUES(matrix, 0, 2, 0, 5, 1, 3, 4, 6);
  const int kernel[] = {2, 2}, none[] = {0, 0}, one[] = {1, 1}, matrix_shape[] = {4, 1, 2};
  im2col_nd_cpu(image.cpu_data(), 2, &image.shape()[0], matrix_shape, kernel, none, one, one,
                matrix);
  EXPECT_VALUES(matrix, 1, 2, 2, 3, 4, 5, 5, 6);
  col2im_cpu(matrix, 1, 2, 3, 2, 2, 0, 0, 1, 1, 1, 1, back);
  EXPECT_VALUES(back, 1, 4, 3, 4, 10, 6);
}

// With kernel_h 1, kernel_w 2, and no padding.
struct RowConvolution : BaseConvolutionLayer<float> {
  using BaseConvolutionLayer::BaseConvolutionLayer;
  bool reverse_dimensions() override { return false; }
  void compute_output_shape() override {
    output_shape_ = {input_shape(1), input_shape(2) - kernel_shape_.cpu_data()[1] + 1};
  }
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    forward_cpu_gemm(bottom[0]->cpu_data(), blobs_[0]->cpu_data(), top[0]->mutable_cpu_data());
    forward_cpu_bias(top[0]->mutable_cpu_data(), blobs_[1]->cpu_data());
  }
  void Backward_cpu(const Blobs& top, const vector<bool>& /*down*/, const Blobs& bottom) override {
    backward_cpu_bias(blobs_[1]->mutable_cpu_diff(), top[0]->cpu_diff());
    weight_cpu_gemm(bottom[0]->cpu_data(), top[0]->cpu_diff(), blobs_[0]->mutable_cpu_diff());
    backward_cpu_gemm(top[0]->cpu_diff(), blobs_[0]->cpu_data(), bottom[0]->mutable_cpu_diff());
  }
};

void Convolution() {
  RowConvolution layer(Parse<LayerParameter>(R"(convolution_param {
      num_output: 2 group: 2 kernel_h: 1 kernel_w: 2 bias_filler { value: 100 } })"));
  Counting x({1, 2, 1, 3});
  Blob<float> y;
  layer.SetUp({&x}, {&y});
  layer.blobs()[0]->CopyFrom(Counting({2, 1, 1, 2}));
  layer.Forward({&x}, {&y});
  EXPECT_VALUES(y.cpu_data(), 105, 108, 132, 139);
  caffe_copy(4, x.cpu_data(), y.mutable_cpu_diff());
  layer.Backward({&y}, {true}, {&x});
  EXPECT_VALUES(layer.blobs()[1]->cpu_diff(), 3, 7);
  EXPECT_VALUES(layer.blobs()[0]->cpu_diff(), 5, 8, 32, 39);
  EXPECT_VALUES(x.cpu_diff(), 1, 4, 4, 9, 24, 16);
}

// Gives the pixels 1 and 2 through the transformer, and then fails.
class CountingData : public BasePrefetchingDataLayer<float> {
 public:
  using BasePrefetchingDataLayer::BasePrefetchingDataLayer;
  ~CountingData() override { StopInternalThread(); }
  void DataLayerSetUp(const Blobs& /*bottom*/, const Blobs& top) override {
    for (Blob<float>* blob : {top[0], &transformed_data_, &prefetch_[0]->data_})
      blob->Reshape(1, 1, 1, 1);
  }

 protected:
  void load_batch(Batch<float>* batch) override {
    if (++count_ > 2) throw Error("the data has run out");
    Datum datum = Parse<Datum>("channels: 1 height: 1 width: 1");
    datum.add_float_data(count_);
    transformed_data_.set_cpu_data(batch->data_.mutable_cpu_data());
    data_transformer_->Transform(datum, &transformed_data_);
  }

 private:
  float count_ = 0;
  DISABLE_COPY_AND_ASSIGN(CountingData);
};

void Prefetching() {
  CountingData layer(Parse<LayerParameter>("transform_param { scale: 10 }"));
  Blob<float> top;
  layer.SetUp({}, {&top});
  for (const float expected : {10, 20}) {
    layer.Forward({}, {&top});
    EXPECT_VALUES(top.cpu_data(), expected);
  }
  ExpectError("run out", [&] { layer.Forward({}, {&top}); });
}

inline void RemoveFolder(const string& folder) {
  CHECK_EQ(std::system(("rm -r '" + folder + "'").c_str()), 0);
}

#if defined(USE_LMDB) && !defined(_WIN32)
void Shares() {
  string folder;
  MakeTempDir(&folder);
  const string source = folder + "/db";
  {
    const std::unique_ptr<db::DB> database(db::GetDB("lmdb"));
    database->Open(source, db::NEW);
    const std::unique_ptr<db::Transaction> transaction(database->NewTransaction());
    for (int i = 0; i < 4; ++i) {
      const Datum datum =
          Parse<Datum>("channels: 1 height: 1 width: 1 float_data: " + format_int(i));
      transaction->Put(format_int(i), datum.SerializeAsString());
    }
    transaction->Commit();
  }
  Caffe::set_solver_count(2);
  Caffe::set_solver_rank(1);
  DataLayer<float> layer(
      Parse<LayerParameter>("data_param { batch_size: 2 source: '" + source + "' }"));
  Blob<float> top;
  layer.SetUp({}, {&top});
  layer.Forward({}, {&top});
  EXPECT_VALUES(top.cpu_data(), 1, 3);
  Caffe::set_solver_count(1);
  Caffe::set_solver_rank(0);
  RemoveFolder(folder);
}
#endif

#if defined(USE_HDF5) && !defined(_WIN32)
void Hdf5() {
  string file;
  MakeTempFilename(&file);
  Counting data({2, 1, 1, 2}), labels({2, 1, 1, 1});
  {
    HDF5OutputLayer<float> output(
        Parse<LayerParameter>("hdf5_output_param { file_name: '" + file + "' }"));
    CHECK_EQ(output.file_name(), file);
    output.SetUp({&data, &labels}, {});
    output.Forward({&data, &labels}, {});
  }
  std::ofstream(file + ".txt") << file;
  HDF5DataLayer<float> layer(Parse<LayerParameter>("top: '" HDF5_DATA_LABEL_NAME
                                                   "' hdf5_data_param { batch_size: 3 source: '" +
                                                   file + ".txt' }"));
  Blob<float> top, unnamed;
  layer.SetUp({}, {&top, &unnamed});
  layer.Forward({}, {&top, &unnamed});
  EXPECT_VALUES(top.cpu_data(), 1, 2, 1);
  CHECK_EQ(unnamed.count(), 0);
  RemoveFolder(file.substr(0, file.rfind('/')));
}
#endif

void ValuesBeforeForward() {
  Blob<float> top;
  DummyDataLayer<float> constant(
      Parse<LayerParameter>("dummy_data_param { shape { dim: 2 } data_filler { value: 7 } }"));
  constant.SetUp({}, {&top});
  EXPECT_VALUES(top.cpu_data(), 7, 7);

  Counting rows({3, 1}), selector({3, 1});
  Blob<float> whole, kept;
  SliceLayer<float>(LayerParameter()).SetUp({&rows}, {&whole});
  EXPECT_VALUES(whole.cpu_data(), 1, 2, 3);
  selector.mutable_cpu_data()[1] = 0;
  FilterLayer<float> filter((LayerParameter()));
  filter.SetUp({&rows, &selector}, {&kept});
  CHECK_EQ(kept.shape(0), 3);
  filter.Reshape({&rows, &selector}, {&kept});
  CHECK_EQ(kept.shape(0), 2);
}

struct OwnSolver : NesterovSolver<float> {
  using NesterovSolver::NesterovSolver;
  void Run() {
    const pointers::shared_ptr<Net<float>> same = net();
    net_ = same;
    *net_->params()[0]->mutable_cpu_data() = 4;
    param_.set_base_lr(0.5);
    iter_ = 10;  // The rate has been halved once.
    net_->ForwardBackward();
    ApplyUpdate();
    CHECK(iter() == 11 && current_step_ == 1 && test_nets_.empty() && callbacks().empty());
  }
  void LoseNet() { net_.reset(new Net<float>(NetParameter())); }
};

struct HalvingSolver : SGDSolver<float> {
  using SGDSolver::SGDSolver;
  void ApplyUpdate() override {
    net_->params()[0]->scale_diff(0.5);
    SGDSolver::ApplyUpdate();
  }
};

void OwnUpdate() {
  HalvingSolver solver(
      Parse<SolverParameter>(string("lr_policy: 'fixed' base_lr: 1 net_param {") + kNet + "}"));
  *solver.net()->params()[0]->mutable_cpu_data() = 4;
  solver.Step(2);
  CHECK_EQ(solver.iter(), 2);
  EXPECT_VALUES(solver.net()->params()[0]->cpu_data(), 1);
}

void Solvers() {
  OwnSolver solver(Parse<SolverParameter>(
      string("lr_policy: 'step' stepsize: 10 gamma: 0.5 net_param {") + kNet + "}"));
  solver.Run();
  SGDSolver<float>& base = solver;
  EXPECT_VALUES(base.history()[0]->cpu_data(), 1);
  EXPECT_VALUES(base.net()->params()[0]->cpu_data(), 3);
  solver.LoseNet();
  ExpectError("no longer has the parameters", [&] { solver.Step(1); });
  CHECK_EQ(SolverRegistry<float>::Registry().count("Adam"), 1U);
  CHECK_EQ(string(LayerRegistry<float>::Registry()
                      .at("ReLU")(Parse<LayerParameter>("type: 'ReLU'"))
                      ->type()),
           "ReLU");
}

void Definitions() {
  NetParameter filtered, split;
  Net<float>::FilterNet(Parse<NetParameter>(string("state { phase: TRAIN }") + kNet), &filtered);
  CHECK_EQ(filtered.layer_size(), 2);
  filtered.mutable_layer(1)->add_bottom("w");
  InsertSplits(filtered, &split);
  CHECK_EQ(split.layer(2).bottom(1), "w_w_0_split_1");

  NetParameter old = Parse<NetParameter>(R"(
      layers { layer { name: "p" type: "padding" pad: 2 } bottom: "x" top: "p" }
      layers { layer { name: "c" type: "conv" kernelsize: 3 } bottom: "p" top: "c" }
      layers { layer { name: "d" type: "data" cropsize: 5 } top: "d" })");
  NetParameter v1, current;
  CHECK(UpgradeV0Net(old, &v1) && UpgradeV1Net(v1, &current));
  CHECK_EQ(UpgradeV1LayerType(v1.layers(0).type()), "Convolution");
  CHECK_EQ(v1.layers(1).transform_param().crop_size(), 5U);
  CHECK_EQ(current.layer(0).convolution_param().pad(0), 2U);
  CHECK(NetNeedsUpgrade(old) && UpgradeNetAsNeeded("old", &old) && !NetNeedsUpgrade(old));
  CHECK_EQ(old.DebugString(), current.DebugString());
  SolverParameter solver = Parse<SolverParameter>("solver_type: ADAM");
  CHECK(SolverNeedsTypeUpgrade(solver) && UpgradeSolverAsNeeded("old", &solver));
  CHECK_EQ(solver.type(), "Adam");
}

}  // namespace
}  // namespace caffe

int main() {
  caffe::Pointers();
  caffe::Container<int>(-16777217);  // No float has these values.
  caffe::Container<unsigned>(4000000001U);
  caffe::Container<double>(0.1);
  caffe::Memory();
  caffe::Helpers();
  caffe::Columns();
  caffe::Convolution();
  caffe::Prefetching();
#if defined(USE_LMDB) && !defined(_WIN32)
  caffe::Shares();
#endif
#if defined(USE_HDF5) && !defined(_WIN32)
  caffe::Hdf5();
#endif
  caffe::ValuesBeforeForward();
  caffe::Solvers();
  caffe::OwnUpdate();
  caffe::Definitions();
}
