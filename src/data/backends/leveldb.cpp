#include <leveldb/db.h>
#include <leveldb/write_batch.h>

#include <filesystem>
#include <optional>

#include "core/error.h"
#include "data/store.h"
#include "formats/disk.h"

namespace doppio {

leveldb::Env* EnvThatReplacesLinks();  // In leveldb_env.cpp.

namespace {

namespace fs = std::filesystem;

class LevelDb final : public Store {
 public:
  LevelDb(std::string name, const std::string& path, caffe::db::Mode mode)
      : name_(std::move(name)), mode_(mode) {
    leveldb::Options options;
    options.create_if_missing = mode != caffe::db::READ;
    options.paranoid_checks = true;
    options.max_open_files = 100;  // Several layers must fit the usual limit of 1024.
    if (mode == caffe::db::READ) options.env = EnvThatReplacesLinks();
    leveldb::DB* db = nullptr;
    Check(leveldb::DB::Open(options, mode == caffe::db::READ ? Mirror(path) : path, &db));
    db_.reset(db);
  }

  caffe::db::Cursor* NewCursor() override { return new Cursor(*this); }

  void Write(const Records& records) override {
    Require(mode_ != caffe::db::READ, "the LevelDB ", Quoted(name_), " is open only for reading");
    leveldb::WriteBatch batch;
    for (const auto& [key, value] : records) batch.Put(key, value);
    leveldb::WriteOptions options;
    options.sync = mode_ == caffe::db::WRITE;  // A new one is synced before it gets its name.
    Check(db_->Write(options, &batch));
  }

 private:
  class Cursor final : public caffe::db::Cursor {
   public:
    explicit Cursor(LevelDb& db) : keep_open_(db.shared_from_this()), db_(db) {
      leveldb::ReadOptions options;
      options.verify_checksums = true;
      options.fill_cache = false;
      at_.reset(db.db_->NewIterator(options));
      SeekToFirst();
    }

    void SeekToFirst() override {
      at_->SeekToFirst();
      db_.Check(at_->status());
    }
    void Next() override {
      if (valid()) at_->Next();
      db_.Check(at_->status());
    }
    bool valid() override { return at_->Valid(); }
    std::string key() override { return valid() ? at_->key().ToString() : ""; }
    std::pair<const char*, size_t> bytes() override {
      const leveldb::Slice value = valid() ? at_->value() : "";
      return {value.data(), value.size()};
    }

   private:
    std::shared_ptr<Store> keep_open_;
    LevelDb& db_;
    std::unique_ptr<leveldb::Iterator> at_;
  };

  // LevelDB has no read-only mode: it locks its folder, and adds and removes files. But it never
  // appends to a file that it finds, so a reader can work in a temporary folder of links to them.
  std::string Mirror(const std::string& path) {
    try {
      const fs::path folder =
          mirror_.emplace((fs::temp_directory_path() / "doppio-leveldb").string()).path();
      fs::create_directory(folder);
      for (const auto& file : fs::directory_iterator(fs::absolute(path))) {
        const std::string name = file.path().filename().string();
        if (name == "LOCK" || name.starts_with("LOG")) continue;
#ifdef _WIN32
        fs::create_hard_link(file, folder / name);  // Symbolic ones need a privilege there.
#else
        fs::create_symlink(file, folder / name);
#endif
      }
      return folder.string();
    } catch (const fs::filesystem_error& error) {
      Fail("cannot read the LevelDB ", Quoted(name_), ": ", error.what());
    }
  }

  void Check(const leveldb::Status& status) const {
    if (status.ok()) return;
    Fail("cannot ", mode_ == caffe::db::READ ? "read" : "write", " the LevelDB ", Quoted(name_),
         ": ", status.ToString());
  }

  std::string name_;
  caffe::db::Mode mode_;
  std::optional<Draft> mirror_;
  std::unique_ptr<leveldb::DB> db_;
};

}  // namespace

std::shared_ptr<Store> OpenLevelDb(const std::string& name, const std::string& path,
                                   caffe::db::Mode mode) {
  return std::make_shared<LevelDb>(name, path, mode);
}

}  // namespace doppio
