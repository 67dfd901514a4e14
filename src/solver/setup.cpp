#include "solver/setup.h"

#include <algorithm>
#include <filesystem>

#include "core/error.h"
#include "formats/disk.h"
#include "net/network.h"
#include "solver/test_scores.h"

namespace doppio {
namespace {

NetDefinition ReadNetAt(const SolverDefinition& solver, const std::string& field,
                        const std::string& path) {
  Require(Exists(path), solver.Place(field), field, ": ", Quoted(path),
          " does not exist; paths count from the working directory, not from the solver's folder");
  return ReadNet(path);
}

// The phase, overlaid with the net's own state and then the solver's: values replace, stages add.
NetDefinition InState(NetDefinition net, caffe::Phase phase, const caffe::NetState& from_solver) {
  caffe::NetState state;
  state.set_phase(phase);
  state.MergeFrom(net.param.state());
  state.MergeFrom(from_solver);
  *net.param.mutable_state() = state;
  return net;
}

const Node* NodeWithClassNames(caffe::Net<float>& net) {
  for (const Node& node : net.network().model().nodes) {
    if (node.source && !node.source->known_labels.names.empty()) return &node;
  }
  return nullptr;
}

NetDefinition SharedNetOf(const SolverDefinition& solver) {
  return solver.param.has_net() ? ReadNetAt(solver, "net", solver.param.net())
                                : solver.net_param.at(0);
}

}  // namespace

void CheckCounts(const SolverDefinition& solver) {
  const caffe::SolverParameter& p = solver.param;
  const auto at_least = [&](const char* field, int value, int least) {
    Require(value >= least, solver.Place(field), field, ": ", value, " must be at least ", least);
  };
  at_least("iter_size", p.iter_size(), 1);
  at_least("average_loss", p.average_loss(), 1);
  at_least("max_iter", p.max_iter(), 0);
  at_least("warmup_iter", p.warmup_iter(), 0);
  at_least("display", p.display(), 0);
  at_least("snapshot", p.snapshot(), 0);
  at_least("test_interval", p.test_interval(), p.test_iter().empty() ? 0 : 1);
  for (const int batches : p.test_iter()) at_least("test_iter", batches, 0);
  const auto one_of = [&](const char* field, const std::string& value,
                          const std::vector<std::string>& known) {
    Require(std::ranges::count(known, value) > 0, solver.Place(field), "there is no ", field, " ",
            Quoted(value), ChooseOneOf(value, known));
  };
  one_of("eval_type", p.eval_type(), {"classification", "detection", "segmentation"});
  one_of("ap_version", p.ap_version(), {"Integral", "MaxIntegral", "11point"});
}

UpdateRule RuleOf(const SolverDefinition& solver) {
  const caffe::SolverParameter& p = solver.param;
  // In the order of UpdateRule::Kind, of which the last has two forms.
  const std::vector<std::string> types{"SGD",      "Nesterov", "AdaGrad", "RMSProp",
                                       "AdaDelta", "Adam",     "AdamW"};
  const auto type = std::ranges::find(types, p.type());
  Require(type != types.end(), solver.Place("type"), "there is no solver type ", Quoted(p.type()),
          ChooseOneOf(p.type(), types));
  const std::string& decay = p.regularization_type();
  Require(decay == "L1" || decay == "L2", solver.Place("regularization_type"),
          "there is no regularization_type ", Quoted(decay), "; choose \"L1\" or \"L2\"");
  const bool adam_w = p.type() == "AdamW";
  UpdateRule rule{
      .kind = adam_w ? UpdateRule::kAdam : static_cast<UpdateRule::Kind>(type - types.begin()),
      .momentum = adam_w && !p.has_momentum() ? 0.9F : p.momentum(),
      .momentum2 = p.momentum2(),
      .delta = p.delta(),
      .l1_decay = decay == "L1",
      .decouples_decay = adam_w,
      .gradient_scale = 1 / static_cast<float>(p.iter_size()),
      .clip_norm = p.clip_gradients()};
  if (rule.kind == UpdateRule::kAdaGrad || rule.kind == UpdateRule::kRmsProp) {
    Require(p.momentum() == 0, solver.Place("momentum"), p.type(), " takes no momentum; remove it");
  }
  if (rule.kind == UpdateRule::kRmsProp) {
    Require(p.rms_decay() >= 0 && p.rms_decay() < 1, solver.Place("rms_decay"),
            "rms_decay: ", p.rms_decay(), " must be at least 0 and under 1");
    rule.momentum = p.rms_decay();
  }
  return rule;
}

NetDefinition TrainNetOf(const SolverDefinition& solver) {
  const caffe::SolverParameter& p = solver.param;
  const std::array given{p.has_net(), p.has_net_param(), p.has_train_net(),
                         p.has_train_net_param()};
  Require(std::ranges::count(given, true) == 1, solver.Place("net"),
          "give exactly one of net, net_param, train_net and train_net_param");
  NetDefinition net = p.has_train_net()         ? ReadNetAt(solver, "train_net", p.train_net())
                      : p.has_train_net_param() ? solver.train_net_param.at(0)
                                                : SharedNetOf(solver);
  return InState(std::move(net), caffe::TRAIN, p.train_state());
}

std::vector<NetDefinition> TestNetsOf(const SolverDefinition& solver) {
  const caffe::SolverParameter& p = solver.param;
  std::vector<NetDefinition> nets = solver.test_net_param;
  for (const std::string& path : p.test_net()) nets.push_back(ReadNetAt(solver, "test_net", path));
  while ((p.has_net() || p.has_net_param()) && std::ssize(nets) < p.test_iter_size())
    nets.push_back(SharedNetOf(solver));
  Require(std::ssize(nets) == p.test_iter_size(), solver.Place("test_iter"), "test_iter is given ",
          p.test_iter_size(), " times for ", nets.size(), " test nets; give one for each");
  Require(p.test_state().empty() || p.test_state_size() == p.test_iter_size(),
          solver.Place("test_state"), "test_state is given ", p.test_state_size(), " times for ",
          nets.size(), " test nets; give one for each, or none");
  for (int i = 0; i < p.test_iter_size(); ++i) {
    nets[i] = InState(std::move(nets[i]), caffe::TEST,
                      p.test_state().empty() ? caffe::NetState() : p.test_state(i));
  }
  return nets;
}

void CheckTestNets(const SolverDefinition& solver, caffe::Net<float>& net,
                   const std::vector<std::shared_ptr<caffe::Net<float>>>& tests) {
  // A class that one folder lacks would shift the numbers of all after it.
  const Node* train = NodeWithClassNames(net);
  for (const auto& test : tests) {
    const Node* other = NodeWithClassNames(*test);
    if (train == nullptr || other == nullptr) continue;
    const std::vector<std::string>& names = other->source->known_labels.names;
    const auto [own, known] = std::ranges::mismatch(names, train->source->known_labels.names);
    if (own == names.end()) continue;
    Fail(other->place, "its class ", own - names.begin(), " is ", Quoted(*own),
         ", but that of the training data is ",
         known != train->source->known_labels.names.end() ? Quoted(*known) : "missing",
         "; give both the same class folders, even if some are empty");
  }
  const int width = PooledScores::RowWidth(solver.param);
  for (const auto& test : tests) {
    for (const int blob : test->output_blob_indices()) {
      const Blob& output = *test->blobs()[blob];
      Require(width == 0 || output.count() == 1 || output.shape(-1) == width,
              solver.Place("eval_type"), "the test net's output ", Quoted(test->blob_names()[blob]),
              " must come from a ", width == 5 ? "Detection" : "Segmentation",
              "Evaluate layer; remove it, or give it to a Silence layer");
    }
  }
  if (!solver.param.has_keep_best()) return;
  Require(!tests.empty() && solver.param.test_iter(0) > 0, solver.Place("keep_best"),
          "keep_best needs a test net; set test_iter and test_interval");
  std::vector<std::string> outputs;
  for (const int blob : tests[0]->output_blob_indices()) {
    if (tests[0]->blobs()[blob]->count() == 1 || width > 0)
      outputs.push_back(tests[0]->blob_names()[blob]);
  }
  const std::string& name = solver.param.keep_best();
  Require(std::ranges::count(outputs, name) > 0, solver.Place("keep_best"),
          "the first test net has no output ", Quoted(name), " of one value",
          ChooseOneOf(name, outputs));
}

void WarnIfNothingLearns(const Model& model) {
  bool has_loss = false, learns = false;
  for (const Node& node : model.nodes) {
    for (const float weight : node.loss_weights) has_loss |= weight != 0;
    for (const int index : node.learnables)
      learns |= node.runs_backward && model.learnables[index].rate_factor() != 0;
  }
  LOG_IF(WARNING, !has_loss)
      << "The training net has no loss, so its steps will train nothing; add "
         "a loss layer, or loss_weight: 1 to a loss of your own";
  LOG_IF(WARNING, has_loss && !learns)
      << "No parameter gets a gradient from the loss, so steps will train nothing; check lr_mult, "
         "propagate_down and loss_weight";
}

std::string SnapshotPrefixOf(const SolverDefinition& solver) {
  const std::string& prefix = solver.param.snapshot_prefix();
  std::filesystem::path file = solver.file;
  std::error_code ignored;
  if (file.empty()) return prefix;
  if (prefix.empty()) return file.replace_extension().string();
  return std::filesystem::is_directory(prefix, ignored) ? (prefix / file.stem()).string() : prefix;
}

}  // namespace doppio
