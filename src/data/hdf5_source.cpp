// The source of the HDF5Data layer. As in Caffe, one file at a time is held in memory.
#include <algorithm>
#include <iomanip>

#include "core/error.h"
#include "data/sequence.h"
#include "formats/disk.h"
#include "formats/hdf5.h"

namespace doppio {
namespace {

// Caffe splits the list at any white space. A line that names a file as it is stays whole.
std::vector<std::string> ReadFileList(const std::string& list) {
  Require(!list.empty(), "hdf5_data_param has no source; name a text file that lists HDF5 files");
  Require(!IsHdf5(list), list,
          " is an HDF5 file; source must be a text file that lists such files");
  std::istringstream lines(ReadTextFile(list, kMaxListBytes));
  std::vector<std::string> paths;
  for (std::string line; std::getline(lines, line);) {
    line.erase(0, line.find_first_not_of(" \t"));
    line.erase(line.find_last_not_of(" \t") + 1);
    if (Exists(line)) {
      paths.push_back(line);
    } else if (!line.starts_with('#')) {
      std::istringstream words(line);
      for (std::string word; words >> std::quoted(word);) paths.push_back(word);
    }
  }
  return paths;
}

// Without its axes of size 1, which leave the values as they are.
Shape Squeezed(const Shape& shape) {
  Shape rest;
  std::ranges::remove_copy(shape, std::back_inserter(rest), 1);
  return rest;
}

class Hdf5Reader final : public Reader {
 public:
  explicit Hdf5Reader(const caffe::LayerParameter& layer)
      : names_(layer.top().begin(), layer.top().end()),
        paths_(ReadFileList(layer.hdf5_data_param().source())),
        batch_size_(BatchSize(layer.hdf5_data_param().batch_size())),
        values_(names_.size()) {
    walker_.has_files = true;
    walker_.own.shuffles = layer.hdf5_data_param().shuffle();
    for (const std::string& path : paths_) {
      walker_.own.blocks.push_back(CountRows(*OpenHdf5(path), path));
      starts_.push_back(starts_.back() + sequence().blocks.back());
    }
    Require(starts_.back() > 0, layer.hdf5_data_param().source(), " lists no file that has rows");
  }

  const Sequence& sequence() const { return walker_.own; }

  void Fill(int64_t number, const Order& order, Batch& batch) override {
    batch.resize(names_.size());
    for (size_t top = 0; top < names_.size(); ++top)
      Resize(batch[top], Shape{batch_size_} + row_shapes_[top]);
    const std::vector<int64_t> indices = walker_.Indices(number, batch_size_, order);
    for (int64_t item = 0; item < batch_size_; ++item) {
      const int64_t file = std::ranges::upper_bound(starts_, indices[item]) - starts_.begin() - 1;
      const int64_t row = indices[item] - starts_[file];
      Load(file);
      for (size_t top = 0; top < names_.size(); ++top) {
        const int64_t size = row_shapes_[top].Count();
        std::copy_n(values_[top].data() + row * size, size,
                    Values<float>(batch[top]) + item * size);
      }
    }
  }

 private:
  // Also checks that the file has a dataset for each top, with rows like those of the first file.
  int64_t CountRows(Hdf5File& file, const std::string& path) {
    int64_t rows = 0;
    for (size_t top = 0; top < names_.size(); ++top) {
      const std::string name = Quoted(names_[top]);
      if (!file.Has(names_[top])) {
        Fail(path, " has no dataset ", name, "; name each top as one of ", Joined(file.List("/")));
      }
      const Shape shape = file.ShapeOf(names_[top]);
      Require(shape.rank() > 0 && shape[0] <= kMaxCount, path, ": ", name, " has the shape ", shape,
              "; its first axis must count up to ", kMaxCount, " rows");
      if (top == 0) rows = shape[0];
      Require(shape[0] == rows, path, ": ", name, " has ", shape[0], " rows, but ",
              Quoted(names_[0]), " has ", rows, "; the first axis must count the rows");
      if (row_shapes_.size() == top) row_shapes_.push_back(shape.Sub(1));
      Require(Squeezed(shape.Sub(1)) == Squeezed(row_shapes_[top]), path, ": the rows of ", name,
              " have the shape ", shape.Sub(1), ", but those in ", paths_[0], " have ",
              row_shapes_[top]);
    }
    return rows;
  }

  void Load(int64_t index) {
    if (index == loaded_) return;
    loaded_ = -1;
    const auto file = OpenHdf5(paths_.at(index));
    Require(CountRows(*file, paths_[index]) == sequence().blocks[index], paths_[index],
            " was changed while it was read");
    for (size_t top = 0; top < names_.size(); ++top) {
      values_[top].resize(sequence().blocks[index] * row_shapes_[top].Count());
      file->Read(names_[top], DType::kFloat, values_[top].data());
    }
    loaded_ = index;
  }

  std::vector<std::string> names_, paths_;
  int64_t batch_size_;
  std::vector<Shape> row_shapes_;   // Of each top.
  std::vector<int64_t> starts_{0};  // The first row of each file, and then the count of all.
  SequenceWalker walker_;
  int64_t loaded_ = -1;
  std::vector<std::vector<float>> values_;  // Of each top, from the loaded file.
};

}  // namespace

Survey SurveyHdf5(const caffe::LayerParameter& layer) { return {Hdf5Reader(layer).sequence()}; }

std::unique_ptr<Source> OpenHdf5Source(const caffe::LayerParameter& layer) {
  return Prefetch(std::make_unique<Hdf5Reader>(layer));
}

}  // namespace doppio
