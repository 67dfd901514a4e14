#include "random_nets.h"

#include <filesystem>

#include "nets.h"

namespace doppio {
namespace {

constexpr int kClasses = 5;
constexpr const char* kFillers =
    " weight_filler { type: 'xavier' } bias_filler { type: 'uniform' min: -0.3 max: 0.3 } ";

struct Image {
  std::string name;
  int channels, height, width;
};

struct ConvSpec {
  int outputs, kernel = 1, stride = 1, groups = 1, dilation = 1;
  bool pads = true;
};

class Writer {
 public:
  explicit Writer(uint32_t seed) : seed_(seed), random_(seed), batch_(Pick({1, 2, 3, 4, 8})) {}

  // Seeds take the blocks in turn as their first, so that few nets are enough to have them all.
  std::string Write() {
    constexpr std::array kBlocks{&Writer::Plain,     &Writer::Wide,      &Writer::Residual,
                                 &Writer::Separable, &Writer::Inception, &Writer::LrnPool,
                                 &Writer::Grouped,   &Writer::Upsample,  &Writer::Excite,
                                 &Writer::PreActive, &Writer::Halves,    &Writer::Volume};
    Image x =
        (this->*kBlocks[seed_ % kBlocks.size()])(seed_ % 37 == 36 ? PooledStem() : Stem(Source()));
    for (int more = Pick({0, 1, 2}); more > 0; --more)
      x = (this->*kBlocks[random_() % kBlocks.size()])(x);
    Head(x);
    return text_;
  }

 private:
  template <class T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  bool OneIn(uint32_t count) { return random_() % count == 0; }
  int Channels() { return Pick({4, 7, 8, 16, 20, 24, 32}); }

  std::string Add(const std::string& type, const std::string& bottoms, const std::string& body = "",
                  bool in_place = false) {
    const std::string name = Str(type, count_++);
    text_ += LayerText(type, bottoms, in_place ? bottoms : name, Str("name: '", name, "' ", body));
    return in_place ? bottoms : name;
  }

  // A layer that keeps the shape, mostly in place.
  Image Then(Image x, const std::string& type, const std::string& body = "") {
    x.name = Add(type, x.name, body, !OneIn(4));
    return x;
  }

  std::string Noise(const std::vector<int>& shape,
                    const std::string& filler = "type: 'uniform' min: -1") {
    return Add("DummyData", "",
               Str("dummy_data_param { ", ShapeText(shape), " data_filler { ", filler, " } }"));
  }

  Image Source() {
    Image x{"", Pick({1, 3, 3, 8}), Pick({9, 12, 16, 23}), Pick({10, 12, 16, 21})};
#ifdef USE_LMDB
    if (seed_ % 5 == 1) {
      const std::string path = Str("images", seed_);
      if (!std::filesystem::exists(path))
        WriteImages(path, 11, {x.channels, x.height + 3, x.height + 2}, 1);
      x.width = x.height;
      x.name = Add("Data", "",
                   Str("data_param { backend: LMDB source: '", path, "' batch_size: ", batch_,
                       " } transform_param { scale: 0.01 mean_value: 120 mirror: true crop_size: ",
                       x.height, " }"));
      return x;
    }
#endif
    const std::vector<int> shape{batch_, x.channels, x.height, x.width};
    x.name = OneIn(4) ? Noise(shape, "type: 'gaussian'") : Noise(shape);
    if (OneIn(3))
      x.name =
          Add("Eltwise",
              x.name + " " + Add("Parameter", "", "parameter_param { " + ShapeText(shape) + " }"));
    return x;
  }

  Image Conv(const Image& x, const ConvSpec& spec) {
    const int extent = spec.dilation * (spec.kernel - 1) + 1;
    const int pad = spec.pads || extent > std::min(x.height, x.width) ? extent / 2 : 0;
    const char* frozen = OneIn(12) ? "param { lr_mult: 0 } " : "";
    const char* bias = OneIn(3) ? " bias_term: false" : "";
    const auto size = [&](int input) { return (input + 2 * pad - extent) / spec.stride + 1; };
    const std::string body =
        Str(frozen, "convolution_param { num_output: ", spec.outputs, " kernel_size: ", spec.kernel,
            " stride: ", spec.stride, " pad: ", pad, " group: ", spec.groups,
            " dilation: ", spec.dilation, bias, kFillers, "}");
    return {Add("Convolution", x.name, body), spec.outputs, size(x.height), size(x.width)};
  }

