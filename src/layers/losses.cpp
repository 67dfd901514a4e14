// The losses, and Accuracy.
#include <algorithm>
#include <cfloat>

#include "formats/files.h"
#include "layers/detection.h"
#include "ops/boxes.h"
#include "ops/classes.h"

namespace doppio {
namespace {

using Loss = caffe::LossParameter;

constexpr float kLeastProbability = 1e-20F;

// N, which the first two bottoms must share.
float BatchSize(const LayerBuilder& layer) {
  Require(layer.bottoms[0]->items() == layer.bottoms[1]->items(), layer.Describe(0), " and ",
          layer.Describe(1), " must have the same batch size");
  return static_cast<float>(std::max<int64_t>(layer.bottoms[0]->items(), 1));
}

// Bottom 0 as a matrix with a row for each item, and bottom 1 in the same shape.
std::pair<Value, Value> PairOfMatrices(LayerBuilder& layer) {
  BatchSize(layer);
  Value a = layer.bottoms[0], b = layer.bottoms[1];
  Require(a->count() == b->count(), layer.Describe(0), " and ", layer.Describe(1),
          " must have as many values as each other");
  const Shape shape{a->items(), a->shape.Count(1)};
  return {Reshaped(layer.graph, a, shape), Reshaped(layer.graph, b, shape)};
}

// Bottom 0 as scores [outer, classes, inner], and bottom 1 as their labels [outer, 1, inner].
struct Classes {
  Value scores, labels;
  IndexRule rule;

  Classes(LayerBuilder& layer, Value scores, const IndexRule& rule) : scores(scores), rule(rule) {
    const Shape shape = scores->shape.With(1, 1);
    Require(layer.bottoms[1]->count() == shape.Count() && scores->channels() > 0, layer.Describe(0),
            " needs ", shape.Count(), " labels, but they are ", layer.Describe(1),
            "; the scores come first, and each label is one class number");
    layer.CheckLabels(layer.bottoms[1], rule, static_cast<int>(scores->channels()));
    labels = Reshaped(layer.graph, layer.bottoms[1], shape);
  }

  Classes(Value scores, Value labels, const IndexRule& rule)
      : scores(scores), labels(labels), rule(rule) {}

  template <class Param>
  static Classes Along(LayerBuilder& layer, int axis, const Param& ignoring) {
    return {layer, AroundAxis(layer.graph, layer.bottoms[0], layer.Axis(axis)),
            layer.Indices(ignoring.has_ignore_label(), ignoring.ignore_label())};
  }

  static Classes OfItems(LayerBuilder& layer) {
    Value x = layer.bottoms[0];
    return {layer, Reshaped(layer.graph, x, {x->items(), x->shape.Count(1), 1}), layer.Indices()};
  }

