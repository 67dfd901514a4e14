// The original Caffe, in the folder that $CAFFE_1_0 names, must load our files and agree with us.
#include <cstdlib>

#include "caffe/config.hpp"
#include "core/error.h"
#include "scratch.h"

#if defined(USE_LMDB) && defined(USE_LEVELDB) && defined(USE_HDF5) && defined(USE_OPENCV)

namespace doppio {
namespace {

class Caffe10Test : public ScratchTest {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("CAFFE_1_0");
    if (folder == nullptr) GTEST_SKIP() << "set CAFFE_1_0 to the folder of Caffe 1.0's programs";
    theirs_ = folder;
    ASSERT_TRUE(std::filesystem::exists(theirs_ + "/caffe"));
    ScratchTest::SetUp();
    std::string list;
    for (int image = 0; image < 4; ++image) {
      std::string file = "P6 7 6 255\n";
      for (int i = 0; i < 3 * 6 * 7; ++i)
        file += static_cast<char>((i + 3) * (i + 11 * image) % 251);
      Save(Str(image, ".ppm"), file);
      list += Str(image, ".ppm ", image % 3, "\n");
    }
    Save("list", list);
  }

  static std::string Ours(const std::string& command) { return Succeed(command, ""); }
  std::string Theirs(const std::string& command) const { return Succeed(command, theirs_); }

  // The numbers that follow each `marker`.
  static std::vector<float> Numbers(const std::string& log, const std::string& marker) {
    std::vector<float> numbers;
    for (size_t at = 0; (at = log.find(marker, at)) != std::string::npos;) {
      numbers.push_back(std::stof(log.substr(at += marker.size(), 20)));
    }
    return numbers;
  }

  // Logs have six digits.
  void ExpectAlike(const std::string& command, const std::string& marker, float tolerance) const {
    const std::vector<float> expected = Numbers(Theirs(command), marker);
    EXPECT_FALSE(expected.empty()) << command;
    EXPECT_THAT(Numbers(Ours(command), marker),
                testing::Pointwise(testing::FloatNear(tolerance), expected))
        << command;
  }

 private:
  static std::string Succeed(const std::string& command, const std::string& folder) {
    const Outcome outcome = Shell(command, folder);
    EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.output;
    return outcome.output;
  }

  std::string theirs_;
};

// A batch is the whole database, since Caffe starts again from its first record when it resumes.
std::string NetText(const std::string& backend) {
  return R"(
      layer { name: "data" type: "Data" top: "data" top: "label"
              transform_param { mean_file: "mean" scale: 0.01 }
              data_param { source: "db" batch_size: 4 backend: )" +
         backend + R"( } }
      layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
              convolution_param { num_output: 2 kernel_size: 3 bias_term: false weight_filler { type: "xavier" } } }
      layer { name: "norm" type: "BatchNorm" bottom: "conv" top: "conv" }
      layer { name: "slope" type: "PReLU" bottom: "conv" top: "bent" prelu_param { channel_shared: true } }
      layer { name: "a" type: "InnerProduct" bottom: "bent" top: "a" param { name: "shared" }
              inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
      layer { name: "b" type: "InnerProduct" bottom: "conv" top: "b" param { name: "shared" }
              inner_product_param { num_output: 3 } }
      layer { name: "sum" type: "Eltwise" bottom: "a" bottom: "b" top: "sum" }
      layer { name: "loss" type: "SoftmaxWithLoss" bottom: "sum" bottom: "label" top: "loss" })";
}

TEST_F(Caffe10Test, LoadsOurDatabasesMeansWeightsAndStates) {
  const struct {
    std::string flags, backend, format, suffix;
  } cases[] = {{"--backend=lmdb", "LMDB", "BINARYPROTO", ""},
               {"--backend=leveldb --encode_type=png", "LEVELDB", "HDF5", ".h5"}};
  for (const auto& [flags, backend, format, suffix] : cases) {
    Save("net", NetText(backend));
    const auto solver = [format = format](const char* ending) {
      Save("solver", Str(R"(net: "net" type: "Adam" base_lr: 0.01 momentum: 0.9 lr_policy: "step"
          stepsize: 2 gamma: 0.5 display: 1 random_seed: 1 solver_mode: CPU snapshot_prefix: "s"
          snapshot_diff: true snapshot_format: )",
                         format, " ", ending));
    };
    solver("max_iter: 3");
    Ours(Str("rm -rf db; convert_imageset ./ list db ", flags,
             " && compute_image_mean db mean && caffe train --solver=solver"));
    ExpectAlike("caffe test --model=net --iterations=1 --weights=s_iter_3.caffemodel" + suffix,
                "Loss: ", 1e-4);
    solver("max_iter: 7 snapshot_after_train: false");
    ExpectAlike("caffe train --solver=solver --snapshot=s_iter_3.solverstate" + suffix,
                ", loss = ", 1e-4);
  }
}

TEST_F(Caffe10Test, ConvertersWriteTheSameRecords) {
  const std::string convert = "convert_imageset --resize_width=5 --resize_height=9 ./ list ";
  Ours(convert + "ours && compute_image_mean ours our_mean");
  Theirs(convert + "theirs && compute_image_mean theirs their_mean");
  EXPECT_EQ(Load("our_mean"), Load("their_mean"));
  const auto records = [&](const std::string& db) {
    const std::string dump = Theirs("mdb_dump " + db);
    return dump.substr(dump.find("HEADER=END"));
  };
  EXPECT_EQ(records("ours"), records("theirs"));

  Save("net", NetText("LMDB"));
  Save("solver", "net: 'net' lr_policy: 'fixed' base_lr: 0.1 max_iter: 1 snapshot_prefix: 's'");
  Ours("mv ours db && mv our_mean mean && caffe train --solver=solver");
  Ours("extract_features s_iter_1.caffemodel net data,label our_data,our_label 2 lmdb");
  Theirs("extract_features s_iter_1.caffemodel net data,label their_data,their_label 2 lmdb");
  EXPECT_EQ(records("our_data"), records("their_data"));
  EXPECT_EQ(records("our_label"), records("their_label"));
}

TEST_F(Caffe10Test, WindowsAreClippedAndPaddedAlike) {
  Ours(
      "convert_imageset --resize_width=11 --resize_height=10 ./ list db && compute_image_mean db "
      "mean");
  Save("weights", "\n\1w");  // A net with only a name.
  for (const char* options : {"context_pad: 2", "crop_mode: 'square' scale: 0.5", ""}) {
    Save("net", Str(R"(layer { name: "w" type: "WindowData" top: "x" top: "y"
        transform_param { crop_size: 8 mean_file: "mean" }
        window_data_param { source: "windows" batch_size: 2 fg_fraction: 0.5 )",
                    options, " } }"));
    Save("windows", "# 0 1.ppm 3 6 7 2  2 0.9 0 1 4 3  1 0.1 4 0 6 5\n");
    ExpectAlike("caffe test --model=net --weights=weights --iterations=1", "Batch 0, x = ", 1e-3);
  }
}

}  // namespace
}  // namespace doppio

#endif
