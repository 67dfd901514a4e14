// The caffe program: Caffe's own commands, and the way to the others.
#include "caffe/caffe.hpp"

#include <charconv>
#include <iomanip>
#include <numeric>

#include "caffe/layer_role.hpp"
#include "caffe/util/doctor.hpp"
#include "caffe/util/outputs.hpp"
#include "caffe/util/signal_handler.h"
#include "commands/command_table.h"
#include "commands/commands.h"
#include "gpu_processes.h"
#include "main.h"
#include "python_command.h"
#include "training_monitor.h"

DEFINE_string(solver, "", "the solver's prototxt file");
DEFINE_string(model, "", "the net's prototxt file");
DEFINE_string(weights, "", "its weights: files separated by commas");
DEFINE_string(snapshot, "", "a solver state to resume from");
DEFINE_bool(accept_edited_weights, false, "resume even if the state's weights have been changed");
DEFINE_string(metrics, "", "a CSV file to record the curves in");
DEFINE_string(gpu, "", "the GPU to use; the default is the CPU");
DEFINE_int32(rank, 0, "set by train itself, for the processes that it starts on several GPUs");
DEFINE_string(engine, "", "blas or cpu; with a GPU, cuda or cudnn");
DEFINE_string(precision, "", "fp32, bf16 or int8; on a GPU also tf32 (its default) or fp16");
DEFINE_int32(threads, 0, "threads on the CPU; the default is all cores");
DEFINE_bool(deterministic, false, "on a GPU, repeat runs bit for bit");
DEFINE_string(plugin, "", "libraries with layers of your own, as a.so,b.so");
DEFINE_string(phase, "TRAIN", "TRAIN, which is the default, or TEST");
DEFINE_string(shape, "", "the size of one input");
DEFINE_string(draw, "", "where to draw");
DEFINE_int32(level, 0, "the net's level");
DEFINE_string(stage, "", "the net's stages");
DEFINE_int32(iterations, 50, "the batches to run; the default is 50");
DEFINE_string(sigint_effect, "stop", "what Ctrl-C does: stop (the default), snapshot, none");
DEFINE_string(sighup_effect, "snapshot", "what SIGHUP does; the default is snapshot");

namespace {

using caffe::Caffe;
using caffe::Error;
using doppio::Arguments;
using doppio::Command;
using doppio::Flag;
using doppio::IsGiven;
using doppio::Terminal;
using std::string;
using std::vector;

void RequireFlag(const string& value, const string& flag) {
  if (value.empty()) throw Error("this command needs --" + flag + "=FILE");
}

vector<int> Numbers(const string& list, const string& complaint) {
  vector<int> numbers;
  for (const string& word : caffe::SplitList(list)) {
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, numbers.emplace_back()) !=
        std::from_chars_result{end, {}})
      throw Error(complaint);
  }
  return numbers;
}

vector<int> AskedGpus() {
  if (FLAGS_gpu != "all")
    return Numbers(FLAGS_gpu, "--gpu=" + FLAGS_gpu + " is not a GPU's number; write, say, --gpu=0");
  vector<int> gpus(Caffe::DeviceCount());
  std::iota(gpus.begin(), gpus.end(), 0);
  return gpus;
}

// --gpu decides; without it, the solver may. Each rank on a machine takes the next of the GPUs.
void ChooseDevice(const caffe::SolverParameter& solver = {}, int local_rank = 0) {
  vector<int> gpus = AskedGpus();
  if (gpus.empty() && solver.has_solver_mode() &&
      solver.solver_mode() == caffe::SolverParameter::GPU) {
    LOG(INFO) << "The solver says solver_mode: GPU; to train on the CPU, change that to CPU";
    gpus = {solver.device_id() + local_rank};
  }
  if (!gpus.empty()) {
    Caffe::SetDevice(gpus[local_rank % gpus.size()]);
    Caffe::set_mode(Caffe::GPU);
  }
  if (!FLAGS_engine.empty()) Caffe::set_engine(FLAGS_engine);
  if (!FLAGS_precision.empty()) Caffe::set_precision(FLAGS_precision);
  Caffe::set_deterministic(FLAGS_deterministic);
  if (FLAGS_threads != 0) Caffe::set_threads(FLAGS_threads);
  const string choice = Caffe::Describe();
  LOG(INFO) << "Using " << choice;
}

