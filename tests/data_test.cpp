#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include <google/protobuf/text_format.h>

#include "caffe/config.hpp"
#include "caffe/util/db.hpp"
#include "caffe/util/io.hpp"
#include "core/error.h"
#include "data/images.h"
#include "data/source.h"
#include "formats/hdf5.h"
#include "scratch.h"

namespace doppio {
namespace {

namespace db = caffe::db;
using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using DataTest = ScratchTest;

caffe::LayerParameter LayerOf(const std::string& text) {
  caffe::LayerParameter layer;
  EXPECT_TRUE(
      google::protobuf::TextFormat::ParseFromString("top: ['data', 'label'] " + text, &layer));
  return layer;
}

template <class T = float>
std::vector<T> ValuesOf(const HostArray& array) {
  const auto* values = reinterpret_cast<const T*>(array.bytes.data());
  return {values, values + array.shape.Count()};
}

// The labels of a run of batches.
std::vector<float> Labels(Source& source, int first, int last, uint64_t seed = 1) {
  std::vector<float> labels;
  for (int number = first; number < last; ++number) {
    for (const float label : ValuesOf(source.Read(number, {seed})[kLabels]))
      labels.push_back(label);
  }
  return labels;
}

// Pixels count up from 0.
std::string Record(int label, int channels = 1, int height = 2, int width = 2) {
  caffe::Datum datum;
  datum.set_label(label);
  datum.set_channels(channels);
  datum.set_height(height);
  datum.set_width(width);
  for (int i = 0; i < channels * height * width; ++i)
    datum.mutable_data()->push_back(static_cast<char>(i));
  return datum.SerializeAsString();
}

class DatabaseTest : public ScratchTest, public testing::WithParamInterface<std::string> {
 protected:
  static std::unique_ptr<db::DB> Open(db::Mode mode) {
    std::unique_ptr<db::DB> database(db::GetDB(GetParam()));
    database->Open("db", mode);
    return database;
  }

  static void Put(db::DB& database, const std::vector<std::string>& records, int first_key = 1000) {
    const std::unique_ptr<db::Transaction> transaction(database.NewTransaction());
    for (const std::string& record : records) transaction->Put(Str(first_key++), record);
    transaction->Commit();
  }

  static void Make(const std::vector<std::string>& records) {
    std::filesystem::remove_all("db");
    Put(*Open(db::NEW), records);
  }

