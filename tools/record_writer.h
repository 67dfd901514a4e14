// A new database that is filled one Datum at a time.
#pragma once

#include <iomanip>
#include <memory>
#include <sstream>
#include <string>

#include "caffe/util/db.hpp"

namespace doppio {

class RecordWriter {
 public:
  // Keys are the records' numbers, in this many digits.
  RecordWriter(const std::string& backend, const std::string& path, int digits)
      : db_(caffe::db::GetDB(backend)), digits_(digits) {
    db_->Open(path, caffe::db::NEW);
    transaction_.reset(db_->NewTransaction());
  }

  int64_t count() const { return count_; }

  void Add(const caffe::Datum& datum) { Add(datum.SerializeAsString(), count_, ""); }

  void Add(const std::string& value, int64_t number, const std::string& suffix) {
    constexpr size_t kLongestKey = 511;  // LMDB's limit.
    constexpr size_t kTransactionBytes = 4 << 20;
    std::ostringstream key;
    key << std::setfill('0') << std::setw(digits_) << number << suffix;

    transaction_->Put(key.str().substr(0, kLongestKey), value);
    ++count_;
    pending_ += value.size();
    if (pending_ >= kTransactionBytes) Commit();
  }

  // Gives the database its name.
  void Finish() {
    Commit();
    db_->Close();
  }

 private:
  void Commit() {
    transaction_->Commit();
    pending_ = 0;
  }

  std::unique_ptr<caffe::db::DB> db_;
  std::unique_ptr<caffe::db::Transaction> transaction_;
  int digits_;
  int64_t count_ = 0;
  size_t pending_ = 0;
};

}  // namespace doppio
