// The GPU's JPEG decoder against libjpeg-turbo and the CPU's resizing: on the host, and on a GPU.
#include <cstdio>  // jpeglib.h needs it first.
#include <random>

#include <google/protobuf/text_format.h>
#include <jpeglib.h>

#include "core/os.h"
#include "data/image_batcher.h"
#include "engines/cuda/kernels/jpeg_tasks.h"
#include "nets.h"
#include "ops/current_engine.h"

namespace doppio {
namespace {

class HostDecoder final : public cuda::PackedJpegDecoder {
  std::byte* Reserve(const Sizes& sizes) override {
    input_.assign(sizes.input, std::byte{0xAB});
    return input_.data();
  }
  const uint8_t* Run(int tasks, const Sizes& sizes) override {
    std::vector<std::byte> scratch(sizes.scratch, std::byte{0xAB});
    output_.assign(sizes.output, 0xAB);
    using cuda::JpegBlock;
    const auto shared = std::make_unique<JpegBlock::Shared>();
    for (int task = 0; task < tasks; ++task) {
      const JpegBlock block(input_.data(), scratch.data(), output_.data(), task, *shared);
      block.Run<JpegBlock::kCodes>();
      block.Run<JpegBlock::kColumns>();
      block.Run<JpegBlock::kRows>();
      block.Run<JpegBlock::kColors>();
      block.Run<JpegBlock::kPixels>();
    }
    return output_.data();
  }

  std::vector<std::byte> input_;
  std::vector<uint8_t> output_;
};

struct CountingDecoder final : JpegDecoder {
  std::vector<const uint8_t*> Decode(std::span<const JpegJob> jobs) override {
    std::vector<const uint8_t*> results = inner->Decode(jobs);
    decoded = std::ssize(results) - std::ranges::count(results, nullptr);
    return results;
  }

  std::unique_ptr<JpegDecoder> inner;
  int64_t decoded = 0;
};

struct Kind {
  int height, width, components = 3, down = 2, across = 2, quality = 90;
  bool optimizes = false, is_progressive = false;
  int restart_rows = 0;
};

// A gradient, flat squares of pure colours, and noise.
std::string Encoded(const Kind& kind) {
  jpeg_compress_struct jpeg{};
  jpeg_error_mgr errors{};
  jpeg.err = jpeg_std_error(&errors);
  jpeg_create_compress(&jpeg);
  std::string file(1 << 20, 0);
  auto* bytes = reinterpret_cast<unsigned char*>(file.data());
  unsigned long size = file.size();  // NOLINT(google-runtime-int)
  jpeg_mem_dest(&jpeg, &bytes, &size);
  jpeg.image_height = kind.height;
  jpeg.image_width = kind.width;
  jpeg.input_components = kind.components;
  jpeg.in_color_space = kind.components == 1 ? JCS_GRAYSCALE : JCS_RGB;
  jpeg_set_defaults(&jpeg);
  jpeg_set_quality(&jpeg, kind.quality, TRUE);
  jpeg.comp_info[0].v_samp_factor = kind.down;
  jpeg.comp_info[0].h_samp_factor = kind.across;
  jpeg.optimize_coding = kind.optimizes ? TRUE : FALSE;
  jpeg.restart_in_rows = kind.restart_rows;
  if (kind.is_progressive) jpeg_simple_progression(&jpeg);
  jpeg_start_compress(&jpeg, TRUE);
  std::mt19937 random(kind.width);
  std::vector<uint8_t> line(int64_t{kind.width} * kind.components);
  for (int y = 0; y < kind.height; ++y) {
    for (int i = 0; i < std::ssize(line); ++i) {
      const int x = i / kind.components, c = i % kind.components, square = x / 21 + y / 19;
      line[i] = square % 3 == 0   ? x + 2 * y * c
                : square % 3 == 1 ? 255 * (square >> c & 1)
                                  : random();
    }
    JSAMPROW row = line.data();
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
  jpeg_destroy_compress(&jpeg);
  return file.substr(0, size);
}

class GpuJpegTest : public ScratchTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    decoder_.inner = std::make_unique<HostDecoder>();
    if (GetParam() == "host") return;
    if (const std::string reason = WhyUnusable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
    const UseEngine engine("cuda");
    decoder_.inner.reset(reinterpret_cast<decltype(&DoppioNewJpegDecoder)>(
        LoadFunction("doppio_gpu", "DoppioNewJpegDecoder"))(CurrentEngine().traits().device));
  }

  // Expects the same batch with the decoder as without. Returns how many files it decoded.
  int64_t Compare(const std::vector<std::string>& files, const std::string& transform) {
    caffe::TransformationParameter param;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(transform, &param));
    const ImageBatcher batcher(param, caffe::TRAIN, std::ssize(files), {});
    const auto load = [&](int64_t item, caffe::Datum& datum) -> const caffe::Datum& {
      datum.set_data(files[item]);
      datum.set_encoded(true);
      return datum;
    };
    const ImageBatcher::Items items{load, [](int64_t item) { return Str(item, ": "); }};
    Batch wanted, got;
    got.jpeg_decoder = &decoder_;
    batcher.Fill(0, {.seed = 1}, items, wanted);
    batcher.Fill(0, {.seed = 1}, items, got);
    const auto &a = wanted[kPixels].bytes, &b = got[kPixels].bytes;
    const size_t first = std::ranges::mismatch(a, b).in1 - a.begin();
    EXPECT_EQ(first, a.size()) << transform << ", file " << first / (a.size() / files.size());
    return decoder_.decoded;
  }