  // The statistics of a few values make gradients that are mostly rounding, so those are stored.
  Image Norm(Image x) {
    const bool stored = OneIn(4) || batch_ * x.height * x.width < 24;
    x = Then(x, "BatchNorm", stored ? "batch_norm_param { use_global_stats: true }" : "");
    return Then(x, "Scale",
                "scale_param { bias_term: true filler { type: 'uniform' min: 0.5 max: 1.5 } "
                "bias_filler { type: 'uniform' min: -0.5 max: 0.5 } }");
  }

  Image Relu(const Image& x) {
    return Then(x, "ReLU", OneIn(5) ? "relu_param { negative_slope: 0.2 }" : "");
  }

  Image Finish(Image x) {
    if (OneIn(2)) x = Norm(x);
    return OneIn(6) ? Then(x, Pick({"TanH", "Sigmoid", "PReLU", "ELU", "Swish"})) : Relu(x);
  }

  Image Pool(const Image& x, int kernel, int stride, int pad = 0) {
    if (std::min(x.height, x.width) < 4) return x;
    const auto size = [&](int input) {
      return (input + 2 * pad - kernel + stride - 1) / stride + 1;
    };
    const std::string body =
        Str("pooling_param { pool: ", Pick({"MAX", "MAX", "AVE"}), " kernel_size: ", kernel,
            " stride: ", stride, " pad: ", pad, " }");
    return {Add("Pooling", x.name, body), x.channels, size(x.height), size(x.width)};
  }

  Image Sum(const Image& a, Image b) {
    b.name = Add("Eltwise", a.name + " " + b.name,
                 OneIn(6) ? "eltwise_param { coeff: 0.5 coeff: -1 }" : "");
    return b;
  }

  Image Concat(const std::vector<Image>& parts) {
    Image joined{"", 0, parts[0].height, parts[0].width};
    for (const Image& part : parts) {
      joined.name += part.name + " ";
      joined.channels += part.channels;
    }
    joined.name = Add("Concat", joined.name);
    return joined;
  }

  Image Stem(const Image& x) {
    const auto [kernel, stride] =
        Pick<std::pair<int, int>>({{3, 1}, {3, 1}, {5, 1}, {3, 2}, {7, 2}, {11, 4}});
    return Finish(Conv(x, {Channels(), kernel, stride, 1, 1, !OneIn(3)}));
  }

  Image PooledStem() {
    const Image x = Conv({Noise({batch_, 3, 45, 38}), 3, 45, 38}, {Channels(), 7, 2});
    const std::string pooled =
        Add("Pooling", Then(x, "ReLU").name, "pooling_param { kernel_size: 3 stride: 2 }");
    return {pooled, x.channels, x.height / 2, x.width / 2};
  }

  Image Plain(const Image& input) {
    Image x = input;
    x = Conv(x, {Channels(), Pick({1, 2, 3, 5}), Pick({1, 1, 2}), 1, Pick({1, 1, 2}), OneIn(2)});
    return Pool(OneIn(3) ? x : Finish(x), Pick({2, 3}), 2);
  }

  Image Wide(const Image& x) {
    const Image wide = Relu(Conv(x, {Pick({32, 64})}));
    return Finish(Conv(wide, {Pick({32, 64, 128}), Pick({1, 3, 3, 5})}));
  }

  Image Residual(const Image& x) {
    const bool projects = OneIn(2);
    const int stride = projects ? Pick({1, 2}) : 1;
    const int outputs = projects ? Pick({16, 32, 64}) : x.channels;
    const Image shortcut = projects ? Norm(Conv(x, {outputs, 1, stride})) : x;
    Image y = Relu(Norm(Conv(x, {16, 1, stride})));
    y = Conv(Finish(Conv(y, {16, 3})), {outputs});
    return Relu(Sum(shortcut, OneIn(4) ? y : Norm(y)));
  }

