// Reads an LMDB's file directly. The LMDB library trusts every offset in it, and so crashes on
// damage; here each is checked. The layout is version 1 in LMDB's "Internals", for 64 bits.
#include <cstring>
#include <filesystem>

#include "core/error.h"
#include "core/os.h"
#include "data/store.h"

namespace doppio {
namespace {

// Offsets in the two meta pages, of which the one with the later transaction counts.
enum Meta : uint8_t {
  kMagic = 16,
  kVersion = 20,
  kPageSize = 40,
  kTableFlags = 92,
  kEntries = 120,
  kRoot = 128,
  kLastPage = 136,
  kTransaction = 144
};
// In the other pages, which start with their number. The slots hold the offsets of their nodes.
enum Page : uint8_t { kPageFlags = 10, kSlotsEnd = 12, kSlots = 16 };
// In a node, which starts with its value's size, or in a branch with 48 bits of a page's number.
enum Node : uint8_t { kNodeFlags = 4, kKeySize = 6, kKey = 8 };
constexpr uint16_t kBranch = 1, kLeaf = 2, kValueElsewhere = 1, kDuplicateKeys = 4;

class LmdbReader final : public Store {
 public:
  explicit LmdbReader(std::string name) : name_(std::move(name)) {
    const std::string path = std::filesystem::is_regular_file(name_) ? name_ : name_ + "/data.mdb";
    mapping_ = MapFile(path, file_);
    Require(file_.size() >= kTransaction && At<uint32_t>(kMagic) == 0xBEEFC0DE &&
                At<uint32_t>(kVersion) == 1,
            Quoted(path), " is not a file of LMDB 0.9 for 64 bits; copy or convert it again");
    page_size_ = At<uint32_t>(kPageSize);
    Check(page_size_ > kTransaction && page_size_ <= 1 << 16);
    RequirePage(1);
    const uint64_t meta =
        At<uint64_t>(page_size_ + kTransaction) > At<uint64_t>(kTransaction) ? page_size_ : 0;
    RequirePage(At<uint64_t>(meta + kLastPage));
    Require((At<uint16_t>(meta + kTableFlags) & kDuplicateKeys) == 0, "the LMDB ", Quoted(name_),
            " allows several records with one key; give each its own");
    transaction_ = At<uint64_t>(meta + kTransaction);
    root_ = At<uint64_t>(meta + kRoot);
    entries_ = At<uint64_t>(meta + kEntries);
    Check(entries_ < file_.size());
  }

  caffe::db::Cursor* NewCursor() override { return new Cursor(*this); }
  void Write(const Records& /*records*/) override {
    Fail("the LMDB ", Quoted(name_), " is open only for reading");
  }

 private:
  class Cursor final : public caffe::db::Cursor {
   public:
    explicit Cursor(LmdbReader& db) : keep_open_(db.shared_from_this()), db_(db) { SeekToFirst(); }

    void SeekToFirst() override {
      db_.RequireUnchanged();
      path_.clear();
      key_ = value_ = {};
      seen_ = 0;
      if (db_.root_ == UINT64_MAX) return db_.Check(db_.entries_ == 0);
      Enter(db_.root_);
      Descend();
    }
    void Next() override {
      db_.RequireUnchanged();
      key_ = value_ = {};
      while (valid() && (path_.back().slot += 2) >= path_.back().end) path_.pop_back();
      valid() ? Descend() : db_.Check(seen_ == db_.entries_);
    }
    bool valid() override { return !path_.empty(); }
    std::string key() override { return std::string(key_); }
    std::string_view view() override { return value_; }
    bool views_last() override { return true; }

   private:
    struct Step {
      uint64_t page, slot, end;  // Offsets in the file.
      uint16_t flags;
    };

    void Enter(uint64_t number) {
      constexpr size_t kDeepest = 32;
      const uint64_t page = number * db_.page_size_;
      const Step step{page, page + kSlots, page + db_.At<uint16_t>(page + kSlotsEnd),
                      db_.At<uint16_t>(page + kPageFlags)};
      db_.Check(db_.At<uint64_t>(page) == number && (step.flags & (kBranch | kLeaf)) != 0 &&
                step.slot < step.end && path_.size() < kDeepest);
      path_.push_back(step);
    }

    // To the first record under the last step's slot.
    void Descend() {
      const auto node = [&] { return path_.back().page + db_.At<uint16_t>(path_.back().slot); };
      while ((path_.back().flags & kBranch) != 0) Enter(db_.At<uint64_t>(node()) << 16 >> 16);
      key_ = db_.Bytes(node() + kKey, db_.At<uint16_t>(node() + kKeySize));
      uint64_t value = node() + kKey + key_.size();
      if ((db_.At<uint16_t>(node() + kNodeFlags) & kValueElsewhere) != 0)
        value = db_.At<uint64_t>(value) * db_.page_size_ + kSlots;
      value_ = db_.Bytes(value, db_.At<uint32_t>(node()));
      db_.Check(++seen_ <= db_.entries_);
    }

    std::shared_ptr<Store> keep_open_;
    const LmdbReader& db_;
    std::vector<Step> path_;  // From the root.
    std::string_view key_, value_;
    uint64_t seen_ = 0;
  };

  void Check(bool holds) const {
    if (!holds) Fail("the LMDB ", Quoted(name_), " is damaged; copy or convert it again");
  }

  void RequirePage(uint64_t number) const {
    Require(number < file_.size() / page_size_, "the LMDB ", Quoted(name_),
            " is cut short: it has ", file_.size(), " of its ", (number + 1) * page_size_,
            " bytes; copy it again");
  }

  // A writer cannot see a reader that holds no lock, and would soon reuse its pages.
  void RequireUnchanged() const {
    if (std::max(At<uint64_t>(kTransaction), At<uint64_t>(page_size_ + kTransaction)) !=
        transaction_)
      Fail("the LMDB ", Quoted(name_), " was changed while it was read; work on a copy");
  }

  std::string_view Bytes(uint64_t offset, uint64_t count) const {
    Check(offset <= file_.size() && count <= file_.size() - offset);
    return file_.substr(offset, count);
  }

  template <class T>
  T At(uint64_t offset) const {
    T value;
    std::memcpy(&value, Bytes(offset, sizeof value).data(), sizeof value);
    return value;
  }

  std::string name_;
  std::shared_ptr<const void> mapping_;
  std::string_view file_;
  uint64_t page_size_, transaction_, root_, entries_;
};

}  // namespace

std::shared_ptr<Store> ReadLmdb(const std::string& path) {
  return std::make_shared<LmdbReader>(path);
}

}  // namespace doppio
