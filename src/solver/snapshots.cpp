// Saving and restoring all that a Trainer needs to go on exactly as it would have.
#include <algorithm>
#include <cmath>

#include "caffe/util/files.hpp"
#include "core/os.h"
#include "formats/disk.h"
#include "formats/hdf5.h"
#include "net/loss_scale.h"
#include "net/weights.h"
#include "solver/ranks.h"
#include "solver/saved_weights.h"
#include "solver/setup.h"
#include "solver/trainer.h"

namespace doppio {
namespace {

// Each rank has a recurrent state of its own. Those of the first `ranks` are saved, in order.
void SaveProgress(Network& network, caffe::NetProgress& progress, int ranks = 1) {
  const Model& model = network.model();
  progress.set_seed(model.seed);
  if (model.draw_seed != model.seed) progress.set_draw_seed(model.draw_seed);
  progress.set_passes(network.passes());
  for (const Node& node : model.nodes) {
    if (node.source) progress.add_batches(node.batches);
    if (node.pairing) progress.set_paired_data(true);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Node& node : model.nodes) {
      for (const StoredArray& state : node.carried) {
        Storage copy;
        copy.CopyFrom(*state.storage, state.shape.Count() * sizeof(float));
        if (rank > 0) Broadcast(*model.group, copy, rank);
        caffe::BlobProto& blob = *progress.add_recurrent_state();
        const auto* values = static_cast<const float*>(copy.Read(nullptr));
        blob.mutable_shape()->mutable_dim()->Add(state.shape.begin(), state.shape.end());
        blob.mutable_data()->Add(values, values + state.shape.Count());
      }
    }
  }
}

// A recurrent state whose shape has changed since, with the batch size say, starts afresh.
void RestoreProgress(Network& network, const caffe::NetProgress& progress) {
  network.SetProgress(progress.seed(),
                      progress.has_draw_seed() ? progress.draw_seed() : progress.seed(),
                      progress.passes());
  auto batches = progress.batches().begin();
  for (Node& node : network.model().nodes) {
    if (node.source && batches != progress.batches().end())
      node.batches = std::max<int64_t>(0, *batches++);
    if (progress.paired_data() || !std::exchange(node.pairing, nullptr)) continue;
    LOG(WARNING) << node.place << "it was not paired when this state was saved, so it goes on in "
                 << "its own order; to pair it, start from the weights with --weights";
  }
  auto stored = progress.recurrent_state().begin();
  const Model& model = network.model();
  for (int rank = 0; rank <= (model.group ? model.group->rank : 0); ++rank) {
    for (const Node& node : model.nodes) {
      for (const StoredArray& state : node.carried) {
        if (stored == progress.recurrent_state().end() || !HasShape(*stored, state.shape)) return;
        const std::vector<float> values = ValuesOf(*stored++);
        state.storage->Assign(values.data(), values.size() * sizeof(float), nullptr);
      }
    }
  }
}

// Fails unless the state has the histories that this net and solver type need.
void CheckHistories(const caffe::SolverState& state, const std::string& type,
                    const Optimizer& optimizer) {
  constexpr const char* kAdvice = "; to start another net or type from its weights, use --weights";
  Require(!state.has_solver_type() || state.solver_type() == type, "it was saved by solver type ",
          Quoted(state.solver_type()), ", and this solver's is ", Quoted(type), kAdvice);
  Require(state.history_size() == std::ssize(optimizer.history), "it has ", state.history_size(),
          " histories, but this net and solver type need ", optimizer.history.size(), kAdvice);
  const UpdateRule::Kind kind = optimizer.rule.kind;
  for (int i = 0; i < state.history_size(); ++i) {
    const Shape shape = ShapeOf(*optimizer.history[i]);
    Require(HasShape(state.history(i), shape), "history ", i, " has shape ",
            ShapeOf(state.history(i)), ", but this net needs ", shape, kAdvice);
    RequireAllValues(state.history(i));
    // Caffe's states record no type, but momentum in the place of squares shows by its sign.
    const bool holds_momentum = kind == UpdateRule::kSgd || kind == UpdateRule::kNesterov ||
                                (kind == UpdateRule::kAdam && i < state.history_size() / 2);
    Require(holds_momentum ||
                std::ranges::none_of(state.history(i).data(), [](float x) { return x < 0; }),
            "it was saved by another solver type than ", Quoted(type), ", since history ", i,
            " has negative values", kAdvice);
  }
}

}  // namespace

