// Image files into a deployed net, and the names and boxes that go with its results.
#include "caffe/util/deploy.hpp"
#include "core/os.h"
#include "core/threads.h"
#include "data/image_batcher.h"
#include "formats/disk.h"
#include "formats/files.h"
#include "formats/text.h"

namespace caffe {

using doppio::ImageSize;

ImageFeeder::ImageFeeder(const LayerParameter& settings, const Blob<float>& input)
    : channels_(input.channels()),
      height_(settings.image_data_param().new_height()),
      width_(settings.image_data_param().new_width()),
      crops_any_size_(settings.image_data_param().has_source()),
      rgb_(settings.data_param().rgb() && channels_ == 3),
      cut_(settings.transform_param()) {
  cut_.clear_mirror();
  const bool resizes = cut_.resize() > 0 || cut_.has_random_resized_crop();
  const doppio::Shape mean = doppio::Mean(cut_).shape;
  const auto border = static_cast<int>(2 * cut_.pad());
  if (!resizes && height_ == 0 && (!mean.empty() || cut_.crop_size() == 0)) {
    height_ = static_cast<int>(mean.empty() ? input.height() : mean[1]) - border;
    width_ = static_cast<int>(mean.empty() ? input.width() : mean[2]) - border;
  }
  if (input.height() == input.width()) cut_.set_crop_size(input.height());

  // Each image is cut on its own, so that a bad one spoils no other. But a mean image is as large
  // as they are before the crop.
  TransformationParameter rest = cut_;
  rest.clear_resize();
  rest.clear_random_resized_crop();
  (mean.empty() ? rest : cut_).clear_pad();
  if (!mean.empty()) cut_.clear_crop_size();
  transformer_ = std::make_shared<DataTransformer<float>>(rest, TEST);
}

FedImage ImageFeeder::Load(const string& path, Datum& datum) const {
  datum.set_data(doppio::ReadImageFile(path));
  datum.set_encoded(true);
  string place = doppio::Quoted(path) + ": ";
  FedImage fed;
  doppio::WithPlace(place, [&] {
    const doppio::DecoderWarnings warnings(path);
    const doppio::Picture picture(datum, channels_);
    const auto [height, width] = picture.size();
    fed = {height, width, ""};
    if (height_ > 0 && (height != height_ || width != width_)) {
      StorePlanes(Stretched(picture.Whole(), {height_, width_}), datum);
    } else if (picture.most_shrink() == 1) {  // It has been decoded already.
      StorePlanes(picture.Whole(), datum);
    }
  });

  // Where the size of the training images is not known, one that could be theirs is only cropped.
  // Another is resized first, so that the crop is 7/8 of its shorter side, as for ImageNet.
  TransformationParameter cut = cut_;
  const int64_t side = std::min(fed.height, fed.width) + int64_t{2} * cut.pad(),
                crop = cut.crop_size();
  const bool fits = height_ > 0 || (side >= crop && (crops_any_size_ || 2 * side <= 3 * crop));
  if (!fits && cut.resize() == 0 && !cut.has_random_resized_crop()) cut.set_resize(crop * 8 / 7);

  doppio::ImageBatcher batcher(cut, TEST, 1, {});
  batcher.channels = channels_;
  doppio::Batch batch;
  batcher.Fill(
      0, {},
      {[&](int64_t, Datum&) -> const Datum& { return datum; }, [&](int64_t) { return place; }},
      batch);
  const doppio::HostArray& pixels = batch[doppio::kPixels];
  const ImageSize size{static_cast<int>(pixels.shape[2]), static_cast<int>(pixels.shape[3])};
  StorePlanes(doppio::Pixels::Planes(channels_, size, pixels.bytes.data()), datum);
  char* planes = datum.mutable_data()->data();
  const int64_t plane = int64_t{size.height} * size.width;
  if (rgb_) std::swap_ranges(planes, planes + plane, planes + 2 * plane);
  return fed;
}

vector<FedImage> ImageFeeder::Feed(const vector<string>& paths, Blob<float>& input) const {
  vector<FedImage> fed(paths.size());
  vector<Datum> datums(paths.size());
  doppio::ParallelTasks(
      std::ssize(paths),
      [&](int64_t i, int /*thread*/) {
        try {
          fed[i] = Load(paths[i], datums[i]);
        } catch (const Error& error) {
          fed[i].error = error.what();
        }
      },
      doppio::PoolKind::kReaders);
  // A good image stands in for each bad one.
  const auto good = std::ranges::find(fed, "", &FedImage::error) - fed.begin();
  if (good == std::ssize(fed)) return fed;
  for (size_t i = 0; i < fed.size(); ++i) {
    if (!fed[i].error.empty()) datums[i] = datums[good];
  }
  transformer_->Transform(datums, &input);
  return fed;
}

vector<string> ReadClassNames(const string& path) {
  vector<string> names;
  if (std::filesystem::is_directory(path)) {
    ReadImageList(path, "", &names);
  } else if (path.ends_with(".prototxt")) {
    LabelMap map;
    doppio::ReadText(path, map);
    names.resize(map.item_size());
    for (const LabelMapItem& item : map.item()) {
      doppio::Require(item.label() >= 0 && item.label() < map.item_size(), path,
                      ": label: ", item.label(),
                      " is out of range; number the items from 0, without gaps");
      names[item.label()] = item.has_display_name() ? item.display_name() : item.name();
    }
  } else {
    std::istringstream lines(doppio::ReadTextFile(path, doppio::kMaxPrototxtBytes));
    for (string line; std::getline(lines >> std::ws, line);)
      names.push_back(line.substr(0, line.find_last_not_of(" \t") + 1));
  }
  return names;
}

void DrawBoxes(const string& image, const vector<LabelledBox>& boxes, const string& output) {
  using Draw = void(const doppio::Pixels&, const vector<LabelledBox>&, const string&, string&);
  const auto draw =
      doppio::LoadOptional<Draw>("doppio_opencv", "DrawBoxesOn", "drawing", "USE_OPENCV");
  const string file = doppio::ReadImageFile(image);
  string drawn;
  draw(doppio::Picture(file, 3).Whole().Interleaved(), boxes, output.substr(output.rfind('.') + 1),
       drawn);
  doppio::WriteFile(output, [&](std::ostream& out) { out << drawn; });
}

}  // namespace caffe
