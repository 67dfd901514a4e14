// The sources of the Data and ImageData layers.
#include <glog/logging.h>

#include <algorithm>
#include <unordered_set>

#include "caffe/util/db.hpp"
#include "caffe/util/io.hpp"
#include "core/error.h"
#include "data/image_batcher.h"
#include "data/images.h"
#include "data/prefetch.h"
#include "formats/disk.h"

namespace doppio {
namespace {

// Watches the first labels of a training set, and warns if they come one class after another.
class SortedLabelWatch {
 public:
  SortedLabelWatch(bool wanted, std::string warning)
      : watching_(wanted), warning_(std::move(warning)) {}

  void See(int64_t index, int label) {
    // A rare class makes one long run by chance, so the longest does not count. Twelve repeats
    // besides it come once in 2^24 shuffles of two equal classes.
    constexpr int64_t kRepeats = 12;
    constexpr size_t kMostClasses = 1000;
    if (!watching_ || index != count_) return;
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

 private:
  bool watching_;
  std::string warning_;
  std::unordered_set<int> classes_;
  int64_t count_ = 0, run_ = 0, longest_ = 0;
  int last_ = 0;
};

std::string SortedWarning(const caffe::LayerParameter& layer, const std::string& source,
                          const char* fix) {
  return Str("layer ", Quoted(layer.name()), ": ", Quoted(source),
             " seems sorted by class, so a batch holds one class and training suffers; ", fix);
}

class DatabaseReader final : public Reader {
 public:
  DatabaseReader(const caffe::LayerParameter& layer, caffe::Phase phase, const Shape& mean_shape)
      : source_(layer.data_param().source()),
        batcher_(layer.transform_param(), phase, BatchSize(layer.data_param().batch_size()),
                 mean_shape),
        watch_(phase == caffe::TRAIN && layer.top_size() > 1,
               SortedWarning(layer, source_, "convert it with --shuffle")) {
    Require(!source_.empty(), "data_param has no source; name the database's folder");
    const std::unique_ptr<caffe::db::DB> db(caffe::db::GetDB(layer.data_param().backend()));
    db->Open(source_, caffe::db::READ);
    cursor_.reset(db->NewCursor());
    Require(cursor_->valid(), "the database ", Quoted(source_), " is empty; convert it again");
    constexpr size_t kSampledBytes = 1 << 24;  // Some milliseconds' worth.
    for (size_t bytes = 0; layer.top_size() > 1 && cursor_->valid() && bytes < kSampledBytes;
         cursor_->Next()) {
      const std::string_view record = cursor_->view();
      bytes += record.size() + sizeof(image_);
      if (image_.ParseFromArray(record.data(), static_cast<int>(record.size())))
        known_labels.insert(image_.label());
    }
    cursor_->SeekToFirst();
  }

  void Fill(int64_t number, uint64_t seed, Batch& batch) override {
    const int64_t first = number * batcher_.batch_size();
    for (int64_t position = first; position < first + batcher_.batch_size(); ++position) {
      Seek(position);
      try {
        caffe::ParseRecord(cursor_->view(), batcher_.channels(), &image_);
        batcher_.Put(image_, position, seed, batch);
      } catch (const caffe::Error& error) {
        Fail("record ", index_ + 1, " (key ", Quoted(cursor_->key()), ") of ", Quoted(source_),
             ": ", error.what());
      }
      watch_.See(index_, image_.label());
    }
  }

 private:
  // A cursor only steps forward, and LevelDB cannot count its records but by reaching their end.
  void Seek(int64_t position) {
    while (index_ != position % count_) {
      if (index_ > position % count_) {
        cursor_->SeekToFirst();
        index_ = 0;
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
  std::unique_ptr<caffe::db::Cursor> cursor_;
  int64_t index_ = 0, count_ = INT64_MAX;
  caffe::Datum image_;
};

class ImageListReader final : public Reader {
 public:
  ImageListReader(const caffe::LayerParameter& layer, caffe::Phase phase, const Shape& mean_shape)
      : param_(layer.image_data_param()),
        batcher_(layer.transform_param(), phase, BatchSize(param_.batch_size()), mean_shape),
        watch_(phase == caffe::TRAIN && !param_.shuffle(),
               SortedWarning(layer, param_.source(), "set shuffle: true")) {
    Require(!param_.source().empty(), "image_data_param has no source; name the list of images");
    Require((param_.new_height() > 0) == (param_.new_width() > 0),
            "only one of new_height and new_width is set; set both or neither");
    Require(std::max(param_.new_height(), param_.new_width()) <= kMaxCount,
            "new_height or new_width is too large for a blob");
    images_ = caffe::ReadImageList(param_.source(), param_.root_folder());
    for (const caffe::ListedImage& image : images_) known_labels.insert(image.label);
    const auto missing = std::ranges::find(images_, false, &caffe::ListedImage::exists);
    if (missing != images_.end()) {
      Fail(Place(*missing), Quoted(missing->path), ": ", NotFound(missing->path), "; ",
           std::ranges::count(images_, false, &caffe::ListedImage::exists), " of ", images_.size(),
           " images are missing, so check root_folder and the list");
    }
  }

  void Fill(int64_t number, uint64_t seed, Batch& batch) override {
    const int64_t count = std::ssize(images_);
    const int64_t skip = Below(Philox(seed, 0, 0, 0, kSkipDraws).word[0], param_.rand_skip());
    const ImageSize size{static_cast<int>(param_.new_height()),
                         static_cast<int>(param_.new_width())};
    const int64_t first = number * batcher_.batch_size();
    for (int64_t position = first; position < first + batcher_.batch_size(); ++position) {
      int64_t index = (position + skip) % count;
      if (param_.shuffle()) index = shuffle_.At(index, count, seed, (position + skip) / count);
      const caffe::ListedImage& listed = images_[index];
      std::string subject;  // ReadImage names the file itself.
      try {
        ReadImage(listed.path, param_.is_color() ? 3 : 1, size, image_);
        subject = listed.path + ": ";
        image_.set_label(listed.label);
        batcher_.Put(image_, position, seed, batch);
      } catch (const caffe::Error& error) {
        Fail(Place(listed), subject, error.what());
      }
      watch_.See(position, listed.label);
    }
  }

 private:
  std::string Place(const caffe::ListedImage& image) const {
    return Str(param_.source(), ":", image.line, ": ");
  }

  caffe::ImageDataParameter param_;
  ImageBatcher batcher_;
  SortedLabelWatch watch_;
  std::vector<caffe::ListedImage> images_;
  Shuffle shuffle_;
  caffe::Datum image_;
};

}  // namespace

std::unique_ptr<Source> OpenDatabaseSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                           const Shape& mean_shape) {
  return Prefetch(std::make_unique<DatabaseReader>(layer, phase, mean_shape),
                  layer.data_param().prefetch());
}

std::unique_ptr<Source> OpenImageListSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                            const Shape& mean_shape) {
  return Prefetch(std::make_unique<ImageListReader>(layer, phase, mean_shape));
}

}  // namespace doppio
