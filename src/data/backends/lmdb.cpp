// An LMDB that is open for writing. lmdb_reader.cpp does all the reading.
#include <lmdb.h>

#include <cerrno>
#include <filesystem>

#include "core/error.h"
#include "data/store.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;

using Transaction = std::unique_ptr<MDB_txn, decltype(&mdb_txn_abort)>;

class Lmdb final : public Store {
 public:
  Lmdb(std::string name, const std::string& path, caffe::db::Mode mode)
      : name_(std::move(name)), path_(fs::absolute(path).string()) {
    MDB_env* env = nullptr;
    Check(mdb_env_create(&env));
    env_.reset(env, mdb_env_close);
    // LMDB aborts on some damaged pages, unless this does not return.
    Check(mdb_env_set_userctx(env, this));
    Check(mdb_env_set_assert(env, [](MDB_env* failed, const char* /*message*/) {
      static_cast<Lmdb*>(mdb_env_get_userctx(failed))->Check(MDB_CORRUPTED);
    }));
    unsigned flags = MDB_NOTLS | (fs::is_regular_file(path) ? MDB_NOSUBDIR : 0);
    if (mode == caffe::db::NEW) flags |= MDB_NOSYNC;  // It is synced before it gets its name.
    Check(mdb_env_open(env, path.c_str(), flags, 0664));
  }

  // While a transaction reads them, LMDB leaves the present pages alone.
  caffe::db::Cursor* NewCursor() override {
    const auto hold =
        std::make_shared<std::pair<std::shared_ptr<MDB_env>, Transaction>>(env_, Begin(MDB_RDONLY));
    return ReadLmdb(path_, hold)->NewCursor();
  }

  void Write(const Records& records) override {
    int status = MDB_SUCCESS;
    while ((status = TryToWrite(records)) == MDB_MAP_FULL) {
      Require(env_.use_count() == 1, "the LMDB ", Quoted(name_),
              " cannot grow while it has a cursor");
      MDB_envinfo info{};
      Check(mdb_env_info(env_.get(), &info));
      Check(mdb_env_set_mapsize(env_.get(), 2 * info.me_mapsize));
    }
    Check(status);
  }

 private:
  void Check(int status) const {
    if (status == MDB_SUCCESS) return;
    const bool damaged =
        status == MDB_INVALID || status == MDB_CORRUPTED || status == MDB_PAGE_NOTFOUND;
    Fail("cannot write the LMDB ", Quoted(name_), ": ", mdb_strerror(status),
         damaged ? "; copy or convert it again" : "",
         status == EIO ? "; is the disk full?" : "");  // Its word for a short write.
  }

  Transaction Begin(unsigned flags) {
    MDB_txn* begun = nullptr;
    Check(mdb_txn_begin(env_.get(), nullptr, flags, &begun));
    Transaction txn(begun, mdb_txn_abort);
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

  std::string name_, path_;
  std::shared_ptr<MDB_env> env_;  // Each cursor shares it.
  MDB_dbi table_ = 0;
};

}  // namespace

std::shared_ptr<Store> OpenLmdb(const std::string& name, const std::string& path,
                                caffe::db::Mode mode) {
  return std::make_shared<Lmdb>(name, path, mode);
}

}  // namespace doppio