caffe::SolverAction::Enum Effect(const string& name, const string& flag) {
  if (name == "stop") return caffe::SolverAction::STOP;
  if (name == "snapshot") return caffe::SolverAction::SNAPSHOT;
  if (name == "none") return caffe::SolverAction::NONE;
  throw Error("--" + flag + "=" + name + " is not an effect; choose stop, snapshot or none");
}

// This run's command, less the flags that say where it starts from.
string TrainCommand() {
  string command = doppio::ShellWord(gflags::GetArgv0()) + " train";
  vector<Flag> flags = doppio::FindCommand("train").flags;
  flags.push_back({"log_dir"});
  for (const Flag& flag : flags) {
    const string name = flag.name();
    if (!IsGiven(name) || name == "weights" || name == "snapshot" ||
        name == "accept_edited_weights")
      continue;
    const string value = gflags::GetCommandLineFlagInfoOrDie(name.c_str()).current_value;
    command += " --" + name + "=" + doppio::ShellWord(value);
  }
  return command;
}

// Returns whether SIGTERM stopped it.
bool TrainRank(const caffe::Ranks& ranks) {
  const auto on_sigint = Effect(FLAGS_sigint_effect, "sigint_effect");
  const auto on_sighup = Effect(FLAGS_sighup_effect, "sighup_effect");
  if (ranks.rank() > 0) FLAGS_minloglevel = google::GLOG_ERROR;
  caffe::Solver<float> solver(FLAGS_solver, [&](caffe::SolverParameter& param) {
    ChooseDevice(param, ranks.local_rank());
    if (IsGiven("level")) param.mutable_train_state()->set_level(FLAGS_level);
    for (const string& stage : caffe::SplitList(FLAGS_stage))
      param.mutable_train_state()->add_stage(stage);
    if (!FLAGS_snapshot.empty() || !FLAGS_weights.empty()) param.clear_weights();
    if (!FLAGS_weights.empty()) param.add_weights(FLAGS_weights);
    if (FLAGS_accept_edited_weights) param.set_accept_edited_weights(true);
  });
  LOG_IF(INFO, ranks.count() > 1) << "Training on " << ranks.count()
                                  << " ranks, each with the whole batch_size";
  solver.Join(ranks);
  if (!FLAGS_snapshot.empty()) {
    LOG(INFO) << "Resuming from " << FLAGS_snapshot;
    solver.Restore(FLAGS_snapshot.c_str());
  }
  const caffe::SignalHandler signals(on_sigint, on_sighup);
  solver.SetActionFunction(signals.GetActionFunction());
  if (ranks.rank() > 0) {
    solver.Solve();
    return signals.terminated();
  }
  doppio::TrainingMonitor monitor(solver, FLAGS_metrics, TrainCommand());
  solver.SetReportFunction(std::ref(monitor));
  solver.Solve();
  monitor.Conclude();
  monitor.Finish();
  return signals.terminated();
}

int Train(const Arguments& /*none*/) {
  RequireFlag(FLAGS_solver, "solver");
  if (!FLAGS_snapshot.empty() && !FLAGS_weights.empty()) {
    throw Error("give --snapshot to resume training or --weights to fine-tune, but not both");
  }
  doppio::GpuProcesses processes;
  caffe::Ranks ranks;
  if (ranks.count() == 1 && AskedGpus().size() > 1)
    ranks = processes.Start(FLAGS_rank, AskedGpus());
  const bool terminated = TrainRank(ranks);
  return processes.Join() || terminated ? doppio::kTerminated : 0;
}

caffe::shared_ptr<caffe::Net<float>> OpenModel(caffe::Phase phase) {
  RequireFlag(FLAGS_model, "model");
  if (FLAGS_iterations < 1) throw Error("--iterations must be at least 1");
  if (AskedGpus().size() > 1)
    throw Error("only train can use the several GPUs of --gpu=" + FLAGS_gpu + "; choose one");
  ChooseDevice();
  const vector<string> stages = caffe::SplitList(FLAGS_stage);
  return std::make_shared<caffe::Net<float>>(FLAGS_model, phase, FLAGS_level, &stages);
}

void LoadWeights(caffe::Net<float>& net) {
  for (const string& file : caffe::SplitList(FLAGS_weights)) net.CopyTrainedLayersFrom(file);
}

