// The sources of the Data, AnnotatedData and ImageData layers.
#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <unordered_set>

#include "caffe/util/db.hpp"
#include "caffe/util/io.hpp"
#include "core/error.h"
#include "data/annotated.h"
#include "data/images.h"
#include "data/sequence.h"
#include "formats/disk.h"

namespace doppio {
namespace {

// Watches the first labels of a training set, and warns if they come one class after another.
class SortedLabelWatch {
 public:
  SortedLabelWatch(bool wanted, std::string warning)
      : watching_(wanted), warning_(std::move(warning)) {}

  void See(int64_t number, Batch& batch) {
    const Shape& shape = batch[kLabels].shape;
    for (int64_t item = 0; watching_ && shape.rank() == 1 && item < shape[0]; ++item)
      See(number * shape[0] + item, Values<float>(batch[kLabels])[item]);
  }

 private:
  void See(int64_t index, float label) {
    // A rare class makes one long run by chance, so the longest does not count. Twelve repeats
    // besides it come once in 2^24 shuffles of two equal classes.
    constexpr int64_t kRepeats = 12;
    constexpr size_t kMostClasses = 1000;
    if (index != count_) return;
    const bool repeats = count_++ > 0 && label == last_;
    last_ = label;
    run_ = repeats ? run_ + 1 : 0;
    longest_ = std::max(longest_, run_);
    if (!repeats) watching_ = classes_.insert(label).second && classes_.size() < kMostClasses;
    if (watching_ && count_ - std::ssize(classes_) - longest_ >= kRepeats) {
      LOG(WARNING) << warning_;
      watching_ = false;
    }
  }

  bool watching_;
  std::string warning_;
  std::unordered_set<float> classes_;
  int64_t count_ = 0, run_ = 0, longest_ = 0;
  float last_ = 0;
};

std::string SortedWarning(const caffe::LayerParameter& layer, const std::string& source,
                          const char* fix) {
  return Str("layer ", Quoted(layer.name()), ": ", Quoted(source),
             " seems sorted by class, so a batch holds one class and training suffers; ", fix);
}

void Note(int label, std::span<const float> labels, KnownLabels& known) {
  constexpr size_t kEnough = 1 << 16;  // Else they are no classes.
  if (labels.size() > 1 || known.values.size() >= kEnough) return;
  const float value = labels.empty() ? static_cast<float>(label) : labels[0];
  if (!std::isnan(value)) known.values.insert(value);
}

std::unique_ptr<caffe::db::Cursor> OpenCursor(const caffe::DataParameter& param) {
  Require(!param.source().empty(), "data_param has no source; name the database's folder");
  const std::unique_ptr<caffe::db::DB> db(caffe::db::GetDB(param.backend()));
  db->Open(param.source(), caffe::db::READ);
  return std::unique_ptr<caffe::db::Cursor>(db->NewCursor());
}

class DatabaseReader final : public Reader {
 public:
  DatabaseReader(const caffe::LayerParameter& layer, caffe::Phase phase, const Shape& mean_shape,
                 bool is_annotated)
      : source_(layer.data_param().source()),
        batcher_(is_annotated ? Augmenter::Rest(layer.transform_param()) : layer.transform_param(),
                 phase, BatchSize(layer.data_param().batch_size()), mean_shape),
        watch_(phase == caffe::TRAIN && layer.top_size() > 1 && !layer.data_param().shuffle(),
               SortedWarning(layer, source_, "set shuffle: true, or convert it with --shuffle")) {
    cursor_ = OpenCursor(layer.data_param());
    Require(cursor_->valid(), "the database ", Quoted(source_), " is empty; convert it again");
    if (is_annotated) {
      augmenter_.emplace(layer);
      has_boxes_ = layer.annotated_data_param().has_anno_type() ||
                   ParseAnnotated(cursor_->view()).has_type();
    }
    if (layer.top_size() > 1) FindLabels();
    walker_.own = {.blocks = {count_}};  // Seek() wraps round once it has met the end.
    if (layer.data_param().shuffle()) {
      Require(cursor_->views_last(), "shuffle is for an LMDB, and ", Quoted(source_),
              " is a LevelDB; convert it with --backend=lmdb");
      ListRecords();
      walker_.own = {.blocks = {std::ssize(all_)}, .shuffles = true};
    }
    Rewind();
  }

