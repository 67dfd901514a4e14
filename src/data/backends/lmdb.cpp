#include <lmdb.h>

#include <cerrno>
#include <filesystem>

#include "core/error.h"
#include "data/store.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;

struct Free {
  void operator()(MDB_env* env) const { mdb_env_close(env); }
  void operator()(MDB_txn* txn) const { mdb_txn_abort(txn); }
  void operator()(MDB_cursor* cursor) const { mdb_cursor_close(cursor); }
};

template <class T>
using Owned = std::unique_ptr<T, Free>;

class Lmdb final : public Store {
 public:
  Lmdb(std::string name, const std::string& path, caffe::db::Mode mode)
      : name_(std::move(name)), read_only_(mode == caffe::db::READ) {
    MDB_env* env = nullptr;
    Check(mdb_env_create(&env));
    env_.reset(env);
    // LMDB aborts on some damaged pages, unless this does not return.
    Check(mdb_env_set_userctx(env, this));
    Check(mdb_env_set_assert(env, [](MDB_env* failed, const char* /*message*/) {
      static_cast<Lmdb*>(mdb_env_get_userctx(failed))->Check(MDB_CORRUPTED);
    }));
    // Without a lock file, storage can be read-only and one process can open it many times.
    const bool one_file = fs::is_regular_file(path);
    unsigned flags = MDB_NOTLS | (one_file ? MDB_NOSUBDIR : 0);
    if (mode == caffe::db::NEW) flags |= MDB_NOSYNC;  // It is synced before it gets its name.
    if (read_only_) {
      flags |= MDB_RDONLY | MDB_NOLOCK;
      file_size_ = fs::file_size(one_file ? fs::path(path) : fs::path(path) / "data.mdb");
      if (file_size_ == 0) Check(MDB_INVALID);
      Check(mdb_env_set_mapsize(env, 1));  // Rises to the size in use. Writers often ask for 1 TiB.
    }
    Check(mdb_env_open(env, path.c_str(), flags, 0664));

    MDB_stat stat{};
    Check(mdb_env_stat(env, &stat));
    const size_t size = (Info().me_last_pgno + 1) * stat.ms_psize;
    Require(size <= file_size_, "the LMDB ", Quoted(name_), " is cut short: it has ", file_size_,
            " of its ", size, " bytes; copy it again");
  }

  caffe::db::Cursor* NewCursor() override { return new Cursor(*this); }

  void Write(const Records& records) override {
    int status = MDB_SUCCESS;
    while ((status = TryToWrite(records)) == MDB_MAP_FULL) {
      Require(cursors_ == 0, "the LMDB ", Quoted(name_), " cannot grow while it has a cursor");
      Check(mdb_env_set_mapsize(env_.get(), 2 * Info().me_mapsize));
    }
    Check(status);
  }

 private:
  class Cursor final : public caffe::db::Cursor {
   public:
    explicit Cursor(Lmdb& db)
        : keep_open_(db.shared_from_this()), db_(db), txn_(db.Begin(MDB_RDONLY)) {
      MDB_cursor* cursor = nullptr;
      db_.Check(mdb_cursor_open(txn_.get(), db_.table_, &cursor));
      cursor_.reset(cursor);
      Move(MDB_FIRST);
      ++db_.cursors_;
    }
    ~Cursor() override { --db_.cursors_; }

    void SeekToFirst() override { Move(MDB_FIRST); }
    void Next() override { Move(MDB_NEXT); }
    bool valid() override { return valid_; }
    std::string key() override { return std::string(Bytes(key_)); }
    std::string_view view() override { return Bytes(value_); }
    bool views_last() override { return true; }

   private:
    void Move(MDB_cursor_op move) {
      // A writer cannot see a reader that holds no lock, and would soon reuse its pages.
      if (db_.read_only_ && db_.Info().me_last_txnid != mdb_txn_id(txn_.get())) {
        Fail("the LMDB ", Quoted(db_.name_), " was changed while it was read; work on a copy");
      }
      const int status = mdb_cursor_get(cursor_.get(), &key_, &value_, move);
      valid_ = status == MDB_SUCCESS;
      if (status != MDB_NOTFOUND) db_.Check(status);
      if (valid_ && value_.mv_size > db_.file_size_) db_.Check(MDB_CORRUPTED);
    }

    std::string_view Bytes(const MDB_val& value) const {
      return valid_ ? std::string_view(static_cast<const char*>(value.mv_data), value.mv_size) : "";
    }

    std::shared_ptr<Store> keep_open_;
    Lmdb& db_;
    Owned<MDB_txn> txn_;
    Owned<MDB_cursor> cursor_;
    MDB_val key_{}, value_{};
    bool valid_ = false;
  };

  void Check(int status) const {
    if (status == MDB_SUCCESS) return;
    const bool damaged =
        status == MDB_INVALID || status == MDB_CORRUPTED || status == MDB_PAGE_NOTFOUND;
    Fail("cannot ", read_only_ ? "read" : "write", " the LMDB ", Quoted(name_), ": ",
         mdb_strerror(status), damaged ? "; copy or convert it again" : "",
         status == EIO && !read_only_ ? "; is the disk full?" : "");  // Its word for a short write.
  }

  MDB_envinfo Info() const {
    MDB_envinfo info{};
    Check(mdb_env_info(env_.get(), &info));
    return info;
  }

  Owned<MDB_txn> Begin(unsigned flags) {
    MDB_txn* begun = nullptr;
    Check(mdb_txn_begin(env_.get(), nullptr, flags, &begun));
    Owned<MDB_txn> txn(begun);
    Check(mdb_dbi_open(begun, nullptr, 0, &table_));
    return txn;
  }

  int TryToWrite(const Records& records) {
    auto txn = Begin(0);
    for (const auto& [key, value] : records) {
      MDB_val stored_key{key.size(), const_cast<char*>(key.data())};
      MDB_val stored_value{value.size(), const_cast<char*>(value.data())};
      if (const int status = mdb_put(txn.get(), table_, &stored_key, &stored_value, 0))
        return status;
    }
    return mdb_txn_commit(txn.release());
  }

  std::string name_;
  bool read_only_;
  size_t file_size_ = SIZE_MAX;  // Known only when reading.
  Owned<MDB_env> env_;
  MDB_dbi table_ = 0;
  int cursors_ = 0;
};

}  // namespace

std::shared_ptr<Store> OpenLmdb(const std::string& name, const std::string& path,
                                caffe::db::Mode mode) {
  return std::make_shared<Lmdb>(name, path, mode);
}

}  // namespace doppio
