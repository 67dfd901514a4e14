// Reads an LMDB's file directly. The LMDB library trusts every offset in it, and so crashes on
// damage; here each is checked. The layout is that of LMDB's "Internals", for 64 bits.
#include <algorithm>
#include <cstring>
#include <filesystem>

#include "core/error.h"
#include "core/os.h"
#include "data/store.h"

namespace doppio {
namespace {

// How the files of LMDB 0.9 and 1.0 differ.
struct Format {
  uint32_t version;
  uint64_t header;         // The size of a page's header, which starts with the page's number.
  uint64_t offset_base;    // Where in a page the offsets of its nodes count from.
  uint64_t key_alignment;  // A node's key is padded to a multiple of this.
};
constexpr Format kFormats[] = {{1, 16, 0, 1}, {3, 24, 24, 2}};

// Offsets after the header in the two meta pages. The one with the later transaction counts.
enum Meta : uint8_t {
  kMagic = 0,
  kVersion = 4,
  kPageSize = 24,
  kFileFlags = 28,
  kTableFlags = 76,
  kEntries = 104,
  kRoot = 112,
  kLastPage = 120,
  kTransaction = 128
};
// Offsets back from the end of the header in other pages. After it, slots hold the nodes' offsets.
enum Page : uint8_t { kPageFlags = 6, kSlotsEnd = 4 };
// In a node, which starts with its value's size, or in a branch with 48 bits of a page's number.
enum Node : uint8_t { kNodeFlags = 4, kKeySize = 6, kKey = 8 };
constexpr uint16_t kBranch = 1, kLeaf = 2, kValueElsewhere = 1, kDuplicateKeys = 4,
                   kEncrypted = 0x2000;

class LmdbReader final : public Store {
 public:
  LmdbReader(std::string name, std::shared_ptr<void> hold)
      : name_(std::move(name)), hold_(std::move(hold)) {
    const std::string path = std::filesystem::is_regular_file(name_) ? name_ : name_ + "/data.mdb";
    mapping_ = MapFile(path, file_);
    const auto* format = std::ranges::find_if(kFormats, [&](const Format& one) {
      return file_.size() >= one.header + kTransaction &&
             At<uint32_t>(one.header + kMagic) == 0xBEEFC0DE &&
             At<uint32_t>(one.header + kVersion) == one.version;
    });
    Require(format != std::end(kFormats), Quoted(path),
            " is not a file of LMDB 0.9 or 1.0 for 64 bits; copy or convert it again");
    format_ = *format;
    page_size_ = At<uint32_t>(format_.header + kPageSize);
    Check(page_size_ > format_.header + kTransaction && page_size_ <= 1 << 16);
    NoteSize(1);
    const uint64_t meta = (Transaction(1) > Transaction(0) ? page_size_ : 0) + format_.header;
    NoteSize(At<uint64_t>(meta + kLastPage));
    Require((At<uint16_t>(meta + kFileFlags) & kEncrypted) == 0, "the LMDB ", Quoted(name_),
            " is encrypted; copy its records to one that is not");
    Require((At<uint16_t>(meta + kTableFlags) & kDuplicateKeys) == 0, "the LMDB ", Quoted(name_),
            " allows several records with one key; give each its own");
    transaction_ = At<uint64_t>(meta + kTransaction);
    root_ = At<uint64_t>(meta + kRoot);
    entries_ = At<uint64_t>(meta + kEntries);
    Check(entries_ < file_.size());
  }

  // Pages that were freed in the transaction that made them are never written, so a sound file can
  // be shorter than it claims. It is then whole if all its records are there.
  void RequireWhole() {
    if (!is_short_) return;
    for (Cursor cursor(*this); cursor.valid();) cursor.Next();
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
    std::pair<const char*, size_t> bytes() override { return {value_.data(), value_.size()}; }
    bool views_last() override { return true; }

   private:
    struct Step {
      uint64_t base, slot, end;  // Offsets in the file.
      uint16_t flags;
    };

    void Enter(uint64_t number) {
      constexpr size_t kDeepest = 32;
      const uint64_t page = number * db_.page_size_;
      const uint64_t slots = page + db_.format_.header, base = page + db_.format_.offset_base;
      const Step step{base, slots, base + db_.At<uint16_t>(slots - kSlotsEnd),
                      db_.At<uint16_t>(slots - kPageFlags)};
      db_.Check(db_.At<uint64_t>(page) == number && (step.flags & (kBranch | kLeaf)) != 0 &&
                step.slot < step.end && path_.size() < kDeepest);
      path_.push_back(step);
    }

    // To the first record under the last step's slot.
    void Descend() {
      const auto node = [&] { return path_.back().base + db_.At<uint16_t>(path_.back().slot); };
      while ((path_.back().flags & kBranch) != 0) Enter(db_.At<uint64_t>(node()) << 16 >> 16);
      key_ = db_.Bytes(node() + kKey, db_.At<uint16_t>(node() + kKeySize));
      uint64_t value = node() + kKey + key_.size() + key_.size() % db_.format_.key_alignment;
      if ((db_.At<uint16_t>(node() + kNodeFlags) & kValueElsewhere) != 0)
        value = db_.At<uint64_t>(value) * db_.page_size_ + db_.format_.header;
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
    if (holds) return;
    Fail("the LMDB ", Quoted(name_), is_short_ ? " is cut short" : " is damaged",
         "; copy or convert it again");
  }

  void NoteSize(uint64_t last_page) { is_short_ = last_page >= file_.size() / page_size_; }

  uint64_t Transaction(uint64_t meta_page) const {
    return At<uint64_t>(meta_page * page_size_ + format_.header + kTransaction);
  }

  // A writer cannot see a reader that holds no lock, and would soon reuse its pages.
  void RequireUnchanged() const {
    if (!hold_ && std::max(Transaction(0), Transaction(1)) != transaction_)
      Fail("the LMDB ", Quoted(name_), " was changed while it was read; work on a copy");
  }

  std::string_view Bytes(uint64_t offset, uint64_t count) const {
    Check(offset <= file_.size() && count <= file_.size() - offset);
    return file_.substr(offset, count);
  }

  template <class T>
  T At(uint64_t offset) const {
    T value;
    Bytes(offset, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string name_;
  std::shared_ptr<const void> hold_, mapping_;
  std::string_view file_;
  Format format_{};
  bool is_short_ = false;  // The file ends before the last page that it claims.
  uint64_t page_size_, transaction_, root_, entries_;
};

}  // namespace

std::shared_ptr<Store> ReadLmdb(const std::string& path, std::shared_ptr<void> hold) {
  auto reader = std::make_shared<LmdbReader>(path, std::move(hold));
  reader->RequireWhole();
  return reader;
}

}  // namespace doppio