  // In the shape of the scores: 1 at each label that is not ignored, and 0 elsewhere.
  Value OneHot(LayerBuilder& layer) const {
    Graph& graph = layer.graph;
    const int64_t count = scores->channels();
    Value from_one = layer.Rows(Iota(graph, count, 1, 0, 2), labels, rule);
    return Apply(graph, fn::WhereLabel{},
                 {Reshaped(graph, from_one, labels->shape), Iota(graph, count, 1, 1, 3),
                  Scalar(graph, 1, 3)});
  }
};

// What the loss is divided by, or 0 for the number of positions that are not ignored.
float FixedDivisor(const Loss& param, Loss::NormalizationMode usual, int64_t outer, int64_t inner) {
  Loss::NormalizationMode mode = usual;
  if (param.has_normalize()) mode = param.normalize() ? Loss::VALID : Loss::BATCH_SIZE;
  if (param.has_normalization()) mode = param.normalization();
  if (mode == Loss::VALID && param.has_ignore_label()) return 0;
  if (mode == Loss::NONE) return 1;
  if (mode == Loss::PRE_FIXED) return std::max(param.pre_fixed_normalizer(), 1.0F);
  return static_cast<float>(std::max<int64_t>(mode == Loss::BATCH_SIZE ? outer : outer * inner, 1));
}

// `counted` adds up to the number of positions that are not ignored.
Value Normalized(Graph& graph, Value sum, float fixed_divisor, Value counted) {
  if (fixed_divisor > 0) return Apply(graph, {fn::Identity{}, 1 / fixed_divisor}, {sum});
  Value divisor = Apply(graph, fn::Clip{1, INFINITY}, {Total(graph, fn::Identity{}, {counted})});
  return Apply(graph, fn::Ratio{}, {sum, divisor});
}

// p = softmax(x), and ln(max(p, least)). The latter takes its gradient from x - sum(x * p) with p
// held still, which never vanishes.
std::pair<Value, Value> SoftmaxAndLog(Graph& graph, Value x, float least) {
  Value p = graph.NewTensor(x->shape);
  graph.Add(Softmax{x, p});
  Value still = WithBarrier(graph, p, false);
  Value mean = ApplyOver(graph, fn::Multiply{}, {x, still}, x->shape, x->shape.With(1, 1));
  return {p, Apply(graph, fn::Surrogate{},
                   {Apply(graph, fn::Add{1, -1}, {x, mean}),
                    Apply(graph, fn::ClampedLog{least}, {still})})};
}

// loss = -(the sum of weight[j] * target[j] * ln p[j]), where target = (1 - smoothing) * onehot +
// smoothing / classes. As in SegNet, the weights leave the divisor as it is.
void LowerWeightedSoftmaxLoss(LayerBuilder& layer, const Classes& classes, float divisor) {
  const Loss& param = layer.param.loss_param();
  Graph& graph = layer.graph;
  Value x = classes.scores;
  const float smoothing = param.label_smoothing();
  Require(smoothing >= 0 && smoothing <= 1, "label_smoothing: ", smoothing, " must be from 0 to 1");
  std::vector<float> weights(param.class_weighting().begin(), param.class_weighting().end());
  if (weights.empty()) weights.resize(x->channels(), 1);
  Require(std::ssize(weights) == x->channels(), "class_weighting is given ", weights.size(),
          " times, but ", layer.Describe(0), " has ", x->channels(), " classes; give one for each");
  for (const float weight : weights)
    Require(weight >= 0 && std::isfinite(weight), "class_weighting: ", weight,
            " must be at least 0");
  Value one_hot = classes.OneHot(layer);
  Value counted = ApplyOver(graph, fn::Identity{}, {one_hot}, x->shape, classes.labels->shape);
  Value targets =
      Apply(graph, fn::Add{1 - smoothing, smoothing / static_cast<float>(x->channels())},
            {one_hot, counted});
  Value by_class = graph.Constant({1, x->channels(), 1}, weights);
  const auto [p, log_p] = SoftmaxAndLog(graph, x, FLT_MIN);
  Value sum = Total(graph, {fn::Multiply{}, -1},
                    {log_p, Apply(graph, fn::Multiply{}, {targets, by_class})});
  layer.tops[0] = Normalized(graph, sum, divisor, counted);
  if (layer.tops.size() > 1) layer.tops[1] = Reshaped(graph, p, layer.bottoms[0]->shape);
}

void LowerSoftmaxWithLoss(LayerBuilder& layer) {
  const Loss& param = layer.param.loss_param();
  Graph& graph = layer.graph;
  const Classes classes = Classes::Along(layer, layer.param.softmax_param().axis(), param);
  const auto [x, labels, rule] = classes;
  const float divisor = FixedDivisor(param, Loss::VALID, x->items(), x->pixels());
  if (param.label_smoothing() != 0 || !param.class_weighting().empty())
    return LowerWeightedSoftmaxLoss(layer, classes, divisor);
  Value p = graph.NewTensor(x->shape);
  layer.tops[0] = graph.NewTensor({});
  graph.Add(
      SoftmaxLoss{rule, divisor, x, labels, layer.clock, p, layer.tops[0], graph.NewTensor({})});
  if (layer.tops.size() > 1) layer.tops[1] = Reshaped(graph, p, layer.bottoms[0]->shape);
}

// R-FCN's also has a third top, with the loss of each position.
void LowerSoftmaxWithEachLoss(LayerBuilder& layer) {
  LowerSoftmaxWithLoss(layer);
  if (layer.tops.size() < 3) return;
  Graph& graph = layer.graph;
  const Classes classes =
      Classes::Along(layer, layer.param.softmax_param().axis(), layer.param.loss_param());
  const Shape& shape = classes.scores->shape;
  Value log_p = Apply(graph, fn::ClampedLog{FLT_MIN}, {Reshaped(graph, layer.tops[1], shape)});
  Value each = ApplyOver(graph, {fn::Multiply{}, -1}, {log_p, classes.OneHot(layer)}, shape,
                         classes.labels->shape);
  layer.tops[2] = Reshaped(graph, each, layer.bottoms[1]->shape);
}

void LowerSigmoidCrossEntropyLoss(LayerBuilder& layer) {
  const Loss& param = layer.param.loss_param();
  Graph& graph = layer.graph;
  const auto [x, targets] = PairOfMatrices(layer);
  Value terms = Apply(graph, fn::CrossEntropy{}, {x, targets});
  layer.backward_reads = {{x, nullptr}};
  Value counted = nullptr;
  if (param.has_ignore_label()) {
    Value label = Scalar(graph, static_cast<float>(param.ignore_label()), 2);
    Value ignored = Apply(graph, fn::WhereLabel{}, {targets, label, Scalar(graph, 1, 2)});
    counted = Apply(graph, fn::Affine{-1, 1}, {ignored});
    terms = Apply(graph, fn::Multiply{}, {terms, counted});
  }
  const float divisor = FixedDivisor(param, Loss::BATCH_SIZE, x->shape[0], x->shape[1]);
  layer.tops[0] = Normalized(graph, Total(graph, fn::Identity{}, {terms}), divisor, counted);
}

Value InfogainMatrix(LayerBuilder& layer, int64_t classes) {
  const std::string& source = layer.param.infogain_loss_param().source();
  Value matrix = layer.bottoms.size() > 2 ? layer.bottoms[2] : nullptr;
  if (matrix == nullptr) {
    Require(!source.empty(), "it needs its matrix as a third bottom, or as a source file");
    const std::vector<float>& values = layer.Once([&] { return ValuesOf(ReadBlob(source)); });
    matrix = layer.graph.Constant({std::ssize(values)}, values);
  }
  Require(matrix->count() == classes * classes, "the matrix has ", matrix->count(), " values, but ",
          classes, " classes need ", classes * classes);
  return Reshaped(layer.graph, matrix, {classes, classes});
}

// loss = -(the sum of H[label, j] * ln p[j]), where p = softmax(x)
void LowerInfogainLoss(LayerBuilder& layer) {
  const Loss& param = layer.param.loss_param();
  Graph& graph = layer.graph;
  Require(!param.has_normalize(), "normalize is not for this layer; use normalization");
  const Classes classes = Classes::Along(layer, layer.param.infogain_loss_param().axis(), param);
  Value x = classes.scores;
  const auto [p, log_p] = SoftmaxAndLog(graph, x, kLeastProbability);
  Value rows = layer.Rows(InfogainMatrix(layer, x->channels()), classes.labels, classes.rule);
  Value gains =
      Transposed(graph, Reshaped(graph, rows, {x->items(), x->pixels(), x->channels()}), {0, 2, 1});
  const float divisor = FixedDivisor(param, Loss::VALID, x->items(), x->pixels());
  layer.tops[0] = Normalized(graph, Total(graph, {fn::Multiply{}, -1}, {log_p, gains}), divisor,
                             classes.OneHot(layer));
  if (layer.tops.size() > 1) layer.tops[1] = Reshaped(graph, p, layer.bottoms[0]->shape);
}

void LowerMultinomialLogisticLoss(LayerBuilder& layer) {
  const Classes classes = Classes::OfItems(layer);
  Value log_p = Apply(layer.graph, fn::ClampedLog{kLeastProbability}, {classes.scores});
  layer.tops[0] =
      Total(layer.graph, {fn::Multiply{}, -1 / BatchSize(layer)}, {log_p, classes.OneHot(layer)});
}

void LowerEuclideanLoss(LayerBuilder& layer) {
  const bool alike = layer.bottoms[0]->shape == layer.bottoms[1]->shape;
  const auto [a, b] = alike ? std::pair(layer.bottoms[0], layer.bottoms[1]) : PairOfMatrices(layer);
  Value difference = Apply(layer.graph, fn::Add{1, -1}, {a, b});
  layer.tops[0] = Total(layer.graph, {fn::Square{}, 0.5F / BatchSize(layer)}, {difference});
}

// s * d^2 / 2 where |d| < 1 / s, and else |d| - 1 / (2 * s).
Value Huber(Graph& graph, Value d, float s) {
  Value c = Apply(graph, fn::Clip{-1 / s, 1 / s}, {d});
  return Apply(graph, {fn::Multiply{}, s}, {c, Apply(graph, fn::Add{1, -0.5F}, {d, c})});
}

// With d = inside * (a - b), s = sigma^2 and c = d within 1 / s of 0, an element costs
// outside * s * c * (d - c / 2). A second top has the sum of that at each position.
void LowerSmoothL1Loss(LayerBuilder& layer) {
  Graph& graph = layer.graph;
  const float sigma = layer.param.smooth_l1_loss_param().sigma(), s = sigma * sigma;
  Require(s > 0, "sigma: ", sigma, " must not be 0");
  const Shape& shape = layer.bottoms[0]->shape;
  const auto bottom = [&](int i) {
    if (layer.bottoms[i]->count() != shape.Count()) layer.RequireSameShape(i);
    return Reshaped(graph, layer.bottoms[i], shape);
  };
  Value d = Apply(graph, fn::Add{1, -1}, {bottom(0), bottom(1)});
  if (layer.bottoms.size() > 2) d = Apply(graph, fn::Multiply{}, {d, bottom(2)});
  Value costs = Huber(graph, d, s);
  if (layer.bottoms.size() > 3) costs = Apply(graph, fn::Multiply{}, {costs, bottom(3)});
  Loss param = layer.param.loss_param();
  param.clear_ignore_label();
  const float divisor = FixedDivisor(param, Loss::BATCH_SIZE, costs->items(), costs->pixels());
  layer.tops[0] = Total(graph, {fn::Identity{}, 1 / divisor}, {costs});
  if (layer.tops.size() == 1) return;
  layer.RequireRank(2, kMaxAxes);
  layer.tops[1] = ApplyOver(graph, fn::Identity{}, {costs}, shape, shape.With(1, 1));
}

MatchRule RuleOfMultiBox(const LayerBuilder& layer, int64_t priors) {
  using Param = caffe::MultiBoxLossParameter;
  const Param& p = layer.param.multibox_loss_param();
  const bool mines = p.mining_type() != Param::NONE,
             logistic = p.conf_loss_type() == Param::LOGISTIC;
  Require(p.background_label_id() < p.num_classes(),
          "background_label_id must be under num_classes");
  Require(!p.has_do_neg_mining() || p.do_neg_mining() == mines,
          "do_neg_mining contradicts mining_type; remove it");
  Require(p.share_location() || !mines, "share_location: false needs mining_type: NONE");
  Require(!logistic || (mines && p.background_label_id() == 0),
          "conf_loss_type: LOGISTIC needs mining, and background_label_id: 0");
  Require(!p.map_object_to_agnostic() || (p.num_classes() == 2 && p.background_label_id() == 0),
          "map_object_to_agnostic needs num_classes: 2 and background_label_id: 0");
  Require(p.mining_type() != Param::HARD_EXAMPLE || p.sample_size() > 0,
          "sample_size must be at least 1");
  const auto background = static_cast<int>(p.background_label_id());
  IndexRule label = layer.Indices();
  label.background = background;
  return {.label = label,
          .code = {static_cast<BoxCode::Kind>(p.code_type())},
          .classes = static_cast<int>(p.num_classes()),
          .background = background,
          .sample_size = p.sample_size(),
          .top_k = p.nms_param().top_k() > 0 ? p.nms_param().top_k() : static_cast<int>(priors),
          .overlap_threshold = p.overlap_threshold(),
          .neg_overlap = p.neg_overlap(),
          .neg_pos_ratio = p.neg_pos_ratio(),
          .nms_threshold = p.has_nms_param() ? p.nms_param().nms_threshold() : 0,
          .mining = static_cast<MatchRule::Mining>(p.mining_type()),
          .share_location = p.share_location(),
          .per_prediction = p.match_type() == Param::PER_PREDICTION,
          .use_prior_for_matching = p.use_prior_for_matching(),
          .use_difficult_gt = p.use_difficult_gt(),
          .variance_in_target = p.encode_variance_in_target(),
          .agnostic = p.map_object_to_agnostic(),
          .ignore_cross_boundary = p.ignore_cross_boundary_bbox(),
          .bp_inside = p.bp_inside(),
          .use_prior_for_nms = p.use_prior_for_nms(),
          .smooth = p.loc_loss_type() == Param::SMOOTH_L1,
          .logistic = logistic};
}

// The sum over scores [N, P, C] whose label is not -1.
Value LossOfPriors(LayerBuilder& layer, Value scores, Value labels, bool logistic) {
  Graph& graph = layer.graph;
  const Classes classes(Reshaped(graph, scores, {labels->count(), scores->shape[2], 1}),
                        Reshaped(graph, labels, {labels->count(), 1, 1}), layer.Indices(true, -1));
  if (logistic) {
    Value terms = Apply(graph, fn::CrossEntropy{}, {classes.scores, classes.OneHot(layer)});
    return Total(graph, fn::Multiply{},
                 {terms, Apply(graph, fn::Between{-1, INFINITY}, {classes.labels})});
  }
  Value loss = graph.NewTensor({});
  graph.Add(SoftmaxLoss{classes.rule, 1, classes.scores, classes.labels, layer.clock,
                        graph.NewTensor(classes.scores->shape), loss, graph.NewTensor({})});
  return loss;
}

// SSD's. As there, the gradient of an error is not divided by the variance that the error is.
void LowerMultiBoxLoss(LayerBuilder& layer) {
  const caffe::MultiBoxLossParameter& param = layer.param.multibox_loss_param();
  Graph& graph = layer.graph;
  const std::vector<Value>& x = layer.bottoms;
  const int64_t priors = CountPriors(param.num_classes(), param.share_location(),
                                     {x[0]->shape, x[1]->shape, x[2]->shape});
  RequireRows(x[3]->shape, 8, "labels");
  const int64_t images = x[0]->items();
  Require(Shape{x[3]->count(), priors}.Count() < int64_t{1} << 36,
          "it has too many boxes for its priors");
  MatchPriors op{RuleOfMultiBox(layer, priors),
                 Reshaped(graph, x[0], {images, x[0]->shape.Count(1)}),
                 Reshaped(graph, x[1], {images, priors, param.num_classes()}),
                 x[2],
                 Reshaped(graph, x[3], {x[3]->count() / 8, 8}),
                 layer.clock};
  if (!op.rule.agnostic) layer.CheckLabels(x[3], op.rule.label, op.rule.classes);
  op.labels = graph.NewTensor({images, priors});
  op.errors = graph.NewTensor(op.offsets->shape);
  op.matches = graph.NewTensor({images});
  graph.Add(op);
  layer.backward_reads = {{x[0], nullptr}, {x[1], nullptr}};
  const auto& flows = layer.param.propagate_down();
  Value sum = Filled(graph, {}, 0);
  if (flows.empty() || flows[0]) {
    Value e = Apply(graph, fn::Surrogate{}, {op.offsets, op.errors});
    sum = op.rule.smooth ? Total(graph, {fn::Identity{}, param.loc_weight()}, {Huber(graph, e, 1)})
                         : Total(graph, {fn::Square{}, param.loc_weight() / 2}, {e});
  }
  if (flows.empty() || flows[1])
    sum = Plus(graph, sum, LossOfPriors(layer, op.scores, op.labels, op.rule.logistic));
  Loss loss = layer.param.loss_param();
  loss.set_ignore_label(-1);  // So that VALID counts the matches.
  layer.tops[0] =
      Normalized(graph, sum, FixedDivisor(loss, Loss::VALID, images, priors), op.matches);
}

// h = max(0, 1 - x) at the label, and max(0, 1 + x) elsewhere.
void LowerHingeLoss(LayerBuilder& layer) {
  Graph& graph = layer.graph;
  const Classes classes = Classes::OfItems(layer);
  Value signs = Apply(graph, fn::Affine{-2, 1}, {classes.OneHot(layer)});
  Value signed_scores = Apply(graph, fn::Multiply{}, {classes.scores, signs});
  Value h = Apply(graph, fn::Relu{0}, {Apply(graph, fn::Affine{1, 1}, {signed_scores})});
  const float share = 1 / BatchSize(layer);
  const bool squared = layer.param.hinge_loss_param().norm() == caffe::HingeLossParameter::L2;
  layer.tops[0] =
      Total(graph, squared ? Function(fn::Square{}, share) : Function(fn::Identity{}, share), {h});
}

void LowerContrastiveLoss(LayerBuilder& layer) {
  const caffe::ContrastiveLossParameter& param = layer.param.contrastive_loss_param();
  Graph& graph = layer.graph;
  const auto [a, b] = PairOfMatrices(layer);
  const Shape pairs{a->items(), 1};
  Require(layer.bottoms[2]->count() == pairs[0], layer.Describe(2),
          " must have one value for each of the ", pairs[0], " pairs");
  // Caffe truncates the flag to an int.
  Value unlike =
      Apply(graph, fn::WhereLabel{},
            {Reshaped(graph, layer.bottoms[2], pairs), Scalar(graph, 0, 2), Scalar(graph, 1, 2)});
  Value alike = Apply(graph, fn::Affine{-1, 1}, {unlike});
  Value squared =
      ApplyOver(graph, fn::Square{}, {Apply(graph, fn::Add{1, -1}, {a, b})}, a->shape, pairs);
  const float share = 0.5F / BatchSize(layer);
  if (!param.legacy_version()) {
    layer.tops[0] = Total(graph, {fn::Contrastive{param.margin()}, share}, {squared, alike});
    return;
  }
  Value shortfall =
      Apply(graph, fn::Relu{0}, {Apply(graph, fn::Affine{-1, param.margin()}, {squared})});
  layer.tops[0] = Plus(graph, Total(graph, {fn::Multiply{}, share}, {squared, alike}),
                       Total(graph, {fn::Multiply{}, share}, {shortfall, unlike}));
}

// 1 where a label is no class and yet no error, so that it counts as a miss, as in Caffe. That is
// the label which a loss ignores (see implied_settings.cpp), or any but 0 beside a single output.
// Null if there can be none.
Value Misses(LayerBuilder& layer, int64_t classes) {
  const caffe::AccuracyParameter& param = layer.param.accuracy_param();
  Graph& graph = layer.graph;
  Value labels = layer.bottoms[1];
  const auto where = [&](int label) {
    return Apply(graph, fn::WhereLabel{},
                 {labels, Scalar(graph, static_cast<float>(label), labels->rank()),
                  Scalar(graph, 1, labels->rank())});
  };
  if (classes == 1) {
    layer.Warn(Str(layer.Describe(0), " has a single class, so the accuracy is only the share of ",
                   "labels that are 0; give each class an output, or remove this layer"));
    const bool ignores = param.has_ignore_label() && param.ignore_label() != 0;
    return Apply(graph, fn::Affine{-1, 1},
                 {ignores ? Plus(graph, where(0), where(param.ignore_label())) : where(0)});
  }
  const int label = layer.param.loss_param().ignore_label();  // 0 if it is not given.
  const bool is_class = label >= 0 && label < classes;
  const bool is_ignored = param.has_ignore_label() && param.ignore_label() == label;
  return is_class || is_ignored ? nullptr : where(label);
}

void LowerAccuracy(LayerBuilder& layer) {
  caffe::AccuracyParameter param = layer.param.accuracy_param();
  Graph& graph = layer.graph;
  Value misses = Misses(layer, layer.bottoms[0]->shape[layer.Axis(param.axis())]);
  if (misses != nullptr) {
    // The ranking skips them: they become the label that it ignores.
    if (!param.has_ignore_label()) {
      const Loss& loss = layer.param.loss_param();
      param.set_ignore_label(loss.ignore_label() != 0 ? loss.ignore_label() : -1);
    }
    const int rank = misses->rank();
    Value others =
        Apply(graph, fn::WhereLabel{}, {misses, Scalar(graph, 0, rank), layer.bottoms[1]});
    layer.bottoms[1] =
        Apply(graph, fn::Add{1, static_cast<float>(param.ignore_label())}, {others, misses});
  }
  const Classes classes = Classes::Along(layer, param.axis(), param);
  const int64_t count = classes.scores->channels();
  Require(param.top_k() <= count, "top_k: ", param.top_k(), " is more than the ", count,
          " classes of ", layer.Describe(0));
  Value ranks = graph.NewTensor(classes.labels->shape);
  graph.Add(Rank{classes.rule, classes.scores, classes.labels, layer.clock, ranks});
  const fn::Between is_hit{0, static_cast<float>(param.top_k())};
  Value counted = Total(graph, fn::Between{0, INFINITY}, {ranks});
  if (misses != nullptr) counted = Plus(graph, counted, Total(graph, fn::Identity{}, {misses}));
  layer.tops[0] = Apply(graph, fn::Ratio{}, {Total(graph, is_hit, {ranks}), counted});
  if (layer.tops.size() == 1) return;
  Value one_hot = classes.OneHot(layer);
  const Shape by_class{1, count, 1};
  Value hits = ApplyOver(graph, fn::Multiply{}, {one_hot, Apply(graph, is_hit, {ranks})},
                         one_hot->shape, by_class);
  Value seen = ApplyOver(graph, fn::Identity{}, {one_hot}, one_hot->shape, by_class);
  layer.tops[1] = Reshaped(graph, Apply(graph, fn::Ratio{}, {hits, seen}), {count});
}

// For each class, the positions that both the labels and the best scores give it, and either.
void LowerSegmentationEvaluate(LayerBuilder& layer) {
  const caffe::AccuracyParameter& param = layer.param.accuracy_param();
  Graph& graph = layer.graph;
  const Classes classes = Classes::Along(layer, param.axis(), param);
  const int64_t count = classes.scores->channels();
  Value best = graph.NewTensor(classes.labels->shape), truth = classes.OneHot(layer);
  graph.Add(TopK{false, classes.scores, best});
  Value counted = ApplyOver(graph, fn::Identity{}, {truth}, truth->shape, best->shape);
  Value guess = Apply(graph, fn::WhereLabel{}, {best, Iota(graph, count, 0, 1, 3), counted});
  Value both = ApplyOver(graph, fn::Multiply{}, {truth, guess}, truth->shape, {1, count, 1});
  Value sum = ApplyOver(graph, fn::Add{}, {truth, guess}, truth->shape, {1, count, 1});
  Value either = Apply(graph, fn::Add{1, -1}, {sum, both});
  layer.tops[0] = Reshaped(graph, Join(graph, {both, either}, 2), {count, 2});
}

}  // namespace

std::vector<LayerType> LossLayers() {
  constexpr LayerTraits kLoss{.role = LayerRole::kLoss};
  constexpr LayerTraits kBoxLoss{.role = LayerRole::kLoss, .skips_padding = true};
  constexpr LayerTraits kMetric{.role = LayerRole::kMetric};
  constexpr LayerTraits kSoftmax{.role = LayerRole::kLoss, .deploy_form = "Softmax"};
  constexpr LayerTraits kSigmoid{.role = LayerRole::kLoss, .deploy_form = "Sigmoid"};
  return {
      {"SoftmaxWithLoss", {2, 2}, {1, 3}, LowerSoftmaxWithEachLoss, {1}, kSoftmax},
      {"SoftmaxWithLossOHEM", {2, 2}, {1, 3}, LowerSoftmaxWithEachLoss, {1}, kSoftmax},
      {"SigmoidCrossEntropyLoss", {2, 2}, {1, 1}, LowerSigmoidCrossEntropyLoss, {1}, kSigmoid},
      {"InfogainLoss", {2, 3}, {1, 2}, LowerInfogainLoss, {1, 2}, kSoftmax},
      {"MultinomialLogisticLoss", {2, 2}, {1, 1}, LowerMultinomialLogisticLoss, {1}, kLoss},
      {"EuclideanLoss", {2, 2}, {1, 1}, LowerEuclideanLoss, {}, kLoss},
      {"SmoothL1Loss", {2, 4}, {1, 2}, LowerSmoothL1Loss, {}, kLoss},
      {"SmoothL1LossOHEM", {2, 4}, {1, 2}, LowerSmoothL1Loss, {}, kLoss},
      {"MultiBoxLoss", {4, 4}, {1, 1}, LowerMultiBoxLoss, {3}, kBoxLoss},
      {"HingeLoss", {2, 2}, {1, 1}, LowerHingeLoss, {1}, kLoss},
      {"ContrastiveLoss", {3, 3}, {1, 1}, LowerContrastiveLoss, {2}, kLoss},
      {"Accuracy", {2, 2}, {1, 2}, LowerAccuracy, {0, 1}, kMetric},
      {"SegmentationEvaluate", {2, 2}, {1, 1}, LowerSegmentationEvaluate, {0, 1}, kMetric},
  };
}

}  // namespace doppio
