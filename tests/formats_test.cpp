#include <google/protobuf/text_format.h>

#ifndef _WIN32
#include <sys/resource.h>
#endif

#include <csignal>

#include "caffe/config.hpp"
#include "caffe/util/io.hpp"
#include "formats/disk.h"
#include "formats/files.h"
#include "formats/hdf5.h"
#include "scratch.h"

namespace doppio {
namespace {

using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using FormatsTest = ScratchTest;

template <class Message>
Message Parsed(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message;
}

caffe::NetParameter Weights() {
  return Parsed<caffe::NetParameter>(R"(layer { name: "fc"
      blobs { shape { dim: [2, 2] } data: [1, 2, 3, 4] } blobs { shape {} data: 5 } })");
}

caffe::SolverState State() {
  return Parsed<caffe::SolverState>(R"(iter: 7 learned_net: "a.caffemodel" current_step: 2
      history { shape { dim: 2 } data: [0.5, -1] })");
}

#ifndef _WIN32
// Writes past `bytes` fail, as they do on a full disk.
std::string ErrorOnFullDisk(rlim_t bytes, const std::function<void()>& action) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{bytes, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  std::string error = ErrorOf(action);
  setrlimit(RLIMIT_FSIZE, &usual);
  return error;
}
#endif

TEST_F(FormatsTest, TextReadsAlikeHoweverItWasSaved) {
  const auto utf16 = [](const std::string& text, bool big_endian) {
    std::string bytes = big_endian ? "\xFE\xFF" : "\xFF\xFE";
    for (const char c : text) bytes += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
    return bytes;
  };
  const std::string clean = "# note\nlayer { name: 'a' }\n\nlayer { name: 'b' }\n";
  for (const std::string& text : {
           clean,
           "\xEF\xBB\xBF" + clean,
           "# note\r\nlayer {\tname: 'a' }\r\n\r\nlayer { name: 'b' }"s,
           "# note\rlayer { name: 'a' }\r\rlayer { name: 'b' }\r"s,
           utf16(clean, false),
           utf16(clean, true),
       }) {
    Save("net", text);
    const NetDefinition net = ReadNet("net");
    EXPECT_EQ(net.param.DebugString(),
              Parsed<caffe::NetParameter>("layer { name: 'a' } layer { name: 'b' }").DebugString());
    EXPECT_EQ(net.Place(1), "net:4: ");
  }
}

TEST_F(FormatsTest, MistakesInTextNameTheirLineAndTheFix) {
  const struct {
    std::string text, place, advice;
  } cases[] = {
      {"\nlayer { name: 'p' pooling_param { stide\n: 1 } }", "net:2: ", R"(did you mean "stride")"},
      {"layer { name: 'p'\n dropout_ratio: 1 }", R"(net:2: in or after layer "p")",
       "inside dropout_param"},
      {"layer { pooling_param { pool: max\n\n} }", "net:1: ", "one of MAX, AVE, STOCHASTIC"},
      {"layer {\n name: 'a'\n\n", "net:2: ", R"(is a "}")"},
      {"layer { name: 'a'\nlayer { }", "net:2: ", R"(is a "}" missing above)"},
      {"\n\nname: “a”", "net:3: ", "curly quote"},
      {"name: 'C:\\data'", "net:1: ", "forward slashes"},
      {"layer { type: ReLU }", "net:1: ", "double quotes"},
      {"layer { loss_weight: 0,5 }", "net:1: ", "decimals with a point"},
      {"base_lr: 1", "net:1: ", "a solver's field"},
      {"layer { clip_param { min: 0 } }", "net: ", "max"},
      {"layers {}\nlayer {}", "net:1: ", "mixes"},
      {"\ninput: 'a' input_dim: [1, 2, 3]", "net:2: ", "four input_dim"},
      {"layers { layer { type: 'cnov' } }", "net:1: ", "cnov"},
      {"# nothing", "net is", "empty"},
      {"\n<!DOCTYPE html>", "net is", "web page"},
      {Weights().SerializeAsString(), "net is", "binary"},
  };
  for (const auto& [text, place, advice] : cases) {
    Save("net", text);
    EXPECT_THAT(ErrorOf([] { ReadNet("net"); }), AllOf(StartsWith(place), HasSubstr(advice)));
  }
}

TEST_F(FormatsTest, RefusesWhatIsMissingOrOverTheLimit) {
  EXPECT_THAT(ErrorOf([] { ReadNet("gone"); }),
              AllOf(HasSubstr("gone"), HasSubstr("working directory")));
  EXPECT_THAT(ErrorOf([] { ReadNet("."); }), HasSubstr("is a folder"));
  Save("ten", "0123456789");
  EXPECT_EQ(ReadFile("ten", 10), "0123456789");
  EXPECT_THAT(ErrorOf([] { ReadFile("ten", 9); }), HasSubstr("limit"));
#ifndef _WIN32
  EXPECT_THAT(ErrorOf([] { ReadFile("/dev/zero", 100000); }), HasSubstr("limit"));
#endif
  std::filesystem::resize_file("ten", int64_t{3} << 30);
  EXPECT_THAT(ErrorOf([] { ReadWeights("ten"); }), HasSubstr("2.0 GiB"));
}