// Goes to the log and to the standard output.
template <class... Parts>
void LogResult(const Parts&... parts) {
  std::ostringstream line;
  (line << ... << parts);
  LOG(INFO) << line.str();
  Terminal::Get().PrintResult(line.str());
}

// Why the outputs are no scores, if they are not. A detector, or a net without outputs, may be
// writing files.
string WhyNothingToScore(const caffe::Net<float>& net) {
  const auto has = [&](caffe::LayerRole role) {
    return std::ranges::any_of(
        net.layers(), [&](const auto& layer) { return caffe::RoleOf(layer->type()) == role; });
  };
  if (net.num_inputs() > 0 && !has(caffe::LayerRole::kDataSource) &&
      !has(caffe::LayerRole::kPython))
    return "it has no data layer, so its inputs are zeros";
  const auto is_number = [](const caffe::Blob<float>* blob) { return blob->count() == 1; };
  if (net.num_outputs() == 0 || has(caffe::LayerRole::kMetric) || has(caffe::LayerRole::kLoss) ||
      has(caffe::LayerRole::kDetections) || std::ranges::any_of(net.output_blobs(), is_number))
    return "";
  return "it has no Accuracy or loss layer in TEST";
}

int Test(const Arguments& /*none*/) {
  const caffe::shared_ptr<caffe::Net<float>> tested = OpenModel(caffe::TEST);
  caffe::Net<float>& net = *tested;
  if (!net.params().empty()) RequireFlag(FLAGS_weights, "weights");
  LoadWeights(net);
  net.WarnOfMissingWeights();
  const string why_not = WhyNothingToScore(net);
  LOG_IF(WARNING, !why_not.empty())
      << FLAGS_model << " has nothing to score: " << why_not
      << ". Give the file that it was trained with, or use caffe classify on images";
  LOG(INFO) << "Running for " << FLAGS_iterations << " iterations.";
  Terminal::Get().Hide({"Batch ", "Loss: "});
  caffe::OutputMeans means(net);
  double loss = 0;
  doppio::ProgressBar bar("Testing", FLAGS_iterations, "batches");
  for (int batch = 0; batch < FLAGS_iterations; bar.Show(++batch)) {
    float batch_loss = 0;
    net.Forward(&batch_loss);
    loss += batch_loss;
    means.Add();
    for (const int output : net.output_blob_indices()) {
      const caffe::Blob<float>& blob = *net.blobs()[output];
      for (int i = 0; i < blob.count(); ++i) {
        LOG(INFO) << "Batch " << batch << ", " << net.blob_names()[output] << " = "
                  << blob.cpu_data()[i];
      }
    }
  }
  LOG(INFO) << "Loss: " << loss / FLAGS_iterations;
  Terminal::Get().Hide({""});
  for (const string& line : means.Lines()) {
    LOG(INFO) << line;
    if (why_not.empty()) Terminal::Get().PrintResult(line);
  }
  return 0;
}

// A fused op's time goes to the first of its layers.
void LogBreakdown(const caffe::Net<float>& net, const caffe::NetTiming& timing) {
  const vector<string>& names = net.layer_names();
  vector<double> forward(names.size()), backward(names.size());
  LogResult("Average time per op, each on its own: ");
  for (const caffe::NetTiming::Op& op : timing.ops) {
    string layers;
    for (const int layer : op.layers) layers += (layers.empty() ? "" : " + ") + names[layer];
    LogResult(std::fixed, std::setprecision(4), std::setw(10), op.time, " ms ",
              op.backward ? "backward  " : "forward   ", std::left, std::setw(28), op.kernel, " ",
              layers);
    if (!op.layers.empty()) (op.backward ? backward : forward)[op.layers[0]] += op.time;
  }
  LOG(INFO) << "Average time per layer: ";
  for (size_t i = 0; i < names.size(); ++i) {
    LOG(INFO) << std::setw(10) << names[i] << "\tforward: " << forward[i] << " ms.";
    LOG(INFO) << std::setw(10) << names[i] << "\tbackward: " << backward[i] << " ms.";
  }
}

caffe::Phase AskedPhase() {
  caffe::Phase phase = caffe::TRAIN;
  if (!caffe::Phase_Parse(FLAGS_phase, &phase))
    throw Error("--phase=" + FLAGS_phase + " is not TRAIN or TEST");
  return phase;
}

