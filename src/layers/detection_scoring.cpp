// Detections beside the truth: DetectionEvaluate, and the files that data sets' own scorers read.
#include <filesystem>
#include <iomanip>
#include <map>
#include <span>

#include "core/rectangle.h"
#include "formats/disk.h"
#include "formats/text.h"
#include "layers/detection.h"

namespace doppio {
namespace {

using Resize = caffe::ResizeParameter;
using Row = const float*;

// The lines of a name_size_file, which the images of one pass after another take in turn.
class ImageSizes {
 public:
  struct Line {
    std::string name;
    float height = 0, width = 0;
  };

  ImageSizes(const std::string& path, Resize resize) : resize_(std::move(resize)) {
    if (path.empty()) return;
    std::istringstream text(ReadTextFile(path, kMaxListBytes));
    for (Line line; text >> line.name; lines.push_back(line)) {
      Require(text >> line.height >> line.width && line.height > 0 && line.width > 0, path, ": ",
              Quoted(line.name), " is not followed by its height and width; see get_image_size");
    }
    Require(!lines.empty(), "name_size_file ", Quoted(path), " is empty; see get_image_size");
  }

  // Without a data layer to ask, the images are counted here. Returns the number of the first.
  int64_t BeginPass(const HostPass& pass, int64_t images) {
    first_ = pass.first_item.value_or(next_);
    next_ = first_ + images;
    return first_;
  }
  const Line& At(float image) const {
    return lines[(first_ + static_cast<int64_t>(image)) % std::ssize(lines)];
  }

  bool has_scales() const {
    return resize_.resize_mode() == Resize::FIT_SMALL_SIZE && resize_.height_scale() > 0 &&
           resize_.width_scale() > 0;
  }

  // The box of a row of detections or of labels.
  Rectangle InPixels(Row row) const {
    const Line& size = At(row[0]);
    Rectangle box = Rectangle::At(row + 3);
    if (has_scales()) {
      return box
          .Scaled(static_cast<float>(resize_.width_scale()),
                  static_cast<float>(resize_.height_scale()))
          .Clipped(size.width, size.height);
    }
    if (resize_.resize_mode() == Resize::FIT_LARGE_SIZE_AND_PAD) {
      const float wider = size.width / size.height * static_cast<float>(resize_.height()) /
                          static_cast<float>(resize_.width());
      const float x = Max(1 - wider, 0.0F) / 2, y = Max(1 - 1 / wider, 0.0F) / 2;
      const Rectangle picture{x, y, 1 - x, 1 - y};
      if (box.Overlap(picture) > 0) box = box.InSharesOf(picture);
    }
    return box.Clipped().Scaled(size.width, size.height);
  }

  // In pixels each side gains 1, and, as in SSD, boxes that do not touch share one pixel.
  float Overlap(Row first, Row second) const {
    if (lines.empty()) return Rectangle::At(first + 3).Overlap(Rectangle::At(second + 3));
    const Rectangle a = InPixels(first), b = InPixels(second), both = a.Within(b);
    const float shared = Min(both.width(), both.height()) < 0 ? 1 : both.Area(1);
    const float edge = has_scales() ? 0 : 1;
    return shared / (a.Area(edge) + b.Area(edge) - shared);
  }

  std::vector<Line> lines;