TEST_F(FormatsTest, WrongBinaryFilesAreNamedForWhatTheyAre) {
  const std::string whole = Weights().SerializeAsString();
  const std::pair<std::string, std::string> cases[] = {
      {"", "is empty"},
      {whole.substr(0, whole.size() - 3), "cut short"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"name: 'net'\nlayer { }\n", "text file"},
      {"PK\x03\x04...", "zip"},
      {State().SerializeAsString(), "--snapshot"},
      {Weights().layer(0).blobs(0).SerializeAsString(), "single blob"},
  };
  for (const auto& [bytes, advice] : cases) {
    Save("file", bytes);
    EXPECT_THAT(ErrorOf([] { ReadWeights("file"); }),
                AllOf(StartsWith("file "), HasSubstr(advice)));
  }
  Save("file", whole);
  EXPECT_THAT(ErrorOf([] { ReadSolverState("file"); }), HasSubstr("--weights"));
  EXPECT_THAT(ErrorOf([] { ReadBlob("file"); }), HasSubstr("--weights"));
}

TEST_F(FormatsTest, OldNetsBecomeTodays) {
  const std::pair<std::string, std::string> cases[] = {
      {R"(layers { name: "a" type: SOFTMAX_LOSS bottom: "x" loss_weight: 2 include { phase: TEST } }
          layers { type: INNER_PRODUCT param: "w" blobs_lr: [1, 2] weight_decay: 0
                   blob_share_mode: PERMISSIVE inner_product_param { num_output: 3 } }
          layers { type: IM2COL } layers { type: HDF5_DATA })",
       R"(layer { name: "a" type: "SoftmaxWithLoss" bottom: "x" loss_weight: 2 include { phase: TEST } }
          layer { type: "InnerProduct" inner_product_param { num_output: 3 }
                  param { name: "w" share_mode: PERMISSIVE lr_mult: 1 decay_mult: 0 }
                  param { lr_mult: 2 } }
          layer { type: "Im2col" } layer { type: "HDF5Data" })"},
      {R"(layers { type: DATA data_param { source: "db" scale: 0.00390625 mirror: true } }
          layers { type: WINDOW_DATA window_data_param { scale: 2 crop_size: 5 } })",
       R"(layer { type: "Data" data_param { source: "db" } transform_param { scale: 0.00390625 mirror: true } }
          layer { type: "WindowData" window_data_param { scale: 2 } transform_param { crop_size: 5 } })"},
      {R"(layers { layer { type: "padding" pad: 2 } bottom: "x" top: "p" }
          layers { layer { name: "c" type: "conv" kernelsize: 5 biasterm: false blobs_lr: 3
                           weight_filler { std: 0.1 } blobs { data: 4 } } bottom: "p" top: "c" }
          layers { layer { type: "pool" pool: AVE num_output: 9 } }
          layers { layer { type: "images" shuffle_images: true meanfile: "m" } }
          layers { layer { type: "window_data" det_fg_fraction: 0.5 } })",
       R"(layer { name: "c" type: "Convolution" bottom: "x" top: "c" param { lr_mult: 3 } blobs { data: 4 }
                  convolution_param { pad: 2 kernel_size: 5 bias_term: false weight_filler { std: 0.1 } } }
          layer { type: "Pooling" pooling_param { pool: AVE } }
          layer { type: "ImageData" image_data_param { shuffle: true } transform_param { mean_file: "m" } }
          layer { type: "WindowData" window_data_param { fg_fraction: 0.5 } })"},
      {R"(input: ["a", "b"] input_dim: [1, 2, 3, 4, 5, 6, 7, 8] layer { name: "z" })",
       R"(layer { name: "input" type: "Input" top: ["a", "b"]
                  input_param { shape { dim: [1, 2, 3, 4] } shape { dim: [5, 6, 7, 8] } } }
          layer { name: "z" })"},
      {R"(input: "a" layer { type: "BatchNorm" param {} param { lr_mult: 1 } param {} })",
       R"(layer { type: "BatchNorm" param { lr_mult: 0 decay_mult: 0 }
                  param { lr_mult: 0 decay_mult: 0 } param { lr_mult: 0 decay_mult: 0 } })"},
  };
  for (const auto& [old, today] : cases) {
    Save("net", old);
    const NetDefinition net = ReadNet("net");
    EXPECT_EQ(net.param.DebugString(), Parsed<caffe::NetParameter>(today).DebugString());
    EXPECT_EQ(net.lines.size(), net.param.layer_size());
    EXPECT_EQ(DefineNet(net.param).param.DebugString(), net.param.DebugString());
  }
}

