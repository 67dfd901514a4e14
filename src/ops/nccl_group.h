// What the NCCL module supplies.
#pragma once

#include <string>

#include "ops/group.h"

extern "C" void DoppioNewNcclId(std::string& id);
extern "C" doppio::Group* DoppioJoinNccl(int gpu, int rank, int count, const std::string& id);