 private:
  Resize resize_;
  int64_t first_ = 0, next_ = 0;
};

// By image and class. Raises `images` to the number that the rows show.
auto Grouped(const Blob& blob, int width, const char* what, int64_t& images) {
  RequireRows(ShapeOf(blob), width, what);
  std::map<std::pair<float, float>, std::vector<Row>> groups;
  for (Row row = blob.cpu_data(); row < blob.cpu_data() + blob.count(); row += width) {
    Require(row[0] < 1 << 24, "the ", what, " have a row for image ", row[0]);
    images = Max(images, static_cast<int64_t>(Max(row[0], -1.0F)) + 1);
    if (row[0] >= 0 && row[1] >= 0) groups[{row[0], row[1]}].push_back(row);
  }
  return groups;
}

Batch Evaluate(ImageSizes& sizes, const HostPass& pass) {
  const caffe::DetectionEvaluateParameter& param = pass.param.detection_evaluate_param();
  int64_t images = 0;
  auto detections = Grouped(*pass.bottoms[0], 7, "detections", images);
  auto truths = Grouped(*pass.bottoms[1], 8, "labels", images);
  sizes.BeginPass(pass, images);
  const auto counts = [&](Row truth) { return param.evaluate_difficult_gt() || truth[7] == 0; };
  std::vector<float> totals(param.num_classes()), rows;
  for (const auto& [key, boxes] : truths) {
    const auto background = static_cast<float>(param.background_label_id());
    Require(key.second < static_cast<float>(totals.size()) && key.second != background,
            "a box has the class ", key.second, ", but num_classes is ", totals.size(),
            " and the background is ", background, "; check those and the label map");
    totals[static_cast<int>(key.second)] +=
        static_cast<float>(std::ranges::count_if(boxes, counts));
  }
  for (uint32_t label = 0; label < totals.size(); ++label) {
    if (label != param.background_label_id())
      rows.insert(rows.end(), {-1, static_cast<float>(label), totals[label], -1, -1});
  }
  for (auto& [key, found] : detections) {
    std::ranges::stable_sort(found, std::greater(), [](Row row) { return row[2]; });
    std::set<Row> claimed;
    for (Row row : found) {
      const std::vector<Row>& boxes = truths[key];
      const auto overlap = [&](Row truth) { return sizes.Overlap(row, truth); };
      const auto best = std::ranges::max_element(boxes, {}, overlap);
      const bool meets = best != boxes.end() && overlap(*best) >= param.overlap_threshold();
      const bool is_true = meets && counts(*best) && claimed.insert(*best).second;
      const bool is_false = !is_true && (!meets || counts(*best));
      rows.insert(rows.end(), {row[0], row[1], row[2], is_true ? 1.0F : 0, is_false ? 1.0F : 0});
    }
  }
  return {ArrayOf({1, 1, std::ssize(rows) / 5, 5}, rows)};
}

class ResultFiles {
 public:
  explicit ResultFiles(const caffe::SaveOutputParameter& param)
      : param_(param),
        sizes_(param.name_size_file(), param.resize_param()),
        names_(ReadLabelMap(param.label_map_file(), /*display_names=*/false)),
        period_(param.num_test_image() > 0 ? param.num_test_image() : std::ssize(sizes_.lines)) {
    const std::string& format = param.output_format();
    Require(format == "VOC" || format == "COCO" || format == "ILSVRC", "there is no output_format ",
            Quoted(format), ChooseOneOf(format, {"VOC", "COCO", "ILSVRC"}));
    Require(!sizes_.lines.empty(), "save_output_param needs a name_size_file; see get_image_size");
    for (const std::string& name : names_) {
      Require(format != "VOC" || name.find_first_of("/\\") == std::string::npos, "the class ",
              Quoted(name), " cannot be part of a file's name; rename it in the label map");
    }
  }

  void Add(const HostPass& pass, std::span<const float> rows) {
    const int images = pass.bottoms[0]->shape(0);
    const int64_t first = sizes_.BeginPass(pass, images);
    for (int image = 0; image < images; ++image) {
      if ((first + image) % period_ == 0) texts_.clear();
      for (; !rows.empty() && rows[0] == static_cast<float>(image); rows = rows.subspan(7)) {
        if (rows[1] >= 0) AddRow(rows.data());
      }
      if ((first + image + 1) % period_ == 0) Write(pass.param.detection_output_param());
    }
  }

 private:
  // COCO's identifiers are numbers.
  static std::string AsJson(const std::string& name) {
    const bool is_number = !name.empty() && name.find_first_not_of("0123456789") == name.npos;
    if (is_number) return name.substr(Min(name.find_first_not_of('0'), name.size() - 1));
    return Str(std::quoted(name));
  }

