#include "caffe/util/messages.hpp"

#include "core/error.h"

std::string caffe::Suggestion(const std::string& word, const std::vector<std::string>& known) {
  return doppio::DidYouMean(word, known);
}

std::atomic<bool>& caffe::LogsSetUp() {
  static std::atomic<bool> logs = true;
  return logs;
}
