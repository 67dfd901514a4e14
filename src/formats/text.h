// Protobuf's text format, with errors that a person can act on.
#pragma once

#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>

#include <string>
#include <vector>

namespace doppio {

using TextPlaces = google::protobuf::TextFormat::ParseInfoTree;

// Fills `places`, if given, with where each field was written.
void ReadText(const std::string& path, google::protobuf::Message& message,
              TextPlaces* places = nullptr);
void ParseText(const std::string& path, const std::string& text, google::protobuf::Message& message,
               TextPlaces* places);

// The name of each class of SSD's label map, or its display_name if it has one and that is wanted.
std::vector<std::string> ReadLabelMap(const std::string& path, bool display_names);

}  // namespace doppio
