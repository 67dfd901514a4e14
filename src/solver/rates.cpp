#include "solver/rates.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"

namespace doppio {
namespace {

using Param = caffe::SolverParameter;

// rate / base_lr at iteration i, by lr_policy.
const std::map<std::string, double (*)(const Param&, int, int&)> kPolicies{
    {"fixed", [](const Param& /*p*/, int /*i*/, int& /*step*/) { return 1.0; }},
    {"step",
     [](const Param& p, int i, int& step) { return std::pow(p.gamma(), step = i / p.stepsize()); }},
    {"multistep",
     [](const Param& p, int i, int& step) {
       if (step < p.stepvalue_size() && i >= p.stepvalue(step)) ++step;
       return std::pow(p.gamma(), step);
     }},
    {"plateau", [](const Param& p, int /*i*/, int& step) { return std::pow(p.gamma(), step); }},
    {"exp", [](const Param& p, int i, int& /*step*/) { return std::pow(p.gamma(), i); }},
    {"inv", [](const Param& p, int i,
               int& /*step*/) { return std::pow(1 + double{p.gamma()} * i, -p.power()); }},
    {"poly",
     [](const Param& p, int i, int& /*step*/) {
       return std::pow(Max(0.0, 1 - static_cast<double>(i) / p.max_iter()), p.power());
     }},
    {"cosine",
     [](const Param& p, int i, int& /*step*/) {
       const double done =
           static_cast<double>(i - p.warmup_iter()) / (p.max_iter() - p.warmup_iter());
       return (1 + std::cos(std::numbers::pi * std::clamp(done, 0.0, 1.0))) / 2;
     }},
    {"sigmoid",
     [](const Param& p, int i, int& /*step*/) {
       return 1 / (1 + std::exp(-p.gamma() * (static_cast<double>(i) - p.stepsize())));
     }},
};

}  // namespace

RateSchedule::RateSchedule(const SolverDefinition& definition)
    : param_(definition.param), place_(definition.Place("lr_policy")) {
  if (!param_.has_lr_policy()) return;
  const std::string& policy = param_.lr_policy();
  Require(kPolicies.contains(policy), place_, "there is no lr_policy ", Quoted(policy),
          ChooseOneOf(policy, KeysOf(kPolicies)));
  factor_ = kPolicies.at(policy);
  Require(policy != "step" || param_.stepsize() > 0, place_,
          "lr_policy \"step\" needs a stepsize of at least 1");
  Require(policy != "poly" || param_.max_iter() > 0, place_,
          "lr_policy \"poly\" needs a max_iter of at least 1");
  Require(policy != "cosine" || param_.max_iter() > param_.warmup_iter(), place_,
          "lr_policy \"cosine\" needs a max_iter above warmup_iter, which is ",
          param_.warmup_iter());
  const bool falls_by_gamma = policy == "step" || policy == "exp" || !param_.stepvalue().empty() ||
                              !param_.plateau_winsize().empty();
  LOG_IF(WARNING, falls_by_gamma && policy != "fixed" && !param_.has_gamma())
      << place_
      << "gamma is missing and counts as 0, so the rate will drop to 0; set it, to 0.1 say";
}

void RateSchedule::RequirePolicy() const {
  if (factor_ == nullptr) Fail(place_, "lr_policy is missing", ChooseOneOf("", KeysOf(kPolicies)));
}

void RateSchedule::SeeLoss(int iteration, float loss) {
  if (loss < least_loss) {
    least_loss = loss;
    last_event = iteration;
  }
  if (step >= param_.plateau_winsize_size() ||
      iteration - last_event < param_.plateau_winsize(step))
    return;
  ++step;
  last_event = last_fall = iteration;
}

float RateSchedule::Advance(int iteration) {
  RequirePolicy();
  const double warmth =
      iteration < param_.warmup_iter() ? (iteration + 1.0) / param_.warmup_iter() : 1;
  return static_cast<float>(param_.base_lr() * factor_(param_, iteration, step) * warmth);
}

}  // namespace doppio
