// The data layers that the conformance cases cover only in part, inside a Net.
#include <set>

#include "caffe/caffe.hpp"
#include "core/error.h"
#include "formats/hdf5.h"
#include "scratch.h"

namespace doppio {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using DataLayersTest = ScratchTest;

caffe::Net<float> NetOf(const std::string& text) {
  Save("net", text);
  return {"net", caffe::TEST};
}

std::vector<float> Contents(const caffe::Net<float>& net, const std::string& name) {
  const auto blob = net.blob_by_name(name);
  return {blob->cpu_data(), blob->cpu_data() + blob->count()};
}

constexpr const char* kMemoryLayer = R"(layer { name: "in" type: "MemoryData" top: "x" top: "y"
    memory_data_param { batch_size: 2 channels: 1 height: 1 width: 2 }
    transform_param { mean_value: 1 scale: 10 } })";

caffe::MemoryDataLayer<float>& MemoryOf(const caffe::Net<float>& net) {
  return dynamic_cast<caffe::MemoryDataLayer<float>&>(*net.layer_by_name("in"));
}

TEST_F(DataLayersTest, MemoryDataCyclesThroughArraysAndTransformsOnlyDatums) {
  caffe::Net<float> net = NetOf(kMemoryLayer);
  EXPECT_THAT(net.blob_by_name("y")->shape(), ElementsAre(2, 1, 1, 1));
  EXPECT_THAT(ErrorOf([&] { net.Forward(); }), HasSubstr("call Reset"));
  const float data[] = {0, 1, 2, 3, 4, 5, 6, 7};
  const float labels[] = {9, 8, 7, 6};
  MemoryOf(net).Reset(data, labels, 3);
  EXPECT_THAT(ErrorOf([&] { net.Forward(); }), HasSubstr("no multiple"));
  MemoryOf(net).Reset(data, labels, 4);
  for (const int first : {0, 2, 0}) {
    net.Forward();
    EXPECT_THAT(Contents(net, "x"), testing::ElementsAreArray(data + 2 * first, 4));
    EXPECT_THAT(Contents(net, "y"), ElementsAre(9 - first, 8 - first));
  }

  caffe::Datum datum;
  datum.set_channels(1);
  datum.set_height(1);
  datum.set_width(2);
  datum.set_data("\3\5");
  datum.set_label(4);
  MemoryOf(net).set_batch_size(1);
  MemoryOf(net).AddDatumVector({datum});
  net.Forward();
  EXPECT_THAT(Contents(net, "x"), ElementsAre(20, 40));
  EXPECT_THAT(Contents(net, "y"), ElementsAre(4));
  datum.set_width(3);
  MemoryOf(net).AddDatumVector({datum});
  EXPECT_THAT(ErrorOf([&] { net.Forward(); }), HasSubstr("Datum 0: it has 2 values"));
}

#ifdef USE_HDF5

TEST_F(DataLayersTest, Hdf5OutputAppendsEveryPassOnce) {
  {
    caffe::Net<float> net = NetOf(Str(kMemoryLayer, R"(
        layer { type: "Power" bottom: "x" top: "inner" power_param { scale: 2 } }
        layer { type: "Flatten" bottom: "inner" top: "flat" }
        layer { type: "HDF5Output" bottom: "flat" bottom: "y" hdf5_output_param { file_name: "out" } })"));
    const float values[] = {0, 1, 2, 3, 4, 5, 6, 7};
    MemoryOf(net).Reset(values, values, 4);
    net.Forward();
    EXPECT_THAT(Contents(net, "inner"), ElementsAre(0, 2, 4, 6));  // Replays the pass.
    net.Forward();
    EXPECT_THAT(Listing(), Not(testing::Contains("out")));
  }
  const auto file = OpenHdf5("out");
  ASSERT_THAT(file->ShapeOf("data"), ElementsAre(4, 2, 1, 1));
  EXPECT_THAT(file->ShapeOf("label"), ElementsAre(4, 1, 1, 1));
  std::vector<float> stored(8);
  file->Read("data", DType::kFloat, stored.data());
  EXPECT_THAT(stored, ElementsAre(0, 2, 4, 6, 8, 10, 12, 14));
}

#endif
#ifdef USE_OPENCV

caffe::Net<float> WindowNet(const std::string& windows, const std::string& transform = "") {
  Save("a.pgm", "P2 2 2 255\n10 20\n30 40\n");
  Save("windows", "# 0\na.pgm\n3\n2\n2\n" + windows);
  return NetOf(R"(layer { type: "WindowData" top: "x" top: "y"
      window_data_param { source: "windows" batch_size: 2 fg_fraction: 0.5 scale: 2 }
      transform_param { crop_size: 2 mean_value: 1 )" +
               transform + "} }");
}

TEST_F(DataLayersTest, WindowsComeBackgroundFirstAndAreZeroOutsideTheImage) {
  const std::string windows = "2\n5 0.9 1 0 2 1\n5 0.1 0 0 1 1\n";
  const auto planes = [](const caffe::Net<float>& net, int item) {
    const float* first = net.blob_by_name("x")->cpu_data() + 12 * item;
    return std::vector(first, first + 4);
  };
  caffe::Net<float> net = WindowNet(windows);
  net.Forward();
  EXPECT_THAT(Contents(net, "y"), ElementsAre(0, 5));
  EXPECT_THAT(planes(net, 0), ElementsAre(18, 38, 58, 78));
  EXPECT_THAT(planes(net, 1), ElementsAre(38, 0, 78, 0));

  caffe::Caffe::set_random_seed(1);
  caffe::Net<float> mirrored = WindowNet(windows, "mirror: true");
  std::set<std::vector<float>> seen;
  for (int pass = 0; pass < 20; ++pass) {
    mirrored.Forward();
    seen.insert(planes(mirrored, 1));
  }
  EXPECT_THAT(seen, ElementsAre(ElementsAre(0, 38, 0, 78), ElementsAre(38, 0, 78, 0)));
}

TEST_F(DataLayersTest, BadWindowsAreRefused) {
  const std::pair<std::string, std::string> cases[] = {
      {"2\n1 1 0 0 1 1\n1 0 0 0 1.5 1\n", "windows:8: expected"},
      {"1\n1 1 1 0 0 1\n", "windows:7: expected"},
      {"1\n0 1 0 0 1 1\n", "windows:7: a foreground window has the label 0"},
      {"1\n1 1 0 0 1 1\n", "below bg_threshold"},
      {"2\n1 1 5 5 6 6\n1 0 0 0 1 1\n", "lies outside a.pgm"},
      {"0\n# 1\nb.pgm 3 2 2 0", "windows:8: \"b.pgm\": no such image"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(ErrorOf([&] { WindowNet(bad.first); }), HasSubstr(bad.second));
  }
}

#endif

}  // namespace
}  // namespace doppio
