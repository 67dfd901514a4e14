// The source of the ImagePairData layer. Two batchers that have the same random numbers give an
// image and its target the same geometry.
#include "core/error.h"
#include "data/image_batcher.h"
#include "data/sequence.h"

namespace doppio {
namespace {

using Param = caffe::ImageDataParameter;

caffe::TransformationParameter WithoutColors(caffe::TransformationParameter param) {
  param.clear_color_jitter();
  return param;
}

class PairReader final : public Reader {
 public:
  PairReader(const caffe::LayerParameter& layer, caffe::Phase phase, const Shape& mean_shape)
      : param_(layer.image_data_param()),
        images_(layer.transform_param(), phase, BatchSize(param_.batch_size()), mean_shape),
        targets_(WithoutColors(layer.transform_param()), phase, param_.batch_size(), {}),
        stretch_(NewSizeOf(param_)),
        pairs_(ReadPairs(param_)) {
    images_.channels = param_.is_color() ? 3 : 1;
    targets_.channels = param_.target() == Param::COLOR ? 3 : 1;
    if (param_.target() == Param::MASK)
      targets_.mask_padding = static_cast<float>(param_.ignore_label());
    walker_.own = {{std::ssize(pairs_)}, ShufflesImages(layer, phase), param_.rand_skip()};
  }

  void Fill(int64_t number, const Order& order, Batch& batch) override {
    const std::vector<int64_t> indices = walker_.Indices(number, images_.batch_size(), order);
    std::vector<ImageSize> sizes(indices.size());
    const auto fill = [&](bool is_target, Batch& filled) {
      const auto path = [&](int64_t item) { return pairs_[indices[item]][is_target ? 1 : 0]; };
      const auto load = [&](int64_t item, caffe::Datum& datum) -> const caffe::Datum& {
        const ImageSize size = Load(path(item), is_target, datum);
        const ImageSize image = std::exchange(sizes[item], size);
        Require(!is_target || size == image || stretch_.height > 0, "it has ", size.height, " x ",
                size.width, " pixels, but its image has ", image.height, " x ", image.width,
                "; make them alike, or set new_height and new_width");
        return datum;
      };
      const auto place = [&](int64_t item) { return path(item) + ": "; };
      (is_target ? targets_ : images_).Fill(number, order, {load, place, true}, filled);
    };
    fill(false, batch);
    fill(true, scratch_);
    batch[kLabels] = scratch_[kPixels];
  }

 private:
  // Returns the file's size. One that is smaller than the crop is padded below and to the right.
  ImageSize Load(const std::string& path, bool is_target, caffe::Datum& datum) const {
    datum.Clear();
    datum.set_data(ReadImageFile(path));
    datum.set_encoded(true);
    const ImageBatcher& batcher = is_target ? targets_ : images_;
    const Picture picture =
        batcher.mask_padding ? Picture(DecodeMask(datum.data())) : Picture(datum, batcher.channels);
    const ImageSize size = picture.size(), inner = stretch_.height > 0 ? stretch_ : size;
    const ImageSize least = batcher.LeastSize();
    const ImageSize whole{Max(inner.height, least.height), Max(inner.width, least.width)};
    Require(Shape{batcher.channels, whole.height, whole.width}.Count() <= kMaxCount / 8,
            "it would have ", whole.height, " x ", whole.width, " pixels, which is too many");
    if (batcher.mask_padding) {
      datum.Clear();
      datum.set_channels(1);
      datum.set_height(whole.height);
      datum.set_width(whole.width);
      datum.mutable_float_data()->Resize(whole.height * whole.width, 0);
      const BoxOf<double> box{0, 0, 1.0 * size.height * whole.height / inner.height,
                              1.0 * size.width * whole.width / inner.width};
      SampleNearest(picture.Whole(), box, *batcher.mask_padding,
                    Pixels::Planes(1, whole, datum.float_data().data(), sizeof(float)));
    } else if (whole != size || inner != size) {
      const Pixels canvas = Pixels::New(picture.channels(), whole);
      std::fill_n(canvas.data, canvas.row_step * canvas.height, 0);
      Stretched(picture.Whole(), inner).CopyTo(canvas);
      StorePlanes(canvas, datum);
    }
    return size;
  }

  Param param_;
  ImageBatcher images_, targets_;
  ImageSize stretch_;
  std::vector<std::array<std::string, 2>> pairs_;
  SequenceWalker walker_;
  Batch scratch_;
};

}  // namespace

std::unique_ptr<Source> OpenPairSource(const caffe::LayerParameter& layer, caffe::Phase phase,
                                       const Shape& mean_shape) {
  return Prefetch(std::make_unique<PairReader>(layer, phase, mean_shape));
}

}  // namespace doppio