  void Fill(int64_t number, const Order& order, Batch& batch) override {
    if (order.pairing && order.pairing->shuffles && all_.empty()) ListRecords();
    if (!all_.empty()) Rewind();  // Which notices a writer.
    const std::vector<int64_t> indices = walker_.Indices(number, batcher_.batch_size(), order);
    records_.resize(indices.size());
    for (size_t item = 0; item < indices.size(); ++item) Find(indices[item], records_[item]);
    std::vector<Augmenter::Objects> objects(augmenter_ ? indices.size() : 0);
    const auto load = [&](int64_t item, caffe::Datum& datum) {
      if (!augmenter_) return ParseDatum(records_[item].bytes, datum);
      datum.clear_labels();
      objects[item] =
          augmenter_->Apply(ParseAnnotated(records_[item].bytes), batcher_.channels, order.seed,
                            order.Position(number, batcher_.batch_size(), item), datum);
      return DatumView(datum);
    };
    const auto place = [&](int64_t item) {
      Record& record = records_[item];
      if (!all_.empty()) {
        Seek(record.index);
        record.key = cursor_->key();
      }
      return Str("record ", record.index + 1, " (key ", Quoted(record.key), ") of ",
                 Quoted(source_), ": ");
    };
    batcher_.Fill(number, order, {load, place, /*are_files=*/augmenter_.has_value()}, batch);
    if (has_boxes_) augmenter_->WriteRows(std::move(objects), batch);
    if (!order.pairing || !order.pairing->shuffles) watch_.See(number, batch);
  }

 private:
  struct Record {
    int64_t index = 0;
    std::string key;  // Left for later if the records are listed.
    std::string_view bytes;
    std::string copy;  // Where the cursor's view does not last.
  };

  static caffe::AnnotatedDatum ParseAnnotated(std::string_view bytes) {
    caffe::AnnotatedDatum record;
    Require(
        record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) && record.has_datum(),
        "it is not an AnnotatedDatum; make the database with convert_annoset");
    return record;
  }

  // Notes the classes of the cursor's record, and warns of boxes that cannot be right.
  void CheckBoxes() {
    const std::string place = Str("key ", Quoted(cursor_->key()), " of ", Quoted(source_), ": ");
    caffe::AnnotatedDatum record;
    WithPlace(place, [&] { record = ParseAnnotated(cursor_->view()); });
    if (!has_boxes_) return Note(record.datum().label(), {}, known_labels);
    for (const caffe::AnnotationGroup& group : record.annotation_group()) {
      Note(group.group_label(), {}, known_labels);
      for (const caffe::Annotation& one : group.annotation()) {
        const Rectangle box{one.bbox().xmin(), one.bbox().ymin(), one.bbox().xmax(),
                            one.bbox().ymax()};
        LOG_IF(WARNING, !(box.Clipped().Area() > 0))
            << place << "a box has no area within its image, and is left out";
      }
    }
  }

  void FindLabels() {
    constexpr size_t kSampledBytes = 1 << 24;  // Some milliseconds' worth.
    caffe::Datum datum;
    for (size_t bytes = 0; cursor_->valid() && bytes < kSampledBytes; cursor_->Next()) {
      const std::string_view record = cursor_->view();
      bytes += record.size() + sizeof(datum);
      if (augmenter_) {
        CheckBoxes();
      } else if (datum.ParseFromArray(record.data(), static_cast<int>(record.size()))) {
        Note(datum.label(), {datum.labels().data(), datum.labels().data() + datum.labels_size()},
             known_labels);
      }
    }
    const std::string names = source_ + "/" + caffe::kClassNamesFile;
    std::istringstream lines(Exists(names) ? ReadTextFile(names, kMaxListBytes) : "");
    for (std::string line; std::getline(lines, line);) known_labels.names.push_back(line);
  }

  void ListRecords() {
    for (cursor_->SeekToFirst(); cursor_->valid(); cursor_->Next()) all_.push_back(cursor_->view());
  }

  void Find(int64_t index, Record& record) {
    if (!all_.empty()) {
      record.index = index % std::ssize(all_);
      record.bytes = all_[record.index];
      return;
    }
    Seek(index);
    record.index = index_;
    record.key = cursor_->key();
    record.bytes = cursor_->views_last() ? cursor_->view() : record.copy = cursor_->view();
  }

  void Rewind() {
    cursor_->SeekToFirst();
    index_ = 0;
  }

  // A cursor only steps forward, and LevelDB cannot count its records but by reaching their end.
  void Seek(int64_t position) {
    while (index_ != position % count_) {
      if (index_ > position % count_) {
        Rewind();
      } else {
        cursor_->Next();
        ++index_;
        if (!cursor_->valid()) count_ = index_;
      }
    }
  }