  Image Separable(const Image& x) {
    Image y = Conv(x, {x.channels, Pick({3, 3, 5}), Pick({1, 2}), x.channels});
    y = Relu(Norm(y));
    if (seed_ % 2 == 1) y = Conv(y, {x.channels, 3, 1, x.channels});
    return Relu(Norm(Conv(y, {Channels()})));
  }

  Image Inception(const Image& x) {
    const auto branch = [&](const Image& from, int kernel) {
      Image y = Conv(from, {Pick({8, 8, 16, 6}), kernel});
      Add("ReLU", y.name, "", true);
      return y;
    };
    return Concat({branch(x, 1), branch(branch(x, 1), 3), branch(branch(x, 1), 5),
                   branch(Pool(x, 3, 1, 1), 1)});
  }

  Image LrnPool(const Image& x) {
    const std::string body =
        Str("lrn_param { alpha: 0.5 local_size: ", Pick({5, 5, 3}),
            " beta: ", Pick({0.75, 0.75, 0.6}), OneIn(6) ? " norm_region: WITHIN_CHANNEL }" : " }");
    const Image y = Relu(Conv(x, {Pick({8, 7, 8, 16, 40, 24, 32}), 3}));
    return OneIn(2) ? Pool(Then(y, "LRN", body), 3, 2) : Then(Pool(y, 3, 2), "LRN", body);
  }

  Image Grouped(const Image& x) {
    const int groups = Pick({2, 2, 4, 8});
    const Image y = Relu(Conv(x, {groups * Pick({3, 4, 16})}));
    return Finish(Conv(y, {groups * Pick({2, 8, 16}), Pick({1, 3, 5}), Pick({1, 1, 2}), groups}));
  }

  Image Upsample(const Image& x) {
    const Image y = Conv(x, {Channels(), 3, 2});
    const int outputs = Channels();
    const std::string body = Str("convolution_param { num_output: ", outputs,
                                 " stride: 2 kernel_size: ", Pick({3, 4}), kFillers, "}");
    const Image up = Finish({Add("Deconvolution", y.name, body), outputs, 0, 0});
    return Concat({x,
                   {Add("Crop", up.name + " " + x.name, "crop_param { offset: 1 }"), outputs,
                    x.height, x.width}});
  }

  std::string Dense(const std::string& x, int outputs) {
    return Add("InnerProduct", x,
               Str("inner_product_param { num_output: ", outputs,
                   OneIn(4) ? " transpose: true" : "", kFillers, "}"));
  }

  std::string GlobalPool(const Image& x) {
    return Add("Pooling", x.name, "pooling_param { pool: AVE global_pooling: true }");
  }

  Image Excite(const Image& input) {
    Image x = input;
    const std::string gains = Add("Sigmoid", Dense(GlobalPool(x), x.channels));
    x.name = Add("Scale", x.name + " " + gains, "scale_param { axis: 0 }");
    return x;
  }

  Image PreActive(const Image& input) {
    Image x = input;
    for (int i = 0; i < 2; ++i) {
      const Image apart{Add("Power", x.name, "power_param { shift: 0.5 }"), x.channels, x.height,
                        x.width};
      x = Concat({x, Conv(Relu(Norm(apart)), {Pick({4, 8, 5}), 3})});
    }
    return Pool(Relu(Norm(x)), Pick({2, 3}), 2);
  }

  Image Halves(const Image& x) {
    const Image whole = Conv(x, {2 * Pick({4, 5, 8})});
    Image first{Str("first", count_), whole.channels / 2, x.height, x.width}, second = first;
    second.name = Str("second", count_);
    text_ += LayerText("Slice", whole.name, first.name + " " + second.name);
    const Image mixed = Conv(Then(second, "Dropout"), {first.channels, 3});
    first.name = Add("Eltwise", first.name + " " + mixed.name,
                     Str("eltwise_param { operation: ", Pick({"MAX", "PROD"}), " }"));
    return first;
  }

