// What a database library has to supply. db.cpp builds the public API on it.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "caffe/util/db.hpp"

namespace doppio {

using Records = std::vector<std::pair<std::string, std::string>>;

// A cursor keeps its store open.
class Store : public std::enable_shared_from_this<Store> {
 public:
  virtual ~Store() = default;
  virtual caffe::db::Cursor* NewCursor() = 0;
  virtual void Write(const Records& records) = 0;  // All or none.
};

// Reading fails after a later write, unless there is a `hold` that protects the present records.
std::shared_ptr<Store> ReadLmdb(const std::string& path, std::shared_ptr<void> hold = nullptr);

// `name` is for messages: a new database is written at another path.
std::shared_ptr<Store> OpenLmdb(const std::string& name, const std::string& path,
                                caffe::db::Mode mode);
std::shared_ptr<Store> OpenLevelDb(const std::string& name, const std::string& path,
                                   caffe::db::Mode mode);

}  // namespace doppio
