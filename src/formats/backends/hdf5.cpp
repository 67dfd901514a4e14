// The module that links the HDF5 library.
#include <hdf5.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/os.h"
#include "formats/disk.h"
#include "formats/hdf5.h"

namespace doppio {
namespace {

// The innermost cause of the last failure.
std::string Reason() {
  std::string reason;
  const auto keep = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep, &reason);
  const size_t message = reason.find("error message = '");  // Amid a dump of the system call.
  if (message == std::string::npos) return reason;
  reason.erase(0, reason.find('\'', message) + 1);
  return reason.substr(0, reason.find('\''));
}

// Owns an identifier of any kind.
struct Handle {
  explicit Handle(hid_t opened) : id(opened) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (id >= 0) H5Idec_ref(id);
  }
  operator hid_t() const { return id; }  // NOLINT(google-explicit-constructor)
  hid_t id;
};

hid_t NativeType(DType type) {
  if (type == DType::kByte) return H5T_NATIVE_UINT8;
  return type == DType::kInt ? H5T_NATIVE_INT32 : H5T_NATIVE_FLOAT;
}

std::vector<hsize_t> Sizes(const Shape& shape) { return {shape.begin(), shape.end()}; }

class File final : public Hdf5File {
 public:
  File(std::string path, bool create) : path_(std::move(path)) {
    const auto lock = Lock();
    if (create) draft_.emplace(path_);
    file_ = create ? H5Fcreate(draft_->path().c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT)
                   : H5Fopen(path_.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
    Check(file_);
  }

  ~File() override {
    const auto lock = Lock();
    if (file_ >= 0) H5Fclose(file_);
  }

  bool Has(const std::string& name) override {
    const auto lock = Lock(name);
    return H5Lexists(file_, name.c_str(), H5P_DEFAULT) > 0;  // Negative if a parent is missing.
  }

  std::vector<std::string> List(const std::string& group) override {
    const auto lock = Lock(group);
    std::vector<std::string> names;
    const auto add = [](hid_t, const char* name, const H5L_info_t*, void* list) -> herr_t {
      static_cast<std::vector<std::string>*>(list)->emplace_back(name);
      return 0;
    };
    const Handle opened = Own(H5Gopen2(file_, group.c_str(), H5P_DEFAULT));
    Check(H5Literate(opened, H5_INDEX_NAME, H5_ITER_INC, nullptr, add, &names));
    return names;
  }

  Shape ShapeOf(const std::string& name) override {
    const auto lock = Lock(name);
    Shape shape = Extent(Dataset());
    // A small file can claim any size.
    static const int64_t kMostValues = UsableMemory() / 4;
    Require(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }) &&
                shape.Count() <= kMostValues,
            path_, ": ", Quoted(name), " has the shape ", shape,
            ", which is too large for memory; split it into several files");
    return shape;
  }

  void Read(const std::string& name, DType type, void* values) override {
    const auto lock = Lock(name);
    const Handle dataset = Dataset();
    try {
      Check(H5Dread(dataset, NativeType(type), H5S_ALL, H5S_ALL, H5P_DEFAULT, values));
    } catch (const caffe::Error&) {
      RequireFilters(dataset);
      throw;
    }
  }

  std::string ReadText(const std::string& name) override {
    constexpr size_t kLongest = 1 << 16;
    const auto lock = Lock(name);
    Require(ShapeOf(name).Count() == 1, path_, ": ", Quoted(name), " is not a single string");
    std::string text(kLongest, '\0');
    Check(H5Dread(Dataset(), TextType(kLongest), H5S_ALL, H5S_ALL, H5P_DEFAULT, text.data()));
    return text.substr(0, text.find('\0'));
  }

  void AddGroup(const std::string& name) override {
    const auto lock = Lock(name);
    Own(H5Gcreate2(file_, name.c_str(), WithParents(), H5P_DEFAULT, H5P_DEFAULT));
  }

  void Write(const std::string& name, const Shape& shape, DType type, const void* values) override {
    const auto lock = Lock(name);
    Store(shape, NativeType(type), values);
  }

  void WriteText(const std::string& name, const std::string& text) override {
    const auto lock = Lock(name);
    Store({}, TextType(text.size() + 1), text.c_str());
  }

  void Append(const std::string& name, const Shape& shape, const float* values) override {
    const auto lock = Lock(name);
    if (shape.Count() == 0) return;
    if (!Has(name)) {
      const Handle layout = Own(H5Pcreate(H5P_DATASET_CREATE));
      Check(H5Pset_chunk(layout, shape.rank(), Sizes(shape).data()));
      std::vector<hsize_t> most = Sizes(shape);
      most[0] = H5S_UNLIMITED;
      Own(H5Dcreate2(file_, name.c_str(), H5T_NATIVE_FLOAT, Space(shape.With(0, 0), most.data()),
                     H5P_DEFAULT, layout, H5P_DEFAULT));
    }
    const Handle dataset = Dataset();
    const Shape old = Extent(dataset);
    Require(old.Sub(1) == shape.Sub(1), path_, ": rows of the shape ", shape.Sub(1),
            " cannot follow those of ", old.Sub(1), " in ", Quoted(name));
    Check(H5Dset_extent(dataset, Sizes(old.With(0, old[0] + shape[0])).data()));
    const Handle rows = Own(H5Dget_space(dataset));
    Check(H5Sselect_hyperslab(rows, H5S_SELECT_SET, Sizes(Shape(old.size()).With(0, old[0])).data(),
                              nullptr, Sizes(shape).data(), nullptr));
    Check(H5Dwrite(dataset, H5T_NATIVE_FLOAT, Space(shape), rows, H5P_DEFAULT, values));
    Check(H5Fflush(file_, H5F_SCOPE_LOCAL));
  }

  void Finish() override {
    const auto lock = Lock();
    Check(H5Fclose(std::exchange(file_, -1)));
    Publish();
  }

  void Publish() override { draft_->Publish(); }

 private:
  // Held during every call, since most builds of the library are not thread-safe. `name` is what
  // the call is about.
  std::unique_lock<std::recursive_mutex> Lock(const std::string& name = "") {
    static std::recursive_mutex mutex;
    std::unique_lock lock(mutex);
    H5dont_atexit();  // Its clean-up crashes on a file that could not be closed, as on a full disk.
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    name_ = name;
    return lock;
  }

  template <class Status>
  Status Check(Status status) const {
    if (status >= 0) return status;
    Fail("cannot ", draft_ ? "write " : "read ", name_.empty() ? "" : Quoted(name_) + " in ",
         "the HDF5 file ", Quoted(path_), ": ", Reason());
  }

  Handle Own(hid_t id) const { return Handle(Check(id)); }
  Handle Dataset() const { return Own(H5Dopen2(file_, name_.c_str(), H5P_DEFAULT)); }

  // h5py has a filter of its own, lzf, and plugins add more.
  void RequireFilters(hid_t dataset) const {
    const Handle settings = Own(H5Dget_create_plist(dataset));
    for (int i = 0; i < Check(H5Pget_nfilters(settings)); ++i) {
      std::array<char, 64> name{};
      const H5Z_filter_t filter = Check(H5Pget_filter2(settings, i, nullptr, nullptr, nullptr,
                                                       name.size() - 1, name.data(), nullptr));
      Require(H5Zfilter_avail(filter) > 0, path_, ": ", Quoted(name_), " is compressed with ",
              Quoted(name.data()), " (filter ", filter,
              "), which the HDF5 library lacks; write it with gzip, or set HDF5_PLUGIN_PATH");
    }
  }

  Shape Extent(hid_t dataset) const {
    hsize_t sizes[H5S_MAX_RANK];
    const Handle space = Own(H5Dget_space(dataset));
    Shape shape(sizes, sizes + Check(H5Sget_simple_extent_dims(space, sizes, nullptr)));
    return shape;
  }

  Handle Space(const Shape& shape, const hsize_t* most = nullptr) const {
    return Own(H5Screate_simple(shape.rank(), Sizes(shape).data(), most));
  }

  Handle TextType(size_t size) const {
    const hid_t type = Check(H5Tcopy(H5T_C_S1));
    Check(H5Tset_size(type, size));
    return Handle(type);
  }

  Handle WithParents() const {
    const hid_t list = Check(H5Pcreate(H5P_LINK_CREATE));
    Check(H5Pset_create_intermediate_group(list, 1));
    return Handle(list);
  }

  void Store(const Shape& shape, hid_t type, const void* values) {
    Handle dataset = Own(H5Dcreate2(file_, name_.c_str(), type, Space(shape), WithParents(),
                                    H5P_DEFAULT, H5P_DEFAULT));
    if (shape.Count() > 0) Check(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values));
    Check(H5Dclose(std::exchange(dataset.id, -1)));  // Small datasets reach the disk only now.
  }

  std::string path_, name_;
  std::optional<Draft> draft_;
  hid_t file_ = -1;
};

}  // namespace

extern "C" Hdf5File* DoppioOpenHdf5(const std::string& path, bool create) {
  return new File(path, create);
}

}  // namespace doppio