 private:
  CountingDecoder decoder_;
};

TEST_P(GpuJpegTest, GivesTheBytesOfTheCpu) {
  const std::vector<std::string> files{
      Encoded({65, 67}),
      Encoded({96, 80, 3, 2, 2, 30, true}),
      Encoded({70, 113, 3, 1, 2, 100}),
      Encoded({100, 66, 3, 1, 1, 75, true}),
      Encoded({71, 90, 1}),
      Encoded({64, 73, 1, 1, 1, 5}),
  };
  for (const char* transform :
       {"force_color: true crop_size: 64", "force_gray: true crop_size: 60 pad: 9",
        "force_color: true resize: 50 crop_size: 50 pad: 3 color_jitter { contrast: 0.5 }",
        "force_color: true crop_size: 61 random_resized_crop {}",
        "force_color: true crop_size: 55 random_resized_crop {} interpolation: BICUBIC"})
    EXPECT_EQ(Compare(files, transform), std::ssize(files));
  for (const Kind& kind : {Kind{65, 67}, Kind{66, 96, 3, 1, 2}, Kind{375, 500}})
    EXPECT_EQ(Compare({Encoded(kind)}, ""), 1);
}

TEST_P(GpuJpegTest, LeavesOtherKindsToTheCpu) {
  const std::string whole = Encoded({64, 64});
  const std::vector<std::string> files{
      Encoded({.height = 64, .width = 64, .is_progressive = true}),
      Encoded({.height = 64, .width = 64, .restart_rows = 1}),
      Encoded({64, 64, 3, 2, 1}),
      Encoded({64, 64, 3, 1, 4}),
      whole.substr(0, whole.size() - 500) + "\xFF\xD9",
      whole.substr(0, whole.size() - 2) + "more\xFF\xD9",
      whole,
  };
  EXPECT_EQ(Compare(files, ""), 1);
}

TEST_P(GpuJpegTest, DamageChangesNoMoreThanOnTheCpu) {
  std::mt19937 random(1);
  std::vector<std::string> files(100, Encoded({64, 64}));
  for (std::string& file : files)
    file[file.size() - 3 - random() % 1000] = static_cast<char>(random() % 128);
  const int64_t decoded = Compare(files, "");
  EXPECT_GT(decoded, 0);
  EXPECT_LT(decoded, 100);
}

INSTANTIATE_TEST_SUITE_P(On, GpuJpegTest, testing::Values("host", "gpu"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace doppio
