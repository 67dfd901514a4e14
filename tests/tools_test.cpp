// The converters, run as a user runs them.
#include <set>

#include "caffe/config.hpp"
#include "caffe/util/db.hpp"
#include "caffe/util/io.hpp"
#include "core/error.h"
#include "scratch.h"

namespace doppio {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using ToolsTest = ScratchTest;

std::string Succeed(const std::string& command) {
  const Outcome outcome = Shell(command);
  EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.output;
  return outcome.output;
}

// The command must exit with 1 and leave nothing behind.
std::string Refusal(const std::string& command) {
  const std::vector<std::string> before = Listing();
  const Outcome outcome = Shell(command);
  EXPECT_EQ(outcome.status, 1) << command << "\n" << outcome.output;
  EXPECT_EQ(Listing(), before) << command;
  return outcome.output;
}

TEST_F(ToolsTest, UpgradersRewriteOldFiles) {
  Save("net", "layers { type: RELU }");
  Save("solver", "solver_type: ADAM");
  caffe::NetParameter old;
  caffe::ReadProtoFromTextFileOrDie("net", &old);
  caffe::WriteProtoToBinaryFile(old, "weights");
  Succeed(
      "upgrade_net_proto_text net net && upgrade_solver_proto_text solver solver && "
      "upgrade_net_proto_binary weights weights");
  EXPECT_EQ(Load("net"), "layer {\n  type: \"ReLU\"\n}\n");
  EXPECT_EQ(Load("solver"), "type: \"Adam\"\n");
  EXPECT_EQ(Load("weights"), "\xA2\x06\x06\x12\x04ReLU");
  EXPECT_THAT(Refusal("upgrade_net_proto_text net"), HasSubstr("Usage: "));
}

#ifdef USE_LMDB

// "key label shape first-bytes" for each record.
std::vector<std::string> Summary(const std::string& path) {
  const std::unique_ptr<caffe::db::DB> db(caffe::db::GetDB("lmdb"));
  db->Open(path, caffe::db::READ);
  std::vector<std::string> records;
  caffe::Datum datum;
  for (std::unique_ptr<caffe::db::Cursor> at(db->NewCursor()); at->valid(); at->Next()) {
    caffe::ParseRecord(at->view(), 0, &datum);
    records.push_back(Str(at->key(), " ", datum.label(), " ", datum.channels(), "x", datum.height(),
                          "x", datum.width(), " ", datum.data().substr(0, 4)));
  }
  return records;
}

TEST_F(ToolsTest, MnistConvertsAndGivesItsMean) {
  Save("images", "\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x02"s + "ABDH");
  Save("labels", "\0\0\x08\x01\0\0\0\x02\x07\x09"s);
  Succeed("gzip labels && convert_mnist_data images labels.gz db/");
  EXPECT_THAT(Summary("db"), ElementsAre("00000000 7 1x1x2 AB", "00000001 9 1x1x2 DH"));
  EXPECT_THAT(Succeed("compute_image_mean db mean"), HasSubstr("mean_value channel [0]: 67.75"));
  EXPECT_THAT(Succeed("compute_image_mean db"), HasSubstr("std_value channel [0]: 2.68095"));
  caffe::BlobProto mean;
  caffe::ReadProtoFromBinaryFileOrDie("mean", &mean);
  caffe::WriteProtoToTextFile(mean, "text");
  EXPECT_EQ(Load("text"), "num: 1\nchannels: 1\nheight: 1\nwidth: 2\ndata: 66.5\ndata: 69\n");

  EXPECT_THAT(Refusal("convert_mnist_data labels.gz images new"), HasSubstr("swapped"));
  EXPECT_THAT(Refusal("convert_mnist_data --backend=lmbd images labels.gz new"), HasSubstr("lmbd"));
#ifndef _WIN32
  EXPECT_THAT(Refusal("ulimit -f 17; convert_mnist_data images labels.gz new"),
              HasSubstr("\"new\""));
#endif
  std::filesystem::resize_file("images", 19);
  EXPECT_THAT(Refusal("convert_mnist_data images labels.gz new"), HasSubstr("images is cut short"));
}

TEST_F(ToolsTest, CifarConverts) {
  for (const char batch : "12345"s)
    Save(Str("in/data_batch_", batch, ".bin"), "\2" + std::string(3072, batch));
  Save("in/test_batch.bin", "\3" + std::string(3072, 'a') + "\4" + std::string(3071, 'b'));
  EXPECT_THAT(Refusal("convert_cifar_data in . lmdb"), HasSubstr("test_batch.bin is cut short"));
  Succeed("printf b >> in/test_batch.bin; convert_cifar_data in . lmdb");
  EXPECT_EQ(Summary("cifar10_train_lmdb").at(4), "00004 2 3x32x32 5555");
  EXPECT_THAT(Summary("cifar10_test_lmdb"),
              ElementsAre("00000 3 3x32x32 aaaa", "00001 4 3x32x32 bbbb"));
}

#ifdef USE_OPENCV

TEST_F(ToolsTest, ImagesKeepTheirOrderAndBadOnesAreSkipped) {
  Save("root/a.pgm", "P5 2 1 255\nAB");
  Save("root/bad.pgm", "");
  std::string list = "bad.pgm 0\n";
  std::vector<std::string> expected;
  for (int i = 1; i < 100; ++i) {
    list += Str("a.pgm ", i, "\n");
    expected.push_back(Str(i < 10 ? "0000000" : "000000", i, "_a.pgm ", i, " 1x1x2 AB"));
  }
  Save("list", list);
  for (const std::string flag : {"", "--encoded", "--encode_type=png"}) {
    EXPECT_THAT(Succeed("rm -rf db; convert_imageset --gray root list db " + flag),
                HasSubstr("Skipped 1 of 100"));
    EXPECT_EQ(Summary("db"), expected);
  }
  Succeed("convert_imageset --gray --shuffle root list shuffled");
  EXPECT_THAT(Summary("shuffled"), testing::AllOf(testing::SizeIs(99), testing::Ne(expected)));

  Save("root/bad.pgm", "P5 1 2 255\nAB");
  EXPECT_THAT(Refusal("convert_imageset --check_size --encoded root list new"),
              HasSubstr("a.pgm is 2 x 1"));
  EXPECT_THAT(Refusal("convert_imageset --resize_width=5 root list new"),
              HasSubstr("--resize_height"));
  EXPECT_THAT(Refusal("convert_imageset --encode_type=pgn root list new"), HasSubstr("pgn"));
  EXPECT_THAT(Refusal("convert_imageset toor list new"), HasSubstr("toor"));
}

TEST_F(ToolsTest, ClassFoldersAreSplitAndKeepTheirNames) {
  for (int i = 0; i < 20; ++i)
    Save(Str(i % 2 == 0 ? "pets/dog/" : "pets/a cat/", i, ".pgm"), "P5 2 1 255\nAB");
  for (const char* run : {"1", "2"})
    Succeed(Str("convert_imageset --gray --seed=3 --validation=0.2 --validation_db=val", run,
                " pets train", run));
  EXPECT_EQ(Load("train1/labels.txt"), "a cat\ndog\n");
  EXPECT_EQ(Load("val1/labels.txt"), "a cat\ndog\n");
  EXPECT_EQ(Summary("train1"), Summary("train2"));
  EXPECT_EQ(Summary("val1"), Summary("val2"));
  EXPECT_THAT(Summary("val1"), testing::Contains(HasSubstr(".pgm 1 ")).Times(2));
  std::set<std::string> images;
  for (const char* db : {"train1", "val1"}) {
    for (const std::string& record : Summary(db))
      EXPECT_TRUE(images.insert(record.substr(9)).second);
  }
  EXPECT_THAT(images,
              testing::AllOf(testing::SizeIs(20), testing::Contains("dog/0.pgm 1 1x1x2 AB")));
  EXPECT_THAT(Refusal("convert_imageset --validation=0.2 pets new"), HasSubstr("--validation_db"));
  EXPECT_THAT(Refusal("convert_imageset --validation_db=./new/ pets new"),
              HasSubstr("a second database"));
  EXPECT_THAT(Refusal("convert_imageset --validation=20 --validation_db=v pets new"),
              HasSubstr("between 0 and 1"));

  Save(
      "net",
      R"(layer { type: "Data" top: ["a", "b"] include { phase: TRAIN } data_param { source: "train1" batch_size: 1 } }
                 layer { type: "ImageData" top: ["a", "b"] include { phase: TEST } image_data_param { source: "pets" } })");
  Save("solver", "net: 'net' lr_policy: 'fixed' test_iter: 1 test_interval: 1");
  std::filesystem::remove_all("pets/a cat");
  EXPECT_THAT(Refusal("caffe train --solver=solver"),
              HasSubstr(R"(its class 0 is "dog", but that of the training data is "a cat")"));
}

#endif
#endif

}  // namespace
}  // namespace doppio