  std::string source_;
  ImageBatcher batcher_;
  SortedLabelWatch watch_;
  std::optional<Augmenter> augmenter_;
  bool has_boxes_ = false;
  std::unique_ptr<caffe::db::Cursor> cursor_;
  int64_t index_ = 0, count_ = INT64_MAX;
  std::vector<std::string_view> all_;  // To shuffle.
  SequenceWalker walker_;
  std::vector<Record> records_;  // Of the batch.
};

class ImageListReader final : public Reader {
 public:
  ImageListReader(const caffe::LayerParameter& layer, caffe::Phase phase, const Shape& mean_shape)
      : param_(layer.image_data_param()),
        batcher_(layer.transform_param(), phase, BatchSize(param_.batch_size()), mean_shape),
        watch_(phase == caffe::TRAIN && !ShufflesImages(layer, phase),
               SortedWarning(layer, param_.source(), "set shuffle: true")) {
    Require(!param_.source().empty(),
            "image_data_param has no source; name a list of images, or a folder of class folders");
    stretch_ = NewSizeOf(param_);
    batcher_.channels = param_.is_color() ? 3 : 1;
    images_ = caffe::ReadImageList(param_.source(), param_.root_folder(), &known_labels.names);
    for (const caffe::ListedImage& image : images_) Note(image.label, image.labels, known_labels);
    const auto missing = std::ranges::find(images_, false, &caffe::ListedImage::exists);
    if (missing != images_.end()) {
      Fail(Place(*missing), Quoted(missing->path), ": ", NotFound(missing->path), "; ",
           std::ranges::count(images_, false, &caffe::ListedImage::exists), " of ", images_.size(),
           " images are missing, so check root_folder and the list");
    }
    walker_.own = {{std::ssize(images_)}, ShufflesImages(layer, phase), param_.rand_skip()};
  }

  void Fill(int64_t number, const Order& order, Batch& batch) override {
    std::vector<const caffe::ListedImage*> chosen;
    for (const int64_t index : walker_.Indices(number, batcher_.batch_size(), order))
      chosen.push_back(&images_.at(index));
    const auto load = [&](int64_t item, caffe::Datum& datum) -> const caffe::Datum& {
      Load(*chosen[item], datum);
      return datum;
    };
    const auto place = [&](int64_t item) {
      return Place(*chosen[item]) + chosen[item]->path + ": ";
    };
    batcher_.Fill(number, order, {load, place, /*are_files=*/true}, batch);
    if (!order.pairing || !order.pairing->shuffles) watch_.See(number, batch);
  }

 private:
  void Load(const caffe::ListedImage& image, caffe::Datum& datum) const {
    datum.set_data(ReadImageFile(image.path));
    datum.set_encoded(true);
    datum.set_label(image.label);
    datum.mutable_labels()->Assign(image.labels.begin(), image.labels.end());
    if (stretch_.height > 0)
      StorePlanes(Stretched(Picture(datum, batcher_.channels).Whole(), stretch_), datum);
  }

  std::string Place(const caffe::ListedImage& image) const {
    return image.line > 0 ? Str(param_.source(), ":", image.line, ": ") : "";
  }

  caffe::ImageDataParameter param_;
  ImageSize stretch_;
  ImageBatcher batcher_;
  SortedLabelWatch watch_;
  std::vector<caffe::ListedImage> images_;
  SequenceWalker walker_;
};

}  // namespace

bool ShufflesImages(const caffe::LayerParameter& layer, caffe::Phase phase) {
  const caffe::ImageDataParameter& param = layer.image_data_param();
  if (param.has_shuffle() || phase != caffe::TRAIN) return param.shuffle();
  std::error_code ignored;
  return std::filesystem::is_directory(param.source(), ignored);
}

Survey SurveyDatabase(const caffe::LayerParameter& layer) {
  const std::unique_ptr<caffe::db::Cursor> cursor = OpenCursor(layer.data_param());
  int64_t count = 0;
  for (; cursor->valid(); cursor->Next()) ++count;
  return {{{count}, layer.data_param().shuffle()}, /*can_shuffle=*/cursor->views_last()};
}

Survey SurveyImageList(const caffe::LayerParameter& layer) {
  const caffe::ImageDataParameter& param = layer.image_data_param();
  const int64_t count = std::ssize(caffe::ReadImageList(param.source(), param.root_folder()));
  return {{{count}, ShufflesImages(layer, layer.phase()), param.rand_skip()}};
}

std::unique_ptr<Source> OpenDatabaseSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                           const Shape& mean_shape) {
  return Prefetch(std::make_unique<DatabaseReader>(layer, phase, mean_shape, false),
                  layer.data_param().prefetch());
}

std::unique_ptr<Source> OpenAnnotatedSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                            const Shape& mean_shape) {
  return Prefetch(std::make_unique<DatabaseReader>(layer, phase, mean_shape, true),
                  layer.data_param().prefetch());
}

std::unique_ptr<Source> OpenImageListSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                            const Shape& mean_shape) {
  return Prefetch(std::make_unique<ImageListReader>(layer, phase, mean_shape));
}

}  // namespace doppio