  // The channels as a third spatial axis.
  Image Volume(const Image& input) {
    Image x = input;
    std::string y =
        Add("Reshape", x.name, "reshape_param { axis: 1 num_axes: 0 shape { dim: 1 } }");
    y = Add("Convolution", y,
            Str("convolution_param { num_output: 2 kernel_size: 3 pad: 1", kFillers, "}"));
    y = Add("Pooling", Add("TanH", y), "pooling_param { pool: AVE kernel_size: 3 pad: 1 }");
    x.name = Add("Flatten", y, "flatten_param { end_axis: 2 }");
    x.channels *= 2;
    return x;
  }

  void Head(const Image& x) {
    text_ += LayerText("Power", x.name, "features");
    std::string y = OneIn(2) ? GlobalPool(x) : x.name;
    if (OneIn(2)) y = Add("Dropout", Add("ReLU", Dense(y, Pick({16, 37, 64})), "", true), "", true);
    std::string scores = Dense(y, kClasses);
    const std::string labels = Noise({batch_}, Str("type: 'uniform' max: ", kClasses - 0.01));
    if (seed_ % 4 == 2) {
      const std::string body =
          Str("embed_param { input_dim: ", kClasses, " num_output: ", kClasses, kFillers, "}");
      scores = Add("Eltwise", scores + " " + Add("Embed", labels, body));
      Add("Softmax", scores);
      Add("Accuracy", scores + " " + labels, Str("accuracy_param { top_k: ", kClasses, " }"));
      Add("ArgMax", scores, "argmax_param { axis: 1 top_k: 2 out_max_val: true }");
    }
    Add("SoftmaxWithLoss", scores + " " + labels, OneIn(4) ? "loss_param { ignore_label: 2 }" : "");
    // A second loss gives every pixel a gradient of its own.
    const double share = 1 / std::sqrt(batch_ * x.channels * x.height * x.width);
    Add("EuclideanLoss", x.name + " " + Noise({batch_, x.channels, x.height, x.width}),
        Str("loss_weight: ", share));
    if (seed_ % 8 == 5) Regions(x, share);
    if (seed_ % 8 == 3) Pixels(x);
    if (seed_ % 8 == 7) Boxes(x);
    if (seed_ % 6 == 3) Sequences(x);
    if (seed_ % 12 == 0) LargeWindows(x);
    if (seed_ % 4 == 1) Add("Softmax", Dense(y, Pick({3, 20, 50})));
    if (seed_ % 4 == 0) Picture(x, share);
    if (seed_ % 6 == 1)
      Add("Reduction", Add("Interp", x.name, "interp_param { height: 7 width: 3 }"),
          Str("reduction_param { operation: SUMSQ } loss_weight: ", share));
    if (seed_ % 6 == 5)
      Add("Pooling", x.name, "pooling_param { kernel_size: 17 stride: 5 pad: 8 }");
  }

  // A picture as the result, after activations other than ReLU.
  void Picture(const Image& x, double weight) {
    const auto activated = [&](const Image& y) {
      return Then(y, Pick({"ELU", "Swish", "Sigmoid", "TanH", "PReLU", "HardSwish", "GELU"}));
    };
    Image y = activated(Conv(activated(Conv(x, {16})), {16, 3, 1, Pick({1, 16})}));
    if (OneIn(2)) {
      y = Conv(y, {Pick({1, 3}), 3});
    } else {
      const char* window = "convolution_param { num_output: 3 kernel_size: 4 stride: 2 pad: 1";
      y = {Add("Deconvolution", y.name, Str(window, kFillers, "}")), 3, 2 * y.height, 2 * y.width};
    }
    Add("EuclideanLoss", y.name + " " + Noise({batch_, y.channels, y.height, y.width}),
        Str("loss_weight: ", weight));
  }