// For the commands that print results: the log keeps to warnings and errors.
void PrepareQuietly() {
  RequireFlag(FLAGS_model, "model");
  caffe::LogsSetUp() = false;
  const int level = std::exchange(FLAGS_minloglevel, google::GLOG_WARNING);
  ChooseDevice();
  FLAGS_minloglevel = level;
}

int Classify(const Arguments& inputs) {
  PrepareQuietly();
  if (caffe::SplitList(FLAGS_weights).empty()) RequireFlag("", "weights");
  doppio::Classify(inputs);
  return 0;
}

int Summarize(const Arguments& /*none*/) {
  PrepareQuietly();
  doppio::Summarize(IsGiven("phase") ? AskedPhase() : caffe::TEST);
  return 0;
}

int Time(const Arguments& /*none*/) {
  caffe::shared_ptr<caffe::Net<float>> timed = OpenModel(AskedPhase());
  LoadWeights(*timed);
  if (Caffe::Describe().ends_with("int8")) timed = caffe::QuantizedForTiming(timed);
  caffe::Net<float>& net = *timed;
  Terminal::Get().Hide({"*** "});
  LOG(INFO) << "*** Benchmark begins ***";
  LOG(INFO) << "Testing for " << FLAGS_iterations << " iterations.";
  const caffe::NetTiming timing = caffe::TimeNet(net, FLAGS_iterations);
  Terminal::Get().Hide({""});
  for (int i = 0; i < FLAGS_iterations; ++i) {
    LOG(INFO) << "Iteration: " << i + 1
              << " forward-backward time: " << timing.forward[i] + timing.backward[i] << " ms.";
  }
  LogBreakdown(net, timing);
  const double forward = std::accumulate(timing.forward.begin(), timing.forward.end(), 0.0);
  const double backward = std::accumulate(timing.backward.begin(), timing.backward.end(), 0.0);
  LogResult("Average Forward pass: ", forward / FLAGS_iterations, " ms.");
  LogResult("Average Backward pass: ", backward / FLAGS_iterations, " ms.");
  LogResult("Average Forward-Backward: ", (forward + backward) / FLAGS_iterations, " ms.");
  LOG(INFO) << "Total Time: " << forward + backward << " ms.";
  LOG(INFO) << "*** Benchmark ends ***";
  return 0;
}

int QueryDevices(const Arguments& /*none*/) {
  if (FLAGS_gpu.empty()) FLAGS_gpu = "all";
  Terminal::Get().Hide({""});
  LOG(INFO) << "Querying GPUs " << FLAGS_gpu;
  for (const int gpu : AskedGpus()) {
    Caffe::SetDevice(gpu);
    for (const string& line : caffe::DescribeGpu()) LogResult(line);
  }
  return 0;
}

int Doctor(const Arguments& /*none*/) {
  FLAGS_minloglevel = google::GLOG_WARNING;
  if (FLAGS_threads != 0) Caffe::set_threads(FLAGS_threads);
  for (const int gpu : AskedGpus()) Caffe::SetDevice(gpu);
  if (!caffe::Doctor(std::cout)) throw Error("the doctor found a problem; see above");
  return 0;
}

// A command's own flags, and then those of all that run a net.
vector<Flag> WithNetFlags(vector<Flag> flags) {
  flags.insert(flags.end(), {{"engine=NAME"},
                             {"precision=NAME"},
                             {"threads=N"},
                             {"deterministic"},
                             {"stage=A,B"},
                             {"level=N"},
                             {"plugin=FILES"}});
  return flags;
}

int Run(doppio::CommandLine& line) {
  const Command* command = doppio::ChooseCommand(line);
  if (command == nullptr) return 0;
  if (command->run == nullptr) return doppio::RunInPython(command->name, {"--help"});
  for (const string& plugin : caffe::SplitList(FLAGS_plugin)) caffe::LoadPlugin(plugin);
  return command->run(line.arguments);
}

}  // namespace

