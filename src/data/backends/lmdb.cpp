// An LMDB that is open for writing. lmdb_reader.cpp serves the others.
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
  Lmdb(std::string name, const std::string& path, caffe::db::Mode mode) : name_(std::move(name)) {
    MDB_env* env = nullptr;
    Check(mdb_env_create(&env));
    env_.reset(env);
    // LMDB aborts on some damaged pages, unless this does not return.
    Check(mdb_env_set_userctx(env, this));
    Check(mdb_env_set_assert(env, [](MDB_env* failed, const char* /*message*/) {
      static_cast<Lmdb*>(mdb_env_get_userctx(failed))->Check(MDB_CORRUPTED);
    }));
    unsigned flags = MDB_NOTLS | (fs::is_regular_file(path) ? MDB_NOSUBDIR : 0);
    if (mode == caffe::db::NEW) flags |= MDB_NOSYNC;  // It is synced before it gets its name.
    Check(mdb_env_open(env, path.c_str(), flags, 0664));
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

   private:
    void Move(MDB_cursor_op move) {
      const int status = mdb_cursor_get(cursor_.get(), &key_, &value_, move);
      valid_ = status == MDB_SUCCESS;
      if (status != MDB_NOTFOUND) db_.Check(status);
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
    Fail("cannot write the LMDB ", Quoted(name_), ": ", mdb_strerror(status),
         damaged ? "; copy or convert it again" : "",
         status == EIO ? "; is the disk full?" : "");  // Its word for a short write.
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