std::string Trainer::SnapshotPath(const std::string& ending) const {
  return Str(SnapshotPrefixOf(definition_), ending, saves_hdf5() ? ".h5" : "");
}

void Trainer::CheckSnapshotsPossible() const {
  const std::string place = definition_.Place("snapshot_prefix");
  double model_bytes = 0, state_bytes = 0;
  for (const auto& blob : net->params())
    model_bytes += blob->count() * (param().snapshot_diff() ? 8.0 : 4.0);
  for (const auto& blob : optimizer_.history) state_bytes += blob->count() * 4.0;
  const double bytes = std::max(model_bytes, state_bytes);
  Require(saves_hdf5() || bytes < 0.999 * INT32_MAX, place, "a snapshot of this net would take ",
          ByteSize(bytes),
          ", and a binary proto file holds under 2 GiB; set snapshot_format: HDF5");
  WithPlace(place + "snapshots could not be saved: ", [&] {
    const std::string last = SnapshotPath(Str("_iter_", param().max_iter(), ".solverstate"));
    RequireWritable(last);
    if (saves_hdf5()) CreateHdf5(last);
  });
}

std::shared_ptr<const void> Trainer::LockPrefix() const {
  if (!is_first_rank()) return nullptr;
  const std::string prefix = SnapshotPrefixOf(definition_);
  std::shared_ptr<const void> lock = LockName(prefix + "_iter");
  Require(lock != nullptr, definition_.Place("snapshot_prefix"),
          "another process is training with the snapshot_prefix ", Quoted(prefix),
          ", and each would replace the other's snapshots; stop it, or choose another prefix");
  return lock;
}

void Trainer::LockPrefixForSteps() {
  if (!prefix_lock_ && (param().snapshot() > 0 || param().has_keep_best()))
    prefix_lock_ = LockPrefix();
}

template <class Message>
void Trainer::Save(const char* what, const Message& message, const std::string& path) const {
  LOG(INFO) << "Snapshotting " << what << (saves_hdf5() ? "to HDF5 file " : "to binary proto file ")
            << path;
  saves_hdf5() ? WriteHdf5(message, path) : WriteBinary(message, path);
}

caffe::NetParameter Trainer::WeightsToSave() const {
  caffe::NetParameter weights = SaveWeights(model(), param().snapshot_diff(), saves_hdf5());
  if (group() != nullptr) group()->RequireIntact();
  for (const Learnable& learnable : model().learnables) {
    const float* values = learnable.blob->cpu_data();
    Require(std::all_of(values, values + learnable.blob->count(),
                        [](float x) { return std::isfinite(x); }),
            model().nodes[learnable.owner].place, "there is NaN or infinity in its ",
            learnable.role,
            ", so no snapshot is written; lower base_lr, set clip_gradients, or check the data");
  }
  return weights;
}

// The best value of a loss is its least, and that of any other output its greatest.
void Trainer::KeepIfBest(double score) {
  const Net& test = *test_nets[0];
  const auto blob =
      std::ranges::find(test.blob_names(), param().keep_best()) - test.blob_names().begin();
  const double sign = test.blob_loss_weights()[blob] != 0 ? -1 : 1;
  if (std::isnan(score) || (best_score_ && sign * score <= sign * *best_score_)) return;
  LOG(INFO) << "Iteration " << iteration_ << " has the best " << param().keep_best() << " so far";
  const auto lock = LockPrefix();
  const std::string path = SnapshotPath("_best.caffemodel");
  const caffe::NetParameter weights = WeightsToSave();
  const uint64_t checksum = ChecksumOf(weights);
  // Only the weights that these have beaten may be replaced, or these, if a resume tests them
  // again.
  const bool is_own =
      (best_score_ && HoldsWeights(path, best_checksum_)) || HoldsWeights(path, checksum);
  if (!is_own) caffe::SetAside(path);
  Save("", weights, path);
  best_score_ = score;
  best_checksum_ = checksum;
  Report({.iteration = iteration_, .saved_weights = path});
}

void Trainer::Snapshot() {
  FinishIterations();
  caffe::SolverState state;
  SaveProgress(net->network(), *state.add_progress(), group() != nullptr ? group()->size : 1);
  const auto lock = LockPrefix();
  if (is_first_rank()) WriteSnapshot(state);
  saved_iteration_ = iteration_;
}

