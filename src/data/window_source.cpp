// The source of the WindowData layer: boxes of images, each warped to a square.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "core/threads.h"
#include "data/images.h"
#include "data/prefetch.h"
#include "formats/disk.h"

namespace doppio {
namespace {

constexpr int kChannels = 3;

// Pixels along one axis, both ends included.
struct Span {
  int64_t first = 0, last = 0;
  int64_t size() const { return last - first + 1; }
};

struct Window {
  size_t image = 0;
  int label = 0;
  Span x, y;
};

// Along one axis: the part of a span that is inside the image, and where it lands in the output.
struct Fit {
  Fit(Span span, int image_size, int64_t side, bool mirror)
      : inside{std::max<int64_t>(span.first, 0), std::min<int64_t>(span.last, image_size - 1)} {
    const float scale = static_cast<float>(side) / static_cast<float>(span.size());
    const auto scaled = [&](int64_t pixels) {
      return static_cast<int64_t>(std::llround(static_cast<float>(pixels) * scale));
    };
    offset = scaled(mirror ? span.last - inside.last : inside.first - span.first);
    size = std::min(scaled(inside.size()), side - offset);
  }
  Span inside;
  int64_t offset = 0, size = 0;
};

class WindowReader final : public Reader {
 public:
  WindowReader(const caffe::LayerParameter& layer, Mean mean)
      : param_(layer.window_data_param()),
        batch_size_(BatchSize(param_.batch_size())),
        side_(layer.transform_param().crop_size()),
        mirror_(layer.transform_param().mirror()),
        mean_(std::move(mean)) {
    Require(side_ > 2 * int64_t{param_.context_pad()}, "transform_param's crop_size is ", side_,
            "; it must be more than twice context_pad");
    Require(param_.crop_mode() == "warp" || param_.crop_mode() == "square", "crop_mode is ",
            Quoted(param_.crop_mode()), R"(; choose "warp" or "square")");
    Require(param_.fg_fraction() >= 0 && param_.fg_fraction() <= 1,
            "fg_fraction must be from 0 to 1");
    if (mean_.shape.empty()) {
      mean_.values = ForChannels("mean_value", mean_.values, kChannels, 0);
    } else {
      Require(mean_.shape[0] == kChannels && std::min(mean_.shape[1], mean_.shape[2]) >= side_,
              "the mean_file has the shape ", mean_.shape,
              "; it must cover 3 channels of crop_size: ", side_);
    }
    ReadWindows();
    const auto foreground =
        static_cast<int64_t>(static_cast<float>(batch_size_) * param_.fg_fraction());
    backgrounds_ = batch_size_ - foreground;
    Require(foreground == 0 || !foreground_.empty(), param_.source(),
            " has no window whose overlap reaches fg_threshold; lower that, or set fg_fraction: 0");
    Require(
        backgrounds_ == 0 || !background_.empty(), param_.source(),
        " has no window whose overlap is below bg_threshold; raise that, or set fg_fraction: 1");
  }

  void Fill(int64_t number, const Order& order, Batch& batch) override {
    batch.resize(2);
    Resize(batch[kPixels], {batch_size_, kChannels, side_, side_});
    Resize(batch[kLabels], {batch_size_});
    std::ranges::fill(batch[kPixels].bytes, std::byte{0});
    const auto put = [&](int64_t item, int /*thread*/) {
      const RandomWords words = ItemWords(order.seed, order.Position(number, batch_size_, item));
      const std::vector<Window>& windows = item < backgrounds_ ? background_ : foreground_;
      const Window& window = windows[Below(words.word[0], windows.size())];
      Values<float>(batch[kLabels])[item] = static_cast<float>(window.label);
      Warp(window, mirror_ && Below(words.word[1], 2) == 1,
           Values<float>(batch[kPixels]) + item * kChannels * side_ * side_);
    };
    ParallelTasks(batch_size_, put, PoolKind::kReaders);
  }

