// The commands of the caffe program: which one a command line means, and the help on each.
#pragma once

#include "../flags.h"

namespace doppio {

// One that has only a name and a summary is a module of python/caffe/commands.
struct Command {
  std::string name, summary;
  std::string usage{}, example{};  // What follows the name.
  std::vector<Flag> flags{};       // All that it takes, beside those of glog and gflags.
  int (*run)(const Arguments&) = nullptr;
  std::string inputs{};  // What its other words are, if it takes any.
};

// In the order of the help. The table is in caffe.cpp.
const std::vector<Command>& Commands();

const Command& FindCommand(const std::string& name);

// Sets the flags, and leaves the command's own words in line.arguments. Returns null if it has
// printed help instead, and a command in Python only if its help is wanted.
const Command* ChooseCommand(CommandLine& line);

}  // namespace doppio