const vector<Command>& doppio::Commands() {
  static const vector<Command> kCommands{
      {.name = "train",
       .summary = "Trains or fine-tunes a net",
       .usage = "--solver=FILE [FLAGS]",
       .example = "--solver=solver.prototxt --gpu=0 --metrics=metrics.csv",
       .flags = WithNetFlags({{"solver=FILE"},
                              {"weights=FILES", "weights to start from, separated by commas"},
                              {"snapshot=FILE"},
                              {"accept_edited_weights"},
                              {"metrics=FILE"},
                              {"sigint_effect=WHAT"},
                              {"sighup_effect=WHAT"},
                              {"gpu=N", "the GPU to use; or several, as 0,1; or all"}}),
       .run = Train},
      {.name = "test",
       .summary = "Scores a net on the data of its TEST phase",
       .usage = "--model=FILE --weights=FILES [FLAGS]",
       .example = "--model=train_test.prototxt --weights=net.caffemodel --iterations=100",
       .flags = WithNetFlags({{"model=FILE"}, {"weights=FILES"}, {"iterations=N"}, {"gpu=N"}}),
       .run = Test},
      {.name = "classify",
       .summary = "Finds the classes, boxes or masks of images and videos",
       .usage = "--model=FILE --weights=FILES [FLAGS] INPUT...",
       .example = "--model=deploy.prototxt --weights=net.caffemodel photos/ clip.mp4",
       .flags = WithNetFlags({{"model=FILE", "the net's deploy or training file"},
                              {"weights=FILES"},
                              {"format=NAME"},
                              {"top=N"},
                              {"threshold=SCORE"},
                              {"draw=FOLDER", "where to draw each image's boxes or mask"},
                              {"labels=FILE"},
                              {"blob=NAME"},
                              {"mean=B,G,R"},
                              {"scale=FACTOR"},
                              {"rgb"},
                              {"shape=C,H,W"},
                              {"gpu=N"}}),
       .run = ::Classify,
       .inputs = "an image, a folder of them, a video, or frames such as shot/%04d.png"},
      {.name = "evaluate", .summary = "Scores a model on a labelled folder"},
      {.name = "init", .summary = "Writes a net and a solver that fine-tune a pretrained model"},
      {.name = "zoo", .summary = "Lists or fetches pretrained models"},
      {.name = "plot", .summary = "Draws the curves of training"},
      {.name = "summary",
       .summary = "Lists a net's shapes, parameters and work",
       .usage = "--model=FILE [FLAGS]",
       .example = "--model=deploy.prototxt --plan --draw=net.svg",
       .flags = WithNetFlags({{"model=FILE"},
                              {"weights=FILES"},
                              {"plan"},
                              {"draw=FILE", "an .svg file to draw the net in"},
                              {"phase=NAME", "TEST, which is the default, or TRAIN"},
                              {"shape=C,H,W"},
                              {"gpu=N"}}),
       .run = ::Summarize},
      {.name = "time",
       .summary = "Times a net's passes, and each of their kernels",
       .usage = "--model=FILE [FLAGS]",
       .example = "--model=deploy.prototxt --phase=TEST --gpu=0",
       .flags = WithNetFlags(
           {{"model=FILE"}, {"weights=FILES"}, {"iterations=N"}, {"phase=NAME"}, {"gpu=N"}}),
       .run = Time},
      {.name = "quantize", .summary = "Writes a model that runs in int8"},
      {.name = "export", .summary = "Writes a net and its weights as ONNX"},
      {.name = "import", .summary = "Writes an ONNX model as a net and its weights"},
      {.name = "doctor",
       .summary = "Checks this build on this machine, and times its engines",
       .usage = "[FLAGS]",
       .example = "--gpu=0",
       .flags = {{"gpu=N", "fail unless this GPU can be used"}, {"threads=N"}},
       .run = ::Doctor},
      {.name = "device_query",
       .summary = "Shows the properties of GPUs",
       .usage = "[FLAGS]",
       .example = "--gpu=0",
       .flags = {{"gpu=N", "a GPU, or several as 0,1; the default is all"}},
       .run = QueryDevices},
  };
  return kCommands;
}

caffe::DeployOptions doppio::DeployOptionsOfFlags() {
  caffe::DeployOptions options;
  if (FLAGS_level != 0) options.state.set_level(FLAGS_level);
  for (const string& stage : caffe::SplitList(FLAGS_stage)) options.state.add_stage(stage);
  options.shape =
      Numbers(FLAGS_shape, "--shape=" + FLAGS_shape + " is not sizes; write, say, 3,224,224");
  return options;
}

int main(int argc, char** argv) {
  for (const Command& command : doppio::Commands()) {
    if (argc > 1 && command.name == argv[1] && command.run == nullptr)
      return doppio::RunInPython(argv[1], {argv + 2, argv + argc});
  }
  return doppio::RunProgram(argc, argv, Run);
}