 private:
  // For each image: "# index", its path, channels, height, width, a count, and that many
  // "label overlap x1 y1 x2 y2".
  void ReadWindows() {
    Require(!param_.source().empty(), "window_data_param has no source; name the list of windows");
    const std::string text = ReadTextFile(param_.source(), kMaxListBytes);
    std::istringstream in(text);
    const auto require = [&](bool holds, const auto&... parts) {
      if (holds && in) return;
      in.clear();
      Fail(param_.source(), ":", std::count(text.begin(), text.begin() + in.tellg(), '\n') + 1,
           ": ", parts...);
    };
    for (char mark = 0; in >> mark;) {
      std::string name;
      int unused = 0;
      int count = 0;
      in >> unused >> name >> unused >> unused >> unused >> count;
      require(mark == '#' && count >= 0, "expected \"# index\", a path without spaces, channels, ",
              "height, width and the number of windows");
      paths_.push_back(FindImage(param_.root_folder(), name).path);
      require(Exists(paths_.back()), Quoted(paths_.back()), ": no such image; check root_folder");
      for (int i = 0; i < count; ++i) {
        int label = 0;
        float overlap = 0;
        std::array<int, 4> box{};
        in >> label >> overlap >> box[0] >> box[1] >> box[2] >> box[3];
        require(
            box[0] <= box[2] && box[1] <= box[3],
            "expected \"label overlap x1 y1 x2 y2\", in whole pixels with x1 <= x2 and y1 <= y2");
        const Window window{paths_.size() - 1, 0, {box[0], box[2]}, {box[1], box[3]}};
        if (overlap >= param_.fg_threshold()) {
          require(label > 0, "a foreground window has the label ", label, "; 0 is the background");
          foreground_.emplace_back(window).label = label;
        } else if (overlap < param_.bg_threshold()) {
          background_.push_back(window);
        }
      }
    }
  }

  // Widens a span so that, once warped, context_pad pixels lie on each side of it.
  Span WithContext(Span span, Span other) const {
    const bool square = param_.crop_mode() == "square";
    if (param_.context_pad() == 0 && !square) return span;
    const float centre = static_cast<float>(span.first) + static_cast<float>(span.size()) / 2;
    const float half =
        static_cast<float>(square ? std::max(span.size(), other.size()) : span.size()) / 2;
    const float growth =
        static_cast<float>(side_) / static_cast<float>(side_ - 2 * int64_t{param_.context_pad()});
    return {std::llround(centre - half * growth), std::llround(centre + half * growth)};
  }

  // What lies outside the image stays 0.
  void Warp(const Window& window, bool mirror, float* out) const {
    const std::string file = ReadImageFile(paths_[window.image]);
    Pixels image;
    try {
      const DecoderWarnings warnings(paths_[window.image]);
      image = Picture(file, kChannels).Whole();
    } catch (const caffe::Error& error) {
      Fail(paths_[window.image], ": ", error.what());
    }
    const Fit x(WithContext(window.x, window.y), image.width, side_, mirror);
    const Fit y(WithContext(window.y, window.x), image.height, side_, false);
    Require(x.inside.size() > 0 && y.inside.size() > 0, param_.source(), ": the window at ",
            window.x.first, ", ", window.y.first, " lies outside ", paths_[window.image]);
    if (x.size <= 0 || y.size <= 0) return;
    const auto narrow = [](int64_t value) { return static_cast<int>(value); };
    const Box box{narrow(y.inside.first), narrow(x.inside.first), narrow(y.inside.size()),
                  narrow(x.inside.size())};
    const Pixels warped = Stretched(image.Crop(box), {narrow(y.size), narrow(x.size)});
    for (int channel = 0; channel < kChannels; ++channel) {
      for (int64_t row = y.offset; row < y.offset + y.size; ++row) {
        for (int64_t i = 0; i < x.size; ++i) {
          const float pixel =
              *warped.At(channel, narrow(row - y.offset), narrow(mirror ? x.size - 1 - i : i));
          out[(channel * side_ + row) * side_ + x.offset + i] =
              (pixel - MeanAt(channel, row, x.offset + i)) * param_.scale();
        }
      }
    }
  }

  // A mean image is cropped at its centre.
  float MeanAt(int channel, int64_t row, int64_t column) const {
    if (mean_.shape.empty()) return mean_.values[channel];
    const int64_t height = mean_.shape[1];
    const int64_t width = mean_.shape[2];
    return mean_.values[(channel * height + row + (height - side_) / 2) * width + column +
                        (width - side_) / 2];
  }

  caffe::WindowDataParameter param_;
  int64_t batch_size_, side_, backgrounds_ = 0;
  bool mirror_;
  Mean mean_;
  std::vector<std::string> paths_;
  std::vector<Window> foreground_, background_;
};

}  // namespace

std::unique_ptr<Source> OpenWindowSource(const caffe::LayerParameter& layer, const Mean& mean) {
  return Prefetch(std::make_unique<WindowReader>(layer, mean));
}

}  // namespace doppio
