// The layers of SSD and Faster R-CNN that make boxes. They work on the host, and have no gradient.
#include "layers/detection.h"

#include <algorithm>
#include <cmath>

#include "ops/boxes.h"

namespace doppio {
namespace {

using Floats = std::vector<float>;

// Greedy non-maximum suppression, for boxes that are offered best first.
struct Suppression {
  float threshold, eta = 1;
  float edge = 0;  // What a side is longer than the difference of its ends.
  std::vector<Rectangle> kept{};

  bool Keeps(const Rectangle& box) {
    for (const Rectangle& other : kept) {
      if (box.Overlap(other, edge) > Max(threshold, 0.0F)) return false;
    }
    kept.push_back(box);
    if (eta < 1 && threshold > 0.5F) threshold *= eta;
    return true;
  }
};

// Gives scores best first, and the lower index in a tie. Only those that are taken get sorted.
class Ranking {
 public:
  struct Entry {
    float score;
    int index;
  };

  explicit Ranking(std::vector<Entry> entries) : entries_(std::move(entries)) {}

  bool empty() const { return taken_ == std::ssize(entries_); }
  Entry Take() {
    if (taken_ == sorted_) {
      const auto is_better = [](Entry a, Entry b) {
        return a.score != b.score ? a.score > b.score : a.index < b.index;
      };
      sorted_ = Min<int64_t>(8 * sorted_ + 512, std::ssize(entries_));
      std::partial_sort(entries_.begin() + taken_, entries_.begin() + sorted_, entries_.end(),
                        is_better);
    }
    return entries_[taken_++];
  }

