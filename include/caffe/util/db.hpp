// Databases of records in bytewise key order: LMDB and LevelDB. Failures throw caffe::Error.
#pragma once

#include "caffe/common.hpp"
#include "caffe/proto/caffe.pb.h"

namespace caffe {
namespace db {

enum Mode : uint8_t {
  READ,   // Changes nothing on the disk. The folder's content, not GetDB, decides the backend.
  WRITE,  // Adds to a database, or starts one.
  NEW,    // The database appears under its name at Close or deletion, unless that is by a throw.
};

// Starts at the first record.
class Cursor {
 public:
  virtual ~Cursor() = default;
  virtual void SeekToFirst() = 0;
  virtual void Next() = 0;
  virtual bool valid() = 0;
  virtual std::string key() = 0;
  virtual pair<const char*, size_t> bytes() = 0;  // Of the value, until the cursor moves.
  virtual bool views_last() { return false; }     // Until the cursor is deleted, as an LMDB's do.
  std::string value() { return {bytes().first, bytes().second}; }
#if __cplusplus >= 201703L || _MSVC_LANG >= 201703L
  std::string_view view() { return {bytes().first, bytes().second}; }
#endif
};

class Transaction {
 public:
  virtual ~Transaction() = default;
  virtual void Put(const std::string& key, const std::string& value) = 0;
  virtual void Commit() = 0;
};

// As in Caffe, the caller deletes whatever is returned by pointer.
class DB {
 public:
  virtual ~DB() = default;
  virtual void Open(const std::string& source, Mode mode) = 0;
  virtual void Close() = 0;
  virtual Cursor* NewCursor() = 0;
  virtual Transaction* NewTransaction() = 0;
};

DB* GetDB(DataParameter::DB backend);
DB* GetDB(const std::string& backend);  // "lmdb" or "leveldb"

}  // namespace db
}  // namespace caffe