TEST_F(FormatsTest, SolversKeepTheirLinesAndUpgradeTheirNets) {
  Save("solver",
       "solver_type: ADADELTA\nbase_lr: 1\nnet_param {\ninput: 'x' input_shape { dim: 1 }\nlayers "
       "{ type: RELU } }");
  const SolverDefinition solver = ReadSolver("solver");
  EXPECT_EQ(solver.param.type(), "AdaDelta");
  EXPECT_EQ(solver.Place("base_lr"), "solver:2: ");
  EXPECT_EQ(solver.Place("gamma"), "solver: ");
  EXPECT_THAT(solver.net_param.at(0).lines, ElementsAre(4, 5));
  EXPECT_EQ(solver.param.net_param().layer(1).type(), "ReLU");
  Save("solver", "type: 'SGD'\nsolver_type: SGD");
  EXPECT_THAT(ErrorOf([] { ReadSolver("solver"); }), StartsWith("solver:2: both"));
}

TEST_F(FormatsTest, ReplacesAFileOfAnyName) {
  const std::string name =
      "donn\xC3\xA9"
      "es-\xE6\x95\xB0";
  for (const std::string text : {"old", "new"}) {
    WriteFile(name, [&](std::ostream& file) { file << text; });
    EXPECT_EQ(ReadFile(name), text);
  }
  EXPECT_TRUE(std::filesystem::exists(u"donn\u00E9es-\u6570"));
  EXPECT_THAT(Listing(), ElementsAre(name));
}

#ifndef _WIN32  // It has no limit on the size of files, and links need a privilege.

TEST_F(FormatsTest, AFailedWriteKeepsTheOldFileAndLeavesNothing) {
  Save("w", "old");
  EXPECT_THAT(ErrorOnFullDisk(10, [] { WriteBinary(Weights(), "w"); }),
              HasSubstr(R"(cannot write "w": File too large)"));
  EXPECT_EQ(Load("w"), "old");
  RequireWritable("other");
  EXPECT_THAT(ErrorOf([] { RequireWritable("out/w"); }), HasSubstr("no folder"));
  EXPECT_THAT(Listing(), ElementsAre("w"));
}

TEST_F(FormatsTest, WritingGoesThroughALink) {
  Save("real", "old");
  std::filesystem::create_symlink("real", "link");
  caffe::WriteProtoToTextFile(Parsed<caffe::NetParameter>("name: 'é'"), "link");
  EXPECT_EQ(Load("real"), "name: \"é\"\n");
  caffe::SolverState wrong;
  EXPECT_FALSE(caffe::ReadProtoFromTextFile("link", &wrong));
  EXPECT_THROW(caffe::ReadProtoFromTextFile("gone", &wrong), caffe::Error);
}

#endif
#ifdef USE_HDF5

TEST_F(FormatsTest, Hdf5KeepsLayersOfAnyName) {
  caffe::NetParameter weights = Weights();
  for (const char* name : {"inception/1x1", "fc", "", "fc/0"}) {
    caffe::LayerParameter& layer = *weights.add_layer() = weights.layer(0);
    layer.set_name(name);
    layer.mutable_blobs(1)->set_data(0, static_cast<float>(weights.layer_size()));
  }
  WriteHdf5(weights, "w");
  EXPECT_EQ(ReadWeights("w").DebugString(), weights.DebugString());
  EXPECT_THAT(ErrorOf([] { ReadSolverState("w"); }), HasSubstr("--weights"));
}

TEST_F(FormatsTest, Hdf5KeepsAStateAndFieldsThatCaffeLacks) {
  caffe::SolverState state = State();
  caffe::SolverState::GetReflection()->MutableUnknownFields(&state)->AddVarint(9999, 42);
  WriteHdf5(state, "s");
  EXPECT_EQ(ReadSolverState("s").DebugString(), state.DebugString());
  EXPECT_THAT(ErrorOf([] { ReadWeights("s"); }), HasSubstr("--snapshot"));
  std::filesystem::resize_file("s", 1000);
  EXPECT_THAT(ErrorOf([] { ReadSolverState("s"); }),
              AllOf(HasSubstr("\"s\""), HasSubstr("truncated")));
}

#ifndef _WIN32
TEST_F(FormatsTest, Hdf5LeavesNothingWhereverTheDiskFills) {
  WriteHdf5(Weights(), "w");
  const std::string whole = Load("w");
  for (size_t bytes = 1; bytes < whole.size(); bytes += 500) {
    EXPECT_THAT(ErrorOnFullDisk(bytes, [] { WriteHdf5(Weights(), "w"); }),
                HasSubstr("cannot write"));
    EXPECT_THAT(Listing(), ElementsAre("w"));
    EXPECT_EQ(Load("w"), whole);
  }
}
#endif

#endif

}  // namespace
}  // namespace doppio