  // One box in the first image. There is no mining, whose choices would jump with any rounding.
  void Boxes(const Image& x) {
    std::string row;
    for (const double value : {0.0, 1.0, 0.0, 0.125, 0.25, 0.75, 0.625, 0.0})
      row += " " + Noise({1, 1, 1, 1}, Str("value: ", value));
    const std::string offsets = Add("Flatten", Conv(x, {4}).name);
    const std::string scores = Add("Flatten", Conv(x, {3}).name);
    const std::string priors =
        Add("PriorBox", x.name + " " + x.name, "prior_box_param { min_size: 3 variance: 0.5 }");
    const std::string boxes = Add("Concat", row.substr(1), "concat_param { axis: 3 }");
    Add("MultiBoxLoss", Str(offsets, " ", scores, " ", priors, " ", boxes),
        "multibox_loss_param { num_classes: 3 mining_type: NONE } loss_param { normalization: FULL "
        "}");
  }

  // Filters that are larger than any tile's.
  void LargeWindows(const Image& x) {
    const Image y = Conv(Conv(x, {24}), {32, 7});
    const std::string flat = Add(
        "Convolution", y.name,
        Str("convolution_param { num_output: 40 kernel_h: 1 kernel_w: 9 pad_w: 4", kFillers, "}"));
    Add("EuclideanLoss", flat + " " + Noise({batch_, 40, x.height, x.width}),
        Str("loss_weight: ", 1 / std::sqrt(batch_ * 40 * x.height * x.width)));
  }

  // The items as steps, and the channels as streams.
  void Sequences(const Image& x) {
    const int units = Pick({5, 32, 70});
    const std::string cont = Noise({batch_, x.channels}, "type: 'uniform' min: 0.2");
    const std::string fixed = OneIn(2) ? " " + Noise({x.channels, 3}) : "";
    const std::string body = Str("recurrent_param { num_output: ", units, kFillers, "}");
    const std::string y = Add("LSTM", Add("TanH", x.name) + " " + cont + fixed, body);
    Add("EuclideanLoss",
        Add("RNN", y + " " + cont, body) + " " + Noise({batch_, x.channels, units}),
        Str("loss_weight: ", 1 / std::sqrt(batch_ * x.channels * units)));
  }

  // A gate, and then classes at each pixel of a larger image.
  void Pixels(const Image& x) {
    const Image smooth = Then(Norm(Conv(x, {8})), "Swish");
    const Image coarse = Conv(Then(Conv(Excite(smooth), {12}), "PReLU"), {kClasses});
    const std::string scores =
        Add("Deconvolution", coarse.name,
            Str("convolution_param { kernel_size: 4 stride: 2 pad: 1 num_output: ", kClasses,
                " group: ", kClasses, kFillers, "}"));
    const std::string labels =
        Noise({batch_, 2 * x.height, 2 * x.width}, Str("type: 'uniform' max: ", kClasses - 0.01));
    Add("Softmax", scores);
    Add("SoftmaxWithLoss", scores + " " + labels, OneIn(2) ? "loss_param { ignore_label: 1 }" : "");
  }

  // Windows that the data chooses.
  void Regions(const Image& x, double share) {
    const std::string mask =
        Noise({batch_, x.channels, x.height, x.width}, "type: 'uniform' max: 8.9");
    const std::string spread = Add("Upsample", x.name + " " + mask, "upsample_param { scale: 3 }");
    const std::string regions = Noise({3, 5}, "type: 'uniform' max: 0.99");
    Add("ROIPooling", x.name + " " + regions,
        "roi_pooling_param { pooled_h: 2 pooled_w: 1 spatial_scale: 4 }");
    const std::string pooled = Add(
        "PSROIPooling", spread + " " + regions,
        Str("psroi_pooling_param { group_size: 1 spatial_scale: 2 output_dim: ", x.channels, " }"));
    Add("Reduction", pooled, Str("reduction_param { operation: SUMSQ } loss_weight: ", share));
  }

  uint32_t seed_;
  std::mt19937 random_;
  int batch_;
  int count_ = 0;
  std::string text_;
};

}  // namespace

void GiveStatistics(Net& net, uint32_t seed) {
  std::mt19937 random(seed);
  for (const auto& layer : net.layers()) {
    if (layer->layer_param().type() != "BatchNorm") continue;
    Randomize(*layer->blobs()[0], random);
    Randomize(*layer->blobs()[1], random, 1, 3);
    Set(*layer->blobs()[2], {2});
  }
}

std::string RandomNet(uint32_t seed) { return Writer(seed).Write(); }

}  // namespace doppio
