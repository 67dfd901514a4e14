// Protobuf's text format, with errors that a person can act on.
#pragma once

#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>

#include <string>

namespace doppio {

constexpr const char* kNoSsdTraining =
    "training and scoring SSD (AnnotatedData, MultiBoxLoss and DetectionEvaluate) is not "
    "supported; use the model's deploy file";

using TextPlaces = google::protobuf::TextFormat::ParseInfoTree;

// Fills `places`, if given, with where each field was written.
void ReadText(const std::string& path, google::protobuf::Message& message,
              TextPlaces* places = nullptr);
void ParseText(const std::string& path, const std::string& text, google::protobuf::Message& message,
               TextPlaces* places);

}  // namespace doppio
