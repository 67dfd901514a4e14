// JPEG files, through libjpeg-turbo. Whole images come out exactly as OpenCV gives them.
#include <algorithm>
#include <array>
#include <cstdio>  // jpeglib.h needs it first.

#include <jpeglib.h>

#include "core/error.h"
#include "core/inline.h"
#include "core/jpeg_decoder.h"
#include "data/image_metadata.h"
#include "data/images.h"

namespace doppio {
namespace {

std::string MessageOf(j_common_ptr jpeg) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  jpeg->err->format_message(jpeg, message.data());
  return message.data();
}

// Of a file whose header has been read.
struct Decompressor : jpeg_decompress_struct {
  explicit Decompressor(std::string_view file) : jpeg_decompress_struct{}, file(file) {
    err = jpeg_std_error(&errors);
    errors.output_message = [](j_common_ptr self) {  // Called for the first warning only.
      const auto* jpeg = reinterpret_cast<j_decompress_ptr>(self);
      DecoderWarnings::Report(static_cast<const Decompressor*>(jpeg)->file, MessageOf(self));
    };
    errors.error_exit = [](j_common_ptr self) {  // It must not return.
      const std::string message = MessageOf(self);
      jpeg_destroy(self);
      Fail("it is damaged, or a rare kind of JPEG (", message, ")");
    };
    jpeg_create_decompress(this);
    jpeg_mem_src(this, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(this, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(this, TRUE);
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { jpeg_destroy_decompress(this); }

  std::string_view file;
  jpeg_error_mgr errors{};
};

int OrientationOf(const Decompressor& jpeg) {
  for (const auto* marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<char*>(marker->data), marker->data_length);
    if (data.starts_with(kExifPrefix)) return OrientationIn(data);
  }
  return 1;
}

// One baseline scan without restarts, of grey or of YCbCr at 4:4:4, 4:2:2 or 4:2:0.
bool IsUsual(const Decompressor& jpeg) {
  const int count = jpeg.num_components;
  bool is_usual = jpeg.progressive_mode == 0 && jpeg.arith_code == 0 && jpeg.data_precision == 8 &&
                  jpeg.restart_interval == 0 && jpeg.comps_in_scan == count && jpeg.Se == 63 &&
                  jpeg.jpeg_color_space == (count == 1 ? JCS_GRAYSCALE : JCS_YCbCr);
  for (int c = 0; is_usual && c < count; ++c) {
    const jpeg_component_info& one = *jpeg.cur_comp_info[c];
    is_usual = one.component_index == c && one.v_samp_factor <= one.h_samp_factor &&
               one.h_samp_factor <= (c == 0 ? 2 : 1);
  }
  return is_usual;
}

// The coded data, in which a 0 follows each FF. Empty unless it ends the image.
std::string Unstuffed(std::string_view data) {
  std::string scan;
  scan.reserve(data.size());
  for (size_t at = 0; (at = data.find('\xFF')) < data.size() - 1; data.remove_prefix(at + 2)) {
    if (data[at + 1] == '\xD9') return std::move(scan += data.substr(0, at));
    if (data[at + 1] != 0) break;
    scan += data.substr(0, at + 1);
  }
  return {};
}

// The file has each ink inverted, as Adobe's programs store it.
Pixels FromCmyk(const Pixels& inks, int channels) {
  Pixels image = Pixels::New(channels, {inks.height, inks.width});
  uint8_t* to = image.data;
  for (const uint8_t* ink = inks.data; ink < inks.At(0, inks.height); ink += 4) {
    const auto light = [ink](int i) { return ink[3] - ((255 - ink[i]) * ink[3] >> 8); };
    if (channels == 1) *to++ = (4899 * light(0) + 9617 * light(1) + 1868 * light(2) + 8192) >> 14;
    for (int i = 2; channels == 3 && i >= 0; --i) *to++ = light(i);
  }
  return image;
}

// It writes to `file`. jpeg_mem_dest would lose its memory after an error.
struct Compressor : jpeg_compress_struct {
  Compressor() : jpeg_compress_struct{} {
    err = jpeg_std_error(&errors);
    errors.error_exit = [](j_common_ptr self) { Fail("cannot encode a JPEG: ", MessageOf(self)); };
    jpeg_create_compress(this);
    dest = &destination;
    destination.init_destination = [](j_compress_ptr self) { Grow(self); };
    destination.empty_output_buffer = Grow;
    destination.term_destination = [](j_compress_ptr) {};
  }
  Compressor(const Compressor&) = delete;
  Compressor& operator=(const Compressor&) = delete;
  ~Compressor() { jpeg_destroy_compress(this); }

  static boolean Grow(j_compress_ptr self) {
    std::string& file = static_cast<Compressor*>(self)->file;
    const size_t used = file.size();
    file.resize(2 * used + 4096);
    self->dest->next_output_byte = reinterpret_cast<JOCTET*>(&file[used]);
    self->dest->free_in_buffer = file.size() - used;
    return TRUE;
  }

  std::string file;
  jpeg_error_mgr errors{};
  jpeg_destination_mgr destination{};
};

}  // namespace

std::string EncodeJpeg(const Pixels& image) {
  Compressor jpeg;
  jpeg.image_height = image.height;
  jpeg.image_width = image.width;
  jpeg.input_components = image.channels;
  jpeg.in_color_space = image.channels == 1 ? JCS_GRAYSCALE : JCS_EXT_BGR;
  jpeg_set_defaults(&jpeg);
  jpeg_set_quality(&jpeg, 95, TRUE);  // As OpenCV does for Caffe.
  jpeg_start_compress(&jpeg, TRUE);
  for (int row = 0; row < image.height; ++row) {
    JSAMPROW line = image.At(0, row);
    jpeg_write_scanlines(&jpeg, &line, 1);
  }
  jpeg_finish_compress(&jpeg);
  return jpeg.file.substr(0, jpeg.file.size() - jpeg.destination.free_in_buffer);
}

void Picture::OpenJpeg(std::string_view file, int channels) {
  const Decompressor jpeg(file);
  orientation_ = OrientationOf(jpeg);
  const auto [height, width] = ClaimedSize(jpeg.image_height, jpeg.image_width);
  pixels_ = {channels > 0 ? channels : jpeg.num_components == 1 ? 1 : 3, height, width};
  if (orientation_ > 4) std::swap(pixels_.height, pixels_.width);
  jpeg_ = file;
}

bool Picture::Describe(JpegJob& job) const {
  // A small image is not worth it, and a large one would hold up the GPU.
  constexpr int kLeastSide = 64, kMostPixels = 1 << 21, kMostBytes = 1 << 21;
  const auto [height, width] = size();
  if (jpeg_.empty() || jpeg_.size() > kMostBytes || is_turned() ||
      std::min(height, width) < kLeastSide || height * width > kMostPixels)
    return false;
  Decompressor jpeg(jpeg_);
  if (!IsUsual(jpeg)) return false;
  jpeg_start_decompress(&jpeg);  // Checks the tables.
  JpegFrame& frame = job.frame;
  frame.height = height;
  frame.width = width;
  frame.components = jpeg.num_components;
  frame.down = frame.components == 1 ? 1 : jpeg.max_v_samp_factor;
  frame.across = frame.components == 1 ? 1 : jpeg.max_h_samp_factor;
  JpegFrame::HuffmanTable* table = frame.tables;
  for (int c = 0; c < frame.components; ++c) {
    const jpeg_component_info& one = jpeg.comp_info[c];
    std::ranges::copy(one.quant_table->quantval, frame.quantizers[c]);
    for (const JHUFF_TBL* codes :
         {jpeg.dc_huff_tbl_ptrs[one.dc_tbl_no], jpeg.ac_huff_tbl_ptrs[one.ac_tbl_no]}) {
      std::copy_n(codes->bits + 1, 16, table->counts);
      std::ranges::copy(codes->huffval, table++->symbols);
    }
  }
  job.scan = Unstuffed(jpeg_.substr(jpeg_.size() - jpeg.src->bytes_in_buffer));
  return !job.scan.empty();
}

Pixels Picture::DecodeJpeg(Box box, int shrink) const {
  Decompressor jpeg(jpeg_);
  const bool is_cmyk = jpeg.num_components == 4;
  jpeg.out_color_space = is_cmyk ? JCS_CMYK : channels() == 1 ? JCS_GRAYSCALE : JCS_EXT_BGR;
  jpeg.scale_denom = shrink;
  jpeg_start_decompress(&jpeg);
  JDIMENSION top = 0, left = 0, height = jpeg.output_height, width = jpeg.output_width;
  // libjpeg-turbo before 3.0 crops the colours of some rarer samplings, such as 4 x 2, wrongly.
  if (orientation_ == 1 && jpeg.max_h_samp_factor <= 2 && jpeg.max_v_samp_factor <= 2) {
    // Colour is smoothed differently at the sides of a crop, so those are kept away from the box.
    constexpr int kMargin = 8;
    left = std::max(box.left - kMargin, 0);
    width = std::min<JDIMENSION>(box.left + box.width + kMargin, width) - left;
    height = box.height;
    jpeg_crop_scanline(&jpeg, &left, &width);
    top = jpeg_skip_scanlines(&jpeg, box.top);
  }
  const Pixels decoded =
      Pixels::New(jpeg.output_components, {static_cast<int>(height), static_cast<int>(width)});
  for (int row = 0; row < decoded.height; ++row) {
    JSAMPROW line = decoded.At(0, row);
    Require(jpeg_read_scanlines(&jpeg, &line, 1) == 1, "it is damaged: the JPEG lacks rows");
  }
  try {
    // Damage often shows only here, as bytes that are left over.
    if (jpeg.output_scanline == jpeg.output_height) jpeg_finish_decompress(&jpeg);
  } catch (const caffe::Error& error) {
    DecoderWarnings::Report(jpeg_, error.what());  // All the rows are there.
  }
  box.top -= static_cast<int>(top);
  box.left -= static_cast<int>(left);
  return Turned(is_cmyk ? FromCmyk(decoded, channels()) : decoded, orientation_).Crop(box);
}

}  // namespace doppio
