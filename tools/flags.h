// Reading a command line, and the help on its flags. python/caffe/commands has the same style.
#pragma once

#include <gflags/gflags.h>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "caffe/util/messages.hpp"

namespace doppio {

// The words of the command line that are not flags, less the program's name.
using Arguments = std::vector<std::string>;

struct Flag {
  std::string form;    // Such as "solver=FILE" or "plan".
  std::string help{};  // If empty, that of its definition.

  std::string name() const { return form.substr(0, form.find('=')); }
};

inline bool IsGiven(const std::string& flag) {
  return !gflags::GetCommandLineFlagInfoOrDie(flag.c_str()).is_default;
}

inline void PrintFlags(const std::vector<Flag>& flags) {
  size_t width = 0;
  for (const Flag& flag : flags) width = std::max(width, flag.form.size());
  if (!flags.empty()) std::cout << "\nFlags:\n";
  for (const Flag& flag : flags) {
    const std::string defined =
        gflags::GetCommandLineFlagInfoOrDie(flag.name().c_str()).description;
    std::cout << "  --" << flag.form << std::string(width + 2 - flag.form.size(), ' ')
              << (flag.help.empty() ? defined : flag.help) << "\n";
  }
}

// gflags would exit at an unknown flag with no advice, and has no -h. So the words are sorted
// first, by its rules.
class CommandLine {
 public:
  CommandLine(int argc, char** argv) : flags_(argv, std::find(argv, argv + argc, kEndOfFlags)) {
    for (size_t i = 1; i < flags_.size(); ++i) {
      const std::string word = flags_[i];
      if (word.size() < 2 || word[0] != '-') {
        arguments.push_back(word);
      } else if (NoteFlag(Flag{word.substr(word[1] == '-' ? 2 : 1)})) {
        ++i;
      }
    }
    if (std::ssize(flags_) < argc)
      arguments.insert(arguments.end(), argv + flags_.size() + 1, argv + argc);
  }

  // Sets the flags. `own` are those to suggest for an unknown one, and `help` lists them.
  void SetFlags(const std::vector<Flag>& own, const std::string& help) {
    if (!unknown_.empty() && !allows_unknown_) {
      std::vector<std::string> known;
      known.reserve(own.size());
      for (const Flag& flag : own) known.push_back("--" + flag.name());
      const std::string nearest = caffe::Suggestion(unknown_, known);
      throw caffe::Error("there is no flag " + unknown_ +
                         (nearest.empty() ? "; `" + help + "` lists them" : nearest));
    }
    auto count = static_cast<int>(flags_.size());
    char** words = flags_.data();
    gflags::ParseCommandLineFlags(&count, &words, /*remove_flags=*/false);
  }

  Arguments arguments;
  bool wants_help = false, wants_version = false;

 private:
  static constexpr std::string_view kEndOfFlags = "--";

  // Returns whether the next word is its value.
  bool NoteFlag(const Flag& flag) {
    const std::string name = flag.name();
    wants_help |= name == "h" || name == "help";
    wants_version |= name == "version";
    allows_unknown_ |= name == "undefok";
    gflags::CommandLineFlagInfo info;
    if (gflags::GetCommandLineFlagInfo(name.c_str(), &info))
      return info.type != "bool" && flag.form == name;
    const bool negates =
        name.starts_with("no") && gflags::GetCommandLineFlagInfo(name.c_str() + 2, &info);
    if (!negates && unknown_.empty()) unknown_ = "--" + name;
    return false;
  }

  std::vector<char*> flags_;  // The words before any "--".
  std::string unknown_;
  bool allows_unknown_ = false;
};

}  // namespace doppio
