// Lays out JPEGs in the memory of the kernel that decodes them. It needs no GPU.
#pragma once

#include <algorithm>
#include <cstring>

#include "engines/cuda/kernels/jpeg.h"

namespace doppio::cuda {

class PackedJpegDecoder : public JpegDecoder {
 public:
  std::vector<const uint8_t*> Decode(std::span<const JpegJob> jobs) final;

 protected:
  struct Sizes {
    size_t input, scratch, output;
  };
  // Makes room, and returns the input's. Null if there is not enough memory.
  virtual std::byte* Reserve(const Sizes& sizes) = 0;
  // Returns the output.
  virtual const uint8_t* Run(int tasks, const Sizes& sizes) = 0;

 private:
  // Returns the offset of that many more bytes.
  static size_t Take(size_t& used, size_t bytes) {
    const size_t offset = RoundUp(used, 16);
    used = offset + bytes;
    return offset;
  }

  // A pixel's colour depends on those up to two away.
  static JpegTask::Axis AxisOf(int start, int length, int side, int mcu_side,
                               const FilterTaps& filter, size_t& input) {
    const int first_mcu = std::max(start - 2, 0) / mcu_side;
    return {.start = start,
            .length = length,
            .first_mcu = first_mcu,
            .mcus = CeilDiv(std::min(start + length + 2, side), mcu_side) - first_mcu,
            .outputs = static_cast<int>(filter.first.size()),
            .taps = filter.taps,
            .first = Take(input, std::span(filter.first).size_bytes()),
            .weights = Take(input, std::span(filter.weights).size_bytes())};
  }
};

inline std::vector<const uint8_t*> PackedJpegDecoder::Decode(std::span<const JpegJob> jobs) {
  constexpr size_t kMostScratch = 384 << 20;  // About 450 parts of pictures of 500 x 375.
  constexpr size_t kMostTasks = 65535;        // Of a grid's second axis.
  constexpr size_t kPadding = 4 * sizeof(uint32_t);
  Sizes sizes{.input = jobs.size() * sizeof(JpegTask), .scratch = 0, .output = jobs.size()};
  std::vector<JpegTask> tasks;
  std::vector<const JpegJob*> taken;
  for (const JpegJob& job : jobs) {
    if (sizes.scratch + sizes.output > kMostScratch || tasks.size() == kMostTasks) break;
    if (job.scan.empty()) continue;
    const JpegFrame& frame = job.frame;
    const auto down =
        AxisOf(job.top, job.height, frame.height, 8 * frame.down, job.down, sizes.input);
    const auto across =
        AxisOf(job.left, job.width, frame.width, 8 * frame.across, job.across, sizes.input);
    const size_t mcu_bytes =
        sizeof(int16_t) * 64 * (frame.down * frame.across + frame.components - 1);
    taken.push_back(&job);
    tasks.push_back(
        {.frame = frame,
         .down = down,
         .across = across,
         .channels = job.channels,
         .bits = static_cast<int>(8 * job.scan.size()),
         .is_bicubic = job.is_bicubic,
         .scan = Take(sizes.input, job.scan.size() + kPadding),
         .blocks = Take(sizes.scratch, mcu_bytes * down.mcus * across.mcus),
         .samples = Take(sizes.scratch, mcu_bytes / 2 * down.mcus * across.mcus),
         .colors = Take(sizes.scratch, size_t{4} * job.height * job.width),
         .planes = Take(sizes.output, job.down.first.size() * across.outputs * job.channels)});
  }
  std::vector<const uint8_t*> results(jobs.size());
  std::byte* input = tasks.empty() ? nullptr : Reserve(sizes);
  if (input == nullptr) return results;
  const auto copy = [&](size_t offset, const auto& values) {
    return std::ranges::copy(std::as_bytes(std::span(values)), input + offset).out;
  };
  copy(0, tasks);
  for (size_t i = 0; i < tasks.size(); ++i) {
    std::memset(copy(tasks[i].scan, taken[i]->scan), 0, kPadding);
    copy(tasks[i].down.first, taken[i]->down.first);
    copy(tasks[i].down.weights, taken[i]->down.weights);
    copy(tasks[i].across.first, taken[i]->across.first);
    copy(tasks[i].across.weights, taken[i]->across.weights);
  }
  const uint8_t* output = Run(static_cast<int>(tasks.size()), sizes);
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (output[i] != 0) results[taken[i] - jobs.data()] = output + tasks[i].planes;
  }
  return results;
}

}  // namespace doppio::cuda