 private:
  std::vector<Entry> entries_;
  int64_t taken_ = 0, sorted_ = 0;
};

// ---- SSD

// The width and height of each of a cell's priors, in pixels.
std::vector<std::pair<float, float>> PriorSizes(const caffe::PriorBoxParameter& param) {
  Require(!param.min_size().empty(), "min_size is missing; set it in prior_box_param");
  Require(param.max_size().empty() || param.max_size_size() == param.min_size_size(),
          "give one max_size for each min_size, or none");
  Floats ratios{1};
  for (const float ratio : param.aspect_ratio()) {
    Require(ratio > 0, "aspect_ratio: ", ratio, " must be above 0");
    if (std::ranges::any_of(ratios, [&](float r) { return std::abs(r - ratio) < 1e-6F; })) continue;
    ratios.push_back(ratio);
    if (param.flip()) ratios.push_back(1 / ratio);
  }
  const auto rounded = [&](float size) { return param.whole_sizes() ? std::trunc(size) : size; };
  std::vector<std::pair<float, float>> sizes;
  for (int i = 0; i < param.min_size_size(); ++i) {
    Require(param.min_size(i) > 0 &&
                (param.max_size().empty() || param.max_size(i) > param.min_size(i)),
            "min_size: ", param.min_size(i), " must be above 0, and under its max_size");
    const float side = rounded(param.min_size(i));
    sizes.emplace_back(side, side);
    if (!param.max_size().empty()) {
      const float middle = std::sqrt(side * rounded(param.max_size(i)));
      sizes.emplace_back(middle, middle);
    }
    for (size_t r = 1; r < ratios.size(); ++r)
      sizes.emplace_back(side * std::sqrt(ratios[r]), side / std::sqrt(ratios[r]));
  }
  return sizes;
}

// The top is [1, 2, 4 * priors]: the boxes, and then their variances.
void LowerPriorBox(LayerBuilder& layer) {
  const caffe::PriorBoxParameter& p = layer.param.prior_box_param();
  for (const int bottom : {0, 1}) layer.RequireRank(4, 4, bottom);
  Require(p.variance_size() <= 1 || p.variance_size() == 4, "variance is given ", p.variance_size(),
          " times; give it once, or four times");
  const auto sizes = PriorSizes(p);
  const Shape &map = layer.bottoms[0]->shape, &image = layer.bottoms[1]->shape;
  const auto first_set = [](double one, double both, double usual) {
    return static_cast<float>(one > 0 ? one : both > 0 ? both : usual);
  };
  const float height = first_set(p.img_h(), p.img_size(), static_cast<double>(image[2]));
  const float width = first_set(p.img_w(), p.img_size(), static_cast<double>(image[3]));
  const float step_y = first_set(p.step_h(), p.step(), height / static_cast<double>(map[2]));
  const float step_x = first_set(p.step_w(), p.step(), width / static_cast<double>(map[3]));
  const Shape shape{1, 2, Shape{map[2], map[3], std::ssize(sizes), 4}.Count()};
  RequireValidShape(shape);
  Floats values;
  for (int row = 0; row < map[2]; ++row) {
    for (int column = 0; column < map[3]; ++column) {
      const float x = (static_cast<float>(column) + p.offset()) * step_x;
      const float y = (static_cast<float>(row) + p.offset()) * step_y;
      for (const auto& [w, h] : sizes) {
        for (const float side : {(x - w / 2) / width, (y - h / 2) / height, (x + w / 2) / width,
                                 (y + h / 2) / height}) {
          values.push_back(p.clip() ? std::clamp(side, 0.0F, 1.0F) : side);
        }
      }
    }
  }
  for (int i = 0; i < shape[2]; ++i)
    values.push_back(p.variance().empty() ? 0.1F : p.variance(i % p.variance_size()));
  layer.tops[0] = layer.graph.Constant(shape, values);
}

using Detection = std::array<float, 7>;  // Image, class, score and box.

// All classes are suppressed in one sweep, best score first, which can stop at keep_top_k.
std::vector<Detection> DetectInImage(const caffe::DetectionOutputParameter& param,
                                     const std::vector<Blob*>& bottoms, int image, int priors) {
  const auto& nms = param.nms_param();
  const auto classes = static_cast<int>(param.num_classes());
  const float* offsets = bottoms[0]->cpu_data() + int64_t{image} * bottoms[0]->count(1);
  const float* scores = bottoms[1]->cpu_data() + int64_t{image} * bottoms[1]->count(1);
  const float* boxes = bottoms[2]->cpu_data();
  const float least = param.has_confidence_threshold() ? param.confidence_threshold() : -INFINITY;
  const int background = param.background_label_id();
  std::vector<Ranking::Entry> entries(bottoms[1]->count(1));
  size_t count = 0;
  for (int i = 0; i < std::ssize(entries);) {
    for (int label = 0; label < classes; ++label, ++i) {
      entries[count] = {scores[i], i};
      count += static_cast<int>(scores[i] > least) & static_cast<int>(label != background);
    }
  }
  entries.resize(count);
  std::vector<Suppression> by_class(classes, {nms.nms_threshold(), nms.eta()});
  std::vector<int> offered(classes);
  std::vector<Detection> found;
  for (Ranking ranking(std::move(entries));
       !ranking.empty() && std::ssize(found) != param.keep_top_k();) {
    const auto [score, index] = ranking.Take();
    const int64_t prior = index / classes, label = index % classes;
    if (nms.has_top_k() && nms.top_k() >= 0 && offered[label]++ >= nms.top_k()) continue;
    const Rectangle d = Rectangle::At(offsets + 4 * (param.share_location() ? prior : index));
    const Rectangle v = param.variance_encoded_in_target()
                            ? Rectangle{1, 1, 1, 1}
                            : Rectangle::At(boxes + 4 * (priors + prior));
    Rectangle box = BoxCode{static_cast<BoxCode::Kind>(param.code_type())}.Decode(
        Rectangle::At(boxes + 4 * prior), d, v);
    if (param.clip()) box = box.Clipped();
    if (!by_class[label].Keeps(box)) continue;
    found.push_back({static_cast<float>(image), static_cast<float>(label), score, box.x1, box.y1,
                     box.x2, box.y2});
  }
  std::ranges::stable_sort(found, {}, [](const Detection& row) { return row[1]; });
  return found;
}

template <class Bottoms, class ShapeOfOne>
std::vector<Shape> ShapesOf(const Bottoms& bottoms, const ShapeOfOne& shape_of) {
  std::vector<Shape> shapes(bottoms.size());
  std::ranges::transform(bottoms, shapes.begin(), shape_of);
  return shapes;
}

std::vector<Shape> ShapesOf(const std::vector<Blob*>& blobs) {
  return ShapesOf(blobs, [](const Blob* blob) { return ShapeOf(*blob); });
}

Batch Detect(const HostPass& pass) {
  const caffe::DetectionOutputParameter& param = pass.param.detection_output_param();
  const auto priors = static_cast<int>(
      CountPriors(param.num_classes(), param.share_location(), ShapesOf(pass.bottoms)));
  const int images = pass.bottoms[0]->shape(0);
  Floats rows;
  for (int image = 0; image < images; ++image) {
    for (const Detection& row : DetectInImage(param, pass.bottoms, image, priors))
      rows.insert(rows.end(), row.begin(), row.end());
  }
  const bool found_none = rows.empty();
  for (int image = 0; found_none && image < images; ++image)
    rows.insert(rows.end(), {static_cast<float>(image), -1, -1, -1, -1, -1, -1});
  return {ArrayOf({1, 1, std::ssize(rows) / 7, 7}, rows)};
}

void LowerDetectionOutput(LayerBuilder& layer) {
  const caffe::DetectionOutputParameter& param = layer.param.detection_output_param();
  CountPriors(param.num_classes(), param.share_location(), ShapesOf(layer.bottoms, &Tensor::shape));
  layer.tops = layer.FeedFrom(SavingDetections(layer, Detect), {{1, 1, 1, 7}});
}

// ---- Faster R-CNN

// The width and height of each of a cell's anchors. Checks the shapes of the bottoms against them.
std::vector<std::pair<float, float>> AnchorSizes(const caffe::LayerParameter& layer,
                                                 const std::vector<Shape>& shapes) {
  const caffe::ProposalParameter& param = layer.proposal_param();
  const auto given_or = [](const auto& field, const Floats& usual) {
    return field.empty() ? usual : Floats(field.begin(), field.end());
  };
  const auto base = static_cast<float>(param.base_size());
  std::vector<std::pair<float, float>> sizes;
  for (const float ratio : given_or(param.ratio(), {0.5, 1, 2})) {
    Require(ratio > 0, "ratio: ", ratio, " must be above 0");
    const float width = std::round(std::sqrt(base * base / ratio));
    for (const float scale : given_or(param.scale(), {8, 16, 32}))
      sizes.emplace_back(width * scale, std::round(width * ratio) * scale);
  }
  for (const int i : {0, 1}) {
    const int64_t channels = (i == 0 ? 2 : 4) * std::ssize(sizes);
    Require(shapes[i].rank() == 4 && shapes[i] == Shape{1, channels} + shapes[0].Sub(2),
            i == 0 ? "the scores" : "the offsets", ", of shape ", shapes[i],
            ", must be one image of ", channels, " channels for ", sizes.size(),
            " anchors, as large as the scores; check ratio and scale");
  }
  Require(shapes[2].Count() >= 3, "its third bottom, of shape ", shapes[2],
          ", must hold the image's height, width and scale");
  return sizes;
}

Batch Propose(const HostPass& pass) {
  const caffe::LayerParameter& layer = pass.param;
  const std::vector<Blob*>& bottoms = pass.bottoms;
  const caffe::ProposalParameter& param = layer.proposal_param();
  const auto sizes = AnchorSizes(layer, ShapesOf(bottoms));
  const int64_t anchors = std::ssize(sizes), columns = bottoms[0]->width();
  const int64_t cells = bottoms[0]->count(2);
  const float *scores = bottoms[0]->cpu_data() + anchors * cells, *offsets = bottoms[1]->cpu_data();
  const float* image = bottoms[2]->cpu_data();
  std::vector<Ranking::Entry> entries;
  for (int i = 0; i < anchors * cells; ++i) {
    const float score = scores[i % anchors * cells + i / anchors];
    if (!std::isnan(score)) entries.push_back({score, i});
  }
  Suppression suppression{.threshold = param.nms_thresh(), .edge = 1};
  Floats regions, kept_scores;
  const auto under = [](size_t count, uint32_t limit) { return limit == 0 || count < limit; };
  size_t offered = 0;
  for (Ranking ranking(std::move(entries)); !ranking.empty() &&
                                            under(offered, param.pre_nms_topn()) &&
                                            under(kept_scores.size(), param.post_nms_topn());) {
    const auto [score, index] = ranking.Take();
    const int64_t anchor = index % anchors, cell = index / anchors;
    // The two ends along x or y, for an anchor of that side in that column or row.
    const auto ends = [&](int axis, float side, int64_t place) {
      const float* d = offsets + (4 * anchor + axis) * cells + cell;
      const float centre = static_cast<float>(place * param.feat_stride()) +
                           static_cast<float>(param.base_size()) / 2 + d[0] * side;
      const float half = side * std::exp(d[2 * cells]) / 2, last = image[1 - axis] - 1;
      return std::pair(Max(Min(centre - half, last), 0.0F), Max(Min(centre + half, last), 0.0F));
    };
    const auto [x1, x2] = ends(0, sizes[anchor].first, cell % columns);
    const auto [y1, y2] = ends(1, sizes[anchor].second, cell / columns);
    const float least = static_cast<float>(param.min_size()) * image[2];
    if (!(x2 - x1 + 1 >= least && y2 - y1 + 1 >= least)) continue;
    ++offered;
    if (!suppression.Keeps({x1, y1, x2, y2})) continue;
    regions.insert(regions.end(), {0, x1, y1, x2, y2});
    kept_scores.push_back(score);
  }
  const int64_t count = std::ssize(kept_scores);
  return {ArrayOf({count, 5}, regions), ArrayOf({count, 1}, kept_scores)};
}

void LowerProposal(LayerBuilder& layer) {
  AnchorSizes(layer.param, ShapesOf(layer.bottoms, &Tensor::shape));
  std::copy_n(layer.FeedFrom(Propose, {{1, 5}, {1, 1}}).begin(), layer.tops.size(),
              layer.tops.begin());
}

}  // namespace

int64_t CountPriors(int64_t classes, bool share_location, const std::vector<Shape>& shapes) {
  Require(classes > 0, "num_classes is missing or 0; set it to the classes with the background");
  Require(
      shapes[2].rank() >= 3 && shapes[2][0] > 0 && shapes[2][1] == 2 && shapes[2].Count(2) % 4 == 0,
      "its third bottom, of shape ", shapes[2], ", must hold the priors, as [1, 2, 4 * priors]");
  const int64_t priors = shapes[2].Count(2) / 4;
  for (const int i : {0, 1}) {
    const int64_t each = i == 1 ? classes : share_location ? 4 : 4 * classes;
    Require(shapes[i].rank() > 1 && shapes[i][0] == shapes[0][0] &&
                shapes[i].Count(1) == Shape{priors, each}.Count(),
            i == 0 ? "the offsets" : "the scores", ", of shape ", shapes[i], ", must have ", each,
            " values for each of the ", priors, " priors of an image; check num_classes");
  }
  return priors;
}

void RequireRows(const Shape& shape, int width, const char* what) {
  Require(!shape.empty() && shape.back() == width, "the ", what, ", of shape ", shape,
          ", must be rows of ", width, " values; check the order of the bottoms");
}

std::vector<LayerType> DetectionLayers() {
  constexpr LayerTraits kDetections{.role = LayerRole::kDetections, .reads_on_host = true};
  constexpr LayerTraits kProposals{.role = LayerRole::kProposals, .reads_on_host = true};
  constexpr LayerTraits kMetric{.role = LayerRole::kMetric, .reads_on_host = true};
  return {
      {"PriorBox", {2, 2}, {1, 1}, LowerPriorBox},
      {"DetectionOutput", {3, 4}, {1, 1}, LowerDetectionOutput, {}, kDetections},
      {"DetectionEvaluate", {2, 2}, {1, 1}, LowerDetectionEvaluate, {}, kMetric},
      {"Proposal", {3, 3}, {1, 2}, LowerProposal, {}, kProposals},
  };
}

}  // namespace doppio
