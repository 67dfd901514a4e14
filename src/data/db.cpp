#include "caffe/util/db.hpp"

#include <glog/logging.h>

#include <algorithm>
#include <cctype>
#include <optional>

#include "caffe/config.hpp"
#include "core/error.h"
#include "data/store.h"
#include "formats/disk.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;
using Backend = caffe::DataParameter::DB;

// The kind of database that is at `path`, if any.
std::optional<Backend> BackendAt(const fs::path& path) {
  std::error_code ignored;
  if (Exists(path / "data.mdb") || fs::is_regular_file(path, ignored))
    return caffe::DataParameter::LMDB;
  if (Exists(path / "CURRENT")) return caffe::DataParameter::LEVELDB;
  return std::nullopt;
}

std::shared_ptr<Store> OpenStore(Backend backend, const std::string& name,
                                 [[maybe_unused]] const std::string& path, caffe::db::Mode mode) {
  if (backend == caffe::DataParameter::LMDB && mode == caffe::db::READ) return ReadLmdb(name);
#ifdef USE_LMDB
  if (backend == caffe::DataParameter::LMDB) return OpenLmdb(name, path, mode);
#endif
#ifdef USE_LEVELDB
  if (backend == caffe::DataParameter::LEVELDB) return OpenLevelDb(name, path, mode);
#endif
  Fail("the database ", Quoted(name), " needs a build with USE_",
       caffe::DataParameter::DB_Name(backend), "=1");
}

class Transaction final : public caffe::db::Transaction {
 public:
  explicit Transaction(const std::shared_ptr<Store>& store) : store_(store) {}

  void Put(const std::string& key, const std::string& value) override {
    records_.emplace_back(key, value);
  }

  void Commit() override {
    const std::shared_ptr<Store> store = store_.lock();
    Require(store != nullptr, "a transaction was committed after its database was closed");
    store->Write(records_);
    records_.clear();
  }

 private:
  std::weak_ptr<Store> store_;
  Records records_;
};

class Database final : public caffe::db::DB {
 public:
  explicit Database(Backend backend) : backend_(backend) {}

  ~Database() override {
    try {
      if (std::uncaught_exceptions() == exceptions_) Close();
    } catch (const std::exception& error) {
      LOG(ERROR) << error.what();
    }
  }

  void Open(const std::string& source, caffe::db::Mode mode) override {
    Close();
    const std::optional<Backend> found = BackendAt(source);
    if (mode == caffe::db::READ) {
      if (!Exists(source))
        Fail("cannot open the database ", Quoted(source), ": ", NotFound(source));
      Require(found.has_value(), Quoted(source), " is no database: it has neither the data.mdb of ",
              "an LMDB nor the CURRENT of a LevelDB; convert_imageset makes one from images");
    } else if (mode == caffe::db::NEW) {
      std::error_code not_empty;
      if (is_directory(fs::symlink_status(source, not_empty))) fs::remove(source, not_empty);
      Require(!Exists(source), Quoted(source),
              " already exists; remove it, or choose another name");
      draft_.emplace(source);
    }
    const std::string path = draft_ ? draft_->path() : source;
    std::error_code error;
    if (!found) fs::create_directory(path, error);
    if (error) Fail("cannot create the database ", Quoted(source), ": ", error.message());
    store_ = OpenStore(found.value_or(backend_), source, path, mode);
  }

  void Close() override {
    if (std::exchange(store_, nullptr) != nullptr && draft_) draft_->Publish();
    draft_.reset();
  }

  caffe::db::Cursor* NewCursor() override { return Opened()->NewCursor(); }
  caffe::db::Transaction* NewTransaction() override { return new Transaction(Opened()); }

 private:
  const std::shared_ptr<Store>& Opened() const {
    Require(store_ != nullptr, "the database is not open; call Open first");
    return store_;
  }

  Backend backend_;
  int exceptions_ = std::uncaught_exceptions();
  std::optional<Draft> draft_;
  std::shared_ptr<Store> store_;
};

}  // namespace
}  // namespace doppio

namespace caffe::db {

DB* GetDB(DataParameter::DB backend) { return new doppio::Database(backend); }

DB* GetDB(const std::string& backend) {
  std::string name = backend;
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  DataParameter::DB known{};
  doppio::Require(DataParameter::DB_Parse(name, &known), "there is no database backend ",
                  doppio::Quoted(backend), "; choose lmdb or leveldb");
  return GetDB(known);
}

}  // namespace caffe::db