  void AddRow(Row row) {
    const auto label = static_cast<size_t>(row[1]);
    Require(label < names_.size(), param_.label_map_file(), " has no item with label: ", label);
    const auto [x1, y1, x2, y2] = sizes_.InPixels(row);
    const std::string& image = sizes_.At(row[0]).name;
    if (param_.output_format() == "COCO") {
      texts_[0] += Str(texts_[0].empty() ? "" : ",\n", "{\"image_id\": ", AsJson(image),
                       ", \"category_id\": ", AsJson(names_[label]), ", \"bbox\": [", x1, ", ", y1,
                       ", ", x2 - x1, ", ", y2 - y1, "], \"score\": ", row[2], "}");
      return;
    }
    const bool by_class = param_.output_format() == "VOC";
    texts_[by_class ? label : 0] += Str(image, by_class ? "" : Str(" ", label), " ", row[2], " ",
                                        x1, " ", y1, " ", x2, " ", y2, "\n");
  }

  void Write(const caffe::DetectionOutputParameter& layer) {
    std::error_code ignored;  // Writing says what is wrong.
    std::filesystem::create_directories(param_.output_directory(), ignored);
    const auto write = [&](const std::string& ending, const std::string& text) {
      WriteFile(Str(param_.output_directory(), "/", param_.output_name_prefix(), ending),
                [&](std::ostream& out) { out << text; });
    };
    if (param_.output_format() == "COCO") return write(".json", "[\n" + texts_[0] + "\n]\n");
    if (param_.output_format() == "ILSVRC") return write(".txt", texts_[0]);
    for (int label = 0; label < std::ssize(names_); ++label) {
      if (label != layer.background_label_id()) write(names_[label] + ".txt", texts_[label]);
    }
  }

  caffe::SaveOutputParameter param_;
  ImageSizes sizes_;
  std::vector<std::string> names_;
  int64_t period_;
  std::map<size_t, std::string> texts_;  // Of each file.
};

}  // namespace

// Published deploy files name files on their authors' disks, and must run without them.
LayerBuilder::HostFeed SavingDetections(LayerBuilder& layer, LayerBuilder::HostFeed detect) {
  const caffe::SaveOutputParameter& param =
      layer.param.detection_output_param().save_output_param();
  const auto& files = layer.Once([&]() -> std::shared_ptr<ResultFiles> {
    if (param.output_directory().empty() || param.output_format().empty()) return nullptr;
    for (const std::string& path : {param.label_map_file(), param.name_size_file()}) {
      if (Exists(path)) continue;
      layer.Warn(Str("it saves no results, as ", Quoted(path), " of save_output_param is missing"));
      return nullptr;
    }
    return std::make_shared<ResultFiles>(param);
  });
  if (!files) return detect;
  return [files, detect = std::move(detect)](const HostPass& pass) {
    Batch batch = detect(pass);
    files->Add(pass, {reinterpret_cast<const float*>(batch[0].bytes.data()),
                      static_cast<size_t>(batch[0].shape.Count())});
    return batch;
  };
}

void LowerDetectionEvaluate(LayerBuilder& layer) {
  const caffe::DetectionEvaluateParameter& param = layer.param.detection_evaluate_param();
  Require(param.num_classes() > 0 && param.num_classes() <= 1 << 20,
          "num_classes must be from 1 to 1048576; set it in detection_evaluate_param");
  Require(param.overlap_threshold() > 0, "overlap_threshold must be above 0");
  const auto& sizes = layer.Once(
      [&] { return std::make_shared<ImageSizes>(param.name_size_file(), param.resize_param()); });
  const int64_t classes =
      param.num_classes() - (param.background_label_id() < param.num_classes() ? 1 : 0);
  layer.tops = layer.FeedFrom([sizes](const HostPass& pass) { return Evaluate(*sizes, pass); },
                              {{1, 1, classes, 5}});
}

}  // namespace doppio