  static std::unique_ptr<Source> Read(int batch_size, const std::string& transform = "",
                                      caffe::Phase phase = caffe::TRAIN, const Shape& mean = {}) {
    const std::string text = Str("data_param { source: 'db' batch_size: ", batch_size,
                                 " } transform_param {", transform, "}");
    return OpenDatabaseSource(LayerOf(text), phase, mean);
  }
};

TEST_P(DatabaseTest, AppearsOnlyWhenComplete) {
  EXPECT_EQ(ErrorOf([] {
              const auto database = Open(db::NEW);
              Put(*database, {"a"});
              EXPECT_FALSE(std::filesystem::exists("db"));
              Fail("interrupted");
            }),
            "interrupted");
  EXPECT_THAT(Listing(), IsEmpty());
  std::filesystem::create_directory("db");  // An empty folder is not in the way.
  Make({"a"});
  EXPECT_THAT(Listing(), ElementsAre("db"));
  EXPECT_THAT(ErrorOf([] { Open(db::NEW); }), HasSubstr("already exists"));
}

TEST_P(DatabaseTest, GrowsAndReadsInKeyOrder) {
  const std::string large(3 << 20, 'x');  // Past LMDB's first map.
  Make({"b", large});
  Put(*Open(db::WRITE), {"a"}, 0);
  const std::unique_ptr<db::Cursor> cursor(Open(db::READ)->NewCursor());
  std::vector<std::string> keys;
  for (; cursor->valid(); cursor->Next())
    keys.push_back(Str(cursor->key(), ":", cursor->value().size()));
  EXPECT_THAT(keys, ElementsAre("0:1", "1000:1", "1001:3145728"));
}

TEST_P(DatabaseTest, AWritersCursorKeepsItsRecordsWhileTheyAreRewritten) {
  const std::vector<std::string> old(400, "old");
  const std::unique_ptr<db::DB> database = Open(db::NEW);
  Put(*database, old);
  std::vector<std::string> seen;
  for (const std::unique_ptr<db::Cursor> at(database->NewCursor()); at->valid(); at->Next()) {
    seen.push_back(at->value());
    if (seen.size() % 50 == 1) Put(*database, std::vector<std::string>(400, "new"));
  }
  EXPECT_EQ(seen, old);
  EXPECT_EQ(std::unique_ptr<db::Cursor>(database->NewCursor())->value(), "new");
}

TEST_P(DatabaseTest, ManyReadersChangeNothingOnTheDisk) {
  Make({Record(0), Record(1)});
  std::filesystem::remove("db/lock.mdb");
  std::filesystem::remove("db/LOCK");
  const auto contents = [] {
    std::map<std::string, std::string> files;
    for (const std::string& name : Listing("db")) files[name] = Load("db/" + name);
    return files;
  };
  const auto before = contents();
  const auto first = Read(1);
  EXPECT_THAT(Labels(*Read(1), 0, 2), ElementsAre(0, 1));
  EXPECT_THAT(Labels(*first, 0, 2), ElementsAre(0, 1));
  EXPECT_EQ(contents(), before);
}

TEST_P(DatabaseTest, AReaderLeavesAloneTheTablesThatAWriterHasBegun) {
  if (GetParam() != "leveldb") return;
  const std::unique_ptr<db::DB> writer = Open(db::WRITE);
  Put(*writer, {Record(0), Record(1)});  // Still in its log, which a reader turns into a table.
  const auto table = [](int number) { return Str("db/00000", number, ".ldb"); };
  for (int number = 4; number < 10; ++number) Save(table(number), "begun");
  EXPECT_THAT(Labels(*Read(1), 0, 2), ElementsAre(0, 1));
  for (int number = 4; number < 10; ++number) EXPECT_EQ(Load(table(number)), "begun");
}

TEST_P(DatabaseTest, BatchesWrapAndAnyOneCanBeAskedFor) {
  Make({Record(0), Record(1), Record(2), Record(3), Record(4)});
  const auto source = Read(3);
  EXPECT_THAT(Labels(*source, 1'000'000'001, 1'000'000'002), ElementsAre(3, 4, 0));
  for (const int number : {0, 0, 1, 2, 3, 1, 77, 78, 2}) {
    EXPECT_THAT(Labels(*source, number, number + 1),
                ElementsAre(3 * number % 5, (3 * number + 1) % 5, (3 * number + 2) % 5));
  }
  const std::vector<float> labels = Labels(*source, 0, 1000);
  for (size_t i = 0; i < labels.size(); ++i) ASSERT_EQ(labels[i], i % 5);
}

TEST_P(DatabaseTest, RanksTakeRecordsInTurn) {
  Make({Record(0), Record(1), Record(2), Record(3), Record(4)});
  EXPECT_THAT(ValuesOf(Read(2)->Read(1, {1, 0, 3})[kLabels]), ElementsAre(1, 4));
  EXPECT_THAT(ValuesOf(Read(2)->Read(1, {1, 2, 3})[kLabels]), ElementsAre(3, 1));
}

TEST_P(DatabaseTest, AnLmdbIsShuffledAnewForEachEpoch) {
  std::vector<std::string> records(12);
  for (int i = 0; i < 12; ++i) records[i] = Record(i);
  Make(records);
  const auto open = [] {
    return OpenDatabaseSource(LayerOf("data_param { source: 'db' batch_size: 4 shuffle: true }"),
                              caffe::TRAIN, {});
  };
  if (GetParam() != "lmdb") {
    EXPECT_THAT(ErrorOf(open), HasSubstr("--backend=lmdb"));
    return;
  }
  const std::vector<float> plain = Labels(*Read(4), 0, 3), both = Labels(*open(), 0, 6);
  const std::vector first(both.begin(), both.begin() + 12), second = Labels(*open(), 3, 6);
  EXPECT_THAT(first, AllOf(testing::Ne(plain), testing::UnorderedElementsAreArray(plain)));
  EXPECT_THAT(second, AllOf(testing::Ne(first), testing::UnorderedElementsAreArray(plain)));
  EXPECT_THAT(second, testing::ElementsAreArray(both.begin() + 12, both.end()));
  records[6] = "junk";
  Make(records);
  EXPECT_THAT(ErrorOf([&] { Labels(*open(), 0, 3); }), HasSubstr(R"(record 7 (key "1006"))"));
}

TEST_P(DatabaseTest, CropsTheCentreToTestAndAnywhereToTrain) {
  Make({Record(0, 2, 3, 4)});
  EXPECT_THAT(ValuesOf<uint8_t>(Read(1, "crop_size: 2", caffe::TEST)->Read(0, {1})[kPixels]),
              ElementsAre(1, 2, 5, 6, 13, 14, 17, 18));

  const auto source = Read(1, "crop_size: 2 mirror: true");
  std::vector<std::vector<int32_t>> placements;
  for (int number = 0; number < 200; ++number) {
    const Batch& batch = source->Read(number, {1});
    placements.push_back(ValuesOf<int32_t>(batch[kPlacements]));
    ASSERT_EQ(ValuesOf<uint8_t>(batch[kPixels])[0],
              4 * placements.back()[0] + placements.back()[1]);
  }
  EXPECT_EQ(std::set(placements.begin(), placements.end()).size(), 2 * 3 * 2);
  const auto drawn = [&](uint64_t seed) {
    return ValuesOf<int32_t>(Read(50, "crop_size: 2")->Read(3, {seed})[kPlacements]);
  };
  EXPECT_EQ(drawn(1), drawn(1));
  EXPECT_NE(drawn(1), drawn(2));
}

TEST_P(DatabaseTest, ABadRecordFailsItsOwnBatchAndIsNamed) {
  const std::string whole = Record(0);
  const std::pair<std::string, std::string> cases[] = {
      {Record(0, 1, 3, 5), "[1, 3, 5], but its batch has [1, 2, 2]"},
      {"\x89PNG\r\n", "not a Datum"},
      {whole + "\x10\x03", "4 values for the channels, height and width [1, 3, 2]"},
      {whole + "\x22\x00"s + "\x35\0\0\0\0\x35\0\0\0\0\x35\0\0\0\0\x35\0\0\0\0"s, "mixes records"},
  };
  for (const auto& [record, advice] : cases) {
    Make({whole, whole, whole, record});
    const auto source = Read(2);
    EXPECT_THAT(Labels(*source, 0, 1), ElementsAre(0, 0));
    EXPECT_THAT(ErrorOf([&] { source->Read(1, {1}); }),
                AllOf(HasSubstr(R"(record 4 (key "1003") of "db")"), HasSubstr(advice)));
  }
}

TEST_P(DatabaseTest, BadSettingsAreRefused) {
  EXPECT_THAT(ErrorOf([] { Read(1); }), HasSubstr("no such file"));
  std::filesystem::create_directory("db");
  EXPECT_THAT(ErrorOf([] { Read(1); }), HasSubstr("no database"));
  Make({});
  EXPECT_THAT(ErrorOf([] { Read(1); }), HasSubstr("is empty"));
  Make({Record(0)});
  EXPECT_THAT(ErrorOf([] { Read(0); }), HasSubstr("batch_size"));
  EXPECT_THAT(ErrorOf([] { Read(INT32_MAX)->Read(0, {1}); }), HasSubstr("too large"));
  EXPECT_THAT(ErrorOf([] { Read(1, "crop_size: 3")->Read(0, {1}); }), HasSubstr("crop_size: 3"));
  EXPECT_THAT(ErrorOf([] {
                Read(1, "mean_file: 'm'", caffe::TEST, {1, 4, 4})->Read(0, {1});
              }),
              HasSubstr(R"("m" has [1, 4, 4])"));
}

TEST_P(DatabaseTest, WarnsOnceOfRecordsSortedByClass) {
  const struct {
    int (*label)(int);
    bool sorted;
  } cases[] = {{[](int i) { return i / 20; }, true},
               {[](int i) { return i % 3; }, false},
               {[](int i) { return i; }, false},
               {[](int i) { return i == 50 ? 1 : 0; }, false}};
  for (const auto& [label, sorted] : cases) {
    std::vector<std::string> records(60);
    for (int i = 0; i < 60; ++i) records[i] = Record(label(i));
    Make(records);
    testing::internal::CaptureStderr();
    Labels(*Read(10), 0, 20);
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_EQ(log.find("sorted by class") != std::string::npos, sorted);
    EXPECT_EQ(log.find("sorted by class"), log.rfind("sorted by class"));
  }
}

TEST_P(DatabaseTest, DamageIsAnErrorAndNoCrash) {
  const auto read_all = [] { Labels(*Read(100), 0, 10); };
  const auto largest_file = [] {
    return "db/" + std::ranges::max(Listing("db"), {},
                                    [](const auto& name) { return Load("db/" + name).size(); });
  };
  Make(std::vector(1000, Record(0, 1, 10, 10)));
  std::string bytes = Load(largest_file());
  const auto middle = static_cast<int>(bytes.find_last_not_of('\0') / 2);  // Windows pads an LMDB.
  std::fill_n(bytes.begin() + middle, 9000, '\1');
  Save(largest_file(), bytes);
  EXPECT_THAT(ErrorOf(read_all), HasSubstr("\"db\""));
  if (GetParam() != "lmdb") return;
  std::filesystem::resize_file("db/data.mdb", middle);
  EXPECT_THAT(ErrorOf(read_all), HasSubstr("cut short"));
  Make({"a", "b"});
  const std::unique_ptr<db::Cursor> cursor(Open(db::READ)->NewCursor());
  Put(*Open(db::WRITE), {"c"});
  EXPECT_THAT(ErrorOf([&] { cursor->Next(); }), HasSubstr("was changed"));
}

TEST_P(DatabaseTest, AnLmdbWithAnyBytesChangedIsReadOrRefused) {
  if (GetParam() != "lmdb") return;
  std::vector<std::string> records(300, "short");
  records[7] = records[299] = std::string(5000, 'x');  // On pages of their own.
  Make(records);
  const std::string sound = Load("db/data.mdb");
  const size_t pages = sound.find_last_not_of('\0') / 4096 + 1;  // On Windows, zeros follow.
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes = sound;
    for (int i = 0; i < 3; ++i) {
      const size_t page = random() % pages * 4096;  // Offsets are at its ends.
      bytes[page + (4096 - 200 + random() % 400) % 4096] = static_cast<char>(random());
    }
    Save("db/data.mdb", bytes);
    const std::string error = ErrorOf([] {
      for (std::unique_ptr<db::Cursor> at(Open(db::READ)->NewCursor()); at->valid(); at->Next())
        EXPECT_EQ(at->value().size(), at->view().size());
    });
    if (error == "no error") continue;
    EXPECT_THAT(error, HasSubstr("\"db"));
    ++refused;
  }
  EXPECT_GT(refused, 50);
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(DatabaseTest);
#ifdef USE_LMDB
INSTANTIATE_TEST_SUITE_P(Lmdb, DatabaseTest, testing::Values("lmdb"));
#endif
#ifdef USE_LEVELDB
INSTANTIATE_TEST_SUITE_P(LevelDb, DatabaseTest, testing::Values("leveldb"));
#endif

TEST_F(DataTest, ListsReadAlikeHoweverTheyWereTyped) {
  Save("root/a b, c.png", "");
  Save("root/in/d.png", "");
  for (const char* text : {
           "a b, c.png 3\nin/d.png -1\n",
           "\xEF\xBB\xBF  a b, c.png\t3 \r\n\r\nin/d.png    -1",
           "file,label\n\"a b, c.png\",3\n,\nin/d.png,-1,\n",
           "# 2 images\n\"a b, c.png\";\"+3\"\nin\\d.png;-1.0\n",
       }) {
    Save("list", text);
    for (const char* root : {"root/", "root"}) {
      std::vector<std::string> found;
      for (const auto& image : caffe::ReadImageList("list", root))
        found.push_back(Str(std::filesystem::path(image.path).generic_string(), "=", image.label));
      EXPECT_THAT(found, ElementsAre("root/a b, c.png=3", "root/in/d.png=-1")) << text;
    }
  }
  Save("list", "a b, c.png\nin/d.png\n");
  EXPECT_EQ(caffe::ReadImageList("list", "root").size(), 2);
}

TEST_F(DataTest, ListsCarrySeveralLabelsOrFractions) {
  Save("a 1", "");
  const std::pair<const char*, std::vector<float>> cases[] = {
      {"a 1 2", {}},
      {"a 1 0.5", {0.5}},
      {"a 1 0.5\nmissing 1 2", {0.5}},
      {"a 1 2\na 1 0.5", {2}},
      {"a 1 2 -3e-1", {2, -0.3F}},
      {"file,x,y\r\n\"a 1\",1,0,\r\n", {1, 0}},
      {"a 1\t0.25\t4", {0.25, 4}},
  };
  for (const auto& [text, labels] : cases) {
    Save("list", text);
    const caffe::ListedImage first = caffe::ReadImageList("list", "").at(0);
    EXPECT_EQ(first.path, "a 1");
    EXPECT_EQ(first.labels, labels) << text;
  }
}

TEST_F(DataTest, ClassFoldersAreNumberedByName) {
  for (const char* file : {"b/2.JPG", "b/deep/1.png", "b/.hidden.jpg", "b/notes.txt", "a b/x.jpeg",
                           ".git/y.png", "__MACOSX/b/._2.JPG", "loose.jpg"})
    Save(Str("root/", file), "");

  std::filesystem::create_directory("root/ab");
  std::vector<std::string> classes, found;
  for (const auto& image : caffe::ReadImageList("root", "", &classes))
    found.push_back(Str(image.name, "=", image.label));
  EXPECT_THAT(classes, ElementsAre("a b", "ab", "b"));
  EXPECT_THAT(found, ElementsAre("a b/x.jpeg=0", "b/2.JPG=2", "b/deep/1.png=2"));
  EXPECT_THAT(ErrorOf([] { caffe::ReadImageList("root/a b", ""); }),
              HasSubstr("no folders with images"));
  Save("set/train/cat/1.jpg", "");
  EXPECT_THAT(ErrorOf([] { caffe::ReadImageList("set", ""); }), HasSubstr("parts of a data set"));
}

TEST_F(DataTest, ASplitTakesItsShareOfEachClass) {
  const auto split = [](uint64_t seed) {
    std::vector<caffe::ListedImage> images(151);
    for (int i = 0; i < 151; ++i) images[i] = {.label = i == 150 ? 2 : i % 3 / 2, .line = i};
    std::vector<std::vector<int>> lines(3);
    for (const auto& image : caffe::SplitOff(images, 0.2, seed))
      lines[image.label].push_back(image.line);
    EXPECT_EQ(images.size(), 121);
    return lines;
  };
  EXPECT_THAT(split(1), ElementsAre(testing::SizeIs(20), testing::SizeIs(10), IsEmpty()));
  EXPECT_EQ(split(1), split(1));
  EXPECT_NE(split(1), split(2));
}

TEST_F(DataTest, AmbiguousListsAreRefused) {
  Save("a.png", "");
  const std::pair<std::string, std::string> cases[] = {
      {"a.png 1\na.png cat", R"(list:2: the label "cat")"},
      {"a.png nan", "list:1: the label nan"},
      {"a.png 4294967296", "list:1: the label"},
      {"a.png cat 2", R"(list:1: the label "cat")"},
      {"a.png;0,5", "list:1: a comma among the labels"},
      {"a.png 1 2\na.png 1", "list:2: this line has 1 label, but line 1 has 2"},
      {"a.png 1\n\na.png", "list:3: this line has no label"},
      {"\n\n", "list lists no images"},
      {std::string(70000, 'x'), "list:1: the line is over"},
  };
  for (const auto& [text, advice] : cases) {
    Save("list", text);
    EXPECT_THAT(ErrorOf([] { caffe::ReadImageList("list", ""); }), HasSubstr(advice));
  }
}

// Of a PNG that Pillow wrote, given in hexadecimal after its signature.
std::vector<float> ClassesIn(const std::string& digits) {
  std::string file = "\x89PNG\r\n\x1A\n";
  for (size_t i = 0; i < digits.size(); i += 2)
    file += static_cast<char>(std::stoi(digits.substr(i, 2), nullptr, 16));
  const Pixels mask = DecodeMask(file);
  const auto* classes = reinterpret_cast<const float*>(mask.data);
  return {classes, classes + mask.width};
}

TEST_F(DataTest, AMaskHasItsIndicesAndNotItsColours) {
  constexpr const char* kPaletteOfTwoBits =
      "0000000d4948445200000003000000010203000000668efc270000000c504c54450909098000000080000708"
      "094ce18cbc0000000174524e530040e6d8660000000a49444154789c63900100001e001de6b04b5600000000"
      "49454e44ae426082";
  constexpr const char* kSixteenBits =
      "0000000d49484452000000030000000110000000006e1b972b0000000f49444154789c63606067d4f9ff1f00"
      "03af0233448561840000000049454e44ae426082";
  constexpr const char* kColour =
      "0000000d4948445200000001000000010802000000907753de0000000c49444154789c636064620600000e00"
      "07d76fe4780000000049454e44ae426082";
  EXPECT_THAT(ClassesIn(kPaletteOfTwoBits), ElementsAre(0, 1, 3));
  EXPECT_THAT(ClassesIn(kSixteenBits), ElementsAre(7, 300, 65535));
  EXPECT_THAT(ErrorOf([&] { ClassesIn(kColour); }), HasSubstr("it has colours"));
}

#ifdef USE_OPENCV

constexpr const char* kRedThenBlue = "P3 2 1 255\n200 0 0  0 0 100\n";

TEST_F(DataTest, ImagesAreBlueGreenRedPlanes) {
  const struct {
    int width;
    bool color;
    std::string encoding;
    std::vector<uint8_t> pixels;
  } cases[] = {
      {0, true, "", {0, 100, 0, 0, 200, 0}},
      {0, true, "PNG", {0, 100, 0, 0, 200, 0}},
      {0, true, "ppm", {0, 100, 0, 0, 200, 0}},
      {0, false, "", {60, 11}},  // 0.299 R + 0.587 G + 0.114 B
      {4, true, "ppm", {0, 25, 75, 100, 0, 0, 0, 0, 200, 150, 50, 0}},
  };
  Save("a.ppm", kRedThenBlue);
  for (const auto& [width, color, encoding, pixels] : cases) {
    caffe::Datum datum;
    ASSERT_TRUE(caffe::ReadImageToDatum("a.ppm", 7, width / 4, width, color, encoding, &datum));
    EXPECT_EQ(datum.data() == kRedThenBlue, encoding == "ppm" && width == 0);
    EXPECT_EQ(caffe::DecodeDatumNative(&datum), !encoding.empty());
    EXPECT_THAT(datum.data(), testing::ElementsAreArray(std::string(pixels.begin(), pixels.end())));
    EXPECT_EQ(datum.label(), 7);
  }
}

TEST_F(DataTest, AListIsShuffledAnewForEachPass) {
  Save("a.ppm", kRedThenBlue);
  std::string list;
  for (int label = 0; label < 12; ++label) list += Str("a.ppm ", label, "\n");
  Save("list", list);
  const auto open = [](const std::string& options) {
    return OpenImageListSource(
        LayerOf("image_data_param { source: 'list' batch_size: 4 " + options + "}"), caffe::TRAIN,
        {});
  };
  const std::vector<float> plain = Labels(*open(""), 0, 3);
  EXPECT_THAT(plain, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
  const auto source = open("shuffle: true");
  const std::vector<float> first = Labels(*source, 0, 3);
  const std::vector<float> second = Labels(*source, 3, 6);
  EXPECT_THAT(first, AllOf(testing::Ne(plain), testing::UnorderedElementsAreArray(plain)));
  EXPECT_THAT(second, AllOf(testing::Ne(first), testing::UnorderedElementsAreArray(plain)));
  EXPECT_EQ(Labels(*open("shuffle: true"), 3, 6), second);
  std::set<float> starts;
  for (int seed = 0; seed < 30; ++seed) starts.insert(Labels(*open("rand_skip: 3"), 0, 1, seed)[0]);
  EXPECT_THAT(starts, ElementsAre(0, 1, 2));

  Save("list", list + "b.ppm 0\n");
  EXPECT_THAT(ErrorOf([&] { open(""); }), HasSubstr(R"(list:13: "b.ppm": no such file)"));
  Save("b.ppm", "not a picture");
  EXPECT_THAT(ErrorOf([&] { Labels(*open(""), 0, 4); }),
              HasSubstr("list:13: b.ppm: it is damaged"));
}

#endif
#ifdef USE_HDF5

// Labels count up from `first`, and each row of data holds its label.
void SaveRows(const std::string& path, int first, int rows, int width = 2) {
  std::vector<int32_t> labels(rows);
  std::iota(labels.begin(), labels.end(), first);
  const auto file = CreateHdf5(path);
  file->Write("label", {rows}, DType::kInt, labels.data());
  for (const int label : labels)
    file->Append("data", {1, width}, std::vector(width, static_cast<float>(label)).data());
  file->Finish();
}

TEST_F(DataTest, Hdf5RowsRunAcrossFiles) {
  SaveRows("a b.h5", 0, 7);
  SaveRows("c.h5", 7, 5);
  Save("list", "a b.h5 \r\n\r\nc.h5");
  const auto open = [](const std::string& options) {
    return OpenHdf5Source(LayerOf("hdf5_data_param { source: 'list' " + options + "}"));
  };
  EXPECT_THAT(Labels(*open("batch_size: 5"), 1, 3), ElementsAre(5, 6, 7, 8, 9, 10, 11, 0, 1, 2));
  const auto source = open("batch_size: 3 shuffle: true");
  const std::vector<float> second = Labels(*source, 4, 8);
  EXPECT_THAT(second, testing::UnorderedElementsAreArray(Labels(*open("batch_size: 12"), 0, 1)));
  EXPECT_NE(Labels(*source, 0, 4), second);
  EXPECT_EQ(Labels(*source, 4, 8), second);
  EXPECT_THAT(ValuesOf(source->Read(4, {1})[0]),
              ElementsAre(second[0], second[0], second[1], second[1], second[2], second[2]));

  SaveRows("c.h5", 7, 5, 3);
  EXPECT_THAT(ErrorOf([&] { open("batch_size: 1"); }),
              HasSubstr("c.h5: the rows of \"data\" have the shape [3]"));
  SaveRows("c.h5", 7, 0);
  EXPECT_THAT(ErrorOf([&] { open("batch_size: 1"); }), HasSubstr("c.h5 has no dataset \"data\""));
  std::filesystem::rename("c.h5", "list");
  EXPECT_THAT(ErrorOf([&] { open("batch_size: 1"); }), HasSubstr("must be a text file"));
}

#endif

}  // namespace
}  // namespace doppio
