// Lets the Python tests turn the plan's passes off, which the product has no way to do.
#include "plan/options.h"

extern "C" void UseOracle() { doppio::ThreadPlanOptions() = doppio::PlanOptions::Oracle(); }
extern "C" void PoisonArenas() { doppio::ThreadPlanOptions().poison = true; }
