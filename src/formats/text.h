// Protobuf's text format, with errors that a person can act on.
#pragma once

#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>

#include <string>

namespace doppio {

using TextPlaces = google::protobuf::TextFormat::ParseInfoTree;

// Fills `places`, if given, with where each field was written.
void ReadText(const std::string& path, google::protobuf::Message& message,
              TextPlaces* places = nullptr);

}  // namespace doppio