// The weights come first, so that a state never names a file that is not there.
void Trainer::WriteSnapshot(caffe::SolverState& state) {
  state.set_learned_net(SnapshotPath(Str("_iter_", iteration_, ".caffemodel")));
  {
    const caffe::NetParameter weights = WeightsToSave();  // Freed before the histories are copied.
    Save("", weights, state.learned_net());
    state.set_weights_checksum(ChecksumOf(weights));
  }
  state.set_solver_type(param().type());
  if (best_score_) {
    state.set_keep_best(param().keep_best());
    state.set_best_score(*best_score_);
    state.set_best_checksum(best_checksum_);
  }
  state.set_iter(iteration_);
  state.set_current_step(rates_.step);
  if (rates_.follows_loss()) {
    state.set_minimum_loss(rates_.least_loss);
    state.set_iter_last_event(rates_.last_event);
    for (const double loss : recent_losses_) state.add_recent_losses(static_cast<float>(loss));
  }
  if (const auto& scale = model().loss_scale)
    state.set_loss_scale(*static_cast<const float*>(scale->Read(nullptr)));
  for (const auto& blob : optimizer_.history) blob->ToProto(state.add_history());
  for (const auto& test : test_nets) SaveProgress(test->network(), *state.add_progress());
  const std::string path = SnapshotPath(Str("_iter_", iteration_, ".solverstate"));
  Save("solver state ", state, path);
  Report({.iteration = iteration_, .saved_weights = state.learned_net(), .saved_state = path});
}

// A failed layer or callback spoils no weights, so more than a moment's work on them is kept. Among
// ranks the one that failed saves its own copy, without the recurrent states, as the others cannot
// answer.
void Trainer::Rescue(int start, std::chrono::steady_clock::time_point start_time) try {
  constexpr int kManyIterations = 100;
  constexpr std::chrono::seconds kLongRun(10);
  const bool is_long = std::chrono::steady_clock::now() - start_time > kLongRun;
  if (iteration_ - std::max(start, saved_iteration_) < (is_long ? 1 : kManyIterations)) return;
  caffe::SolverState state;
  SaveProgress(net->network(), *state.add_progress(), group() != nullptr ? 0 : 1);
  WriteSnapshot(state);
  LOG_IF(ERROR, !is_first_rank()) << "Rank " << group()->rank << " failed, and has saved "
                                  << state.learned_net() << " with its solver state";
} catch (const std::exception& error) {  // It must not hide the failure that called for it.
  LOG(WARNING) << "The work so far could not be saved: " << error.what();
}

void Trainer::Restore(const std::string& state_file) {
  const caffe::SolverState state = ReadSolverState(state_file);
  FinishIterations();
  if (has_started_) network().WatchDiffs();  // Else SGD's steps would be the restored histories.
  WithPlace(state_file + ": ", [&] {
    CheckHistories(state, param().type(), optimizer_);
    const auto is_negative = [](const caffe::NetProgress& progress) {
      return progress.passes() < 0;
    };
    Require(state.iter() >= 0 && state.current_step() >= 0 &&
                std::ranges::none_of(state.progress(), is_negative),
            "it has a negative count; the file is damaged");
    if (state.has_learned_net())
      net->CopyTrainedLayersFrom(FindWeights(state, state_file, param().accept_edited_weights()));
  });
  has_weights_ = true;
  is_in_step_ = false;
  // The score of another output is none to beat.
  const bool same_output = !state.has_keep_best() || state.keep_best() == param().keep_best();
  best_score_ =
      state.has_best_score() && same_output ? std::optional(state.best_score()) : std::nullopt;
  best_checksum_ = state.best_checksum();
  iteration_ = state.iter();
  rates_.step = state.current_step();
  rates_.least_loss = state.minimum_loss();
  rates_.last_event = state.iter_last_event();
  rates_.last_fall = -1;
  recent_losses_.assign(state.recent_losses().begin(), state.recent_losses().end());
  if (state.loss_scale() > 0) SetLossScale(model(), state.loss_scale());
  for (int i = 0; i < state.history_size(); ++i)
    optimizer_.history[i]->FromProto(state.history(i), false);
  for (int i = 0; i < state.progress_size() && i <= std::ssize(test_nets); ++i) {
    RestoreProgress((i == 0 ? net : test_nets[i - 1])->network(), state.progress(i));
  }
}

}  // namespace doppio
