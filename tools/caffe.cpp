// The caffe program: Caffe's own commands, and the way to the others.
#include "caffe/caffe.hpp"

#include <charconv>
#include <iomanip>
#include <map>
#include <numeric>
#include <set>

#include "caffe/util/doctor.hpp"
#include "caffe/util/outputs.hpp"
#include "caffe/util/signal_handler.h"
#include "commands/commands.h"
#include "gpu_processes.h"
#include "main.h"
#include "python_command.h"
#include "training_monitor.h"

DEFINE_string(solver, "", "The solver's prototxt file, for train.");
DEFINE_string(model, "", "The net's prototxt file.");
DEFINE_string(weights, "", "Weights to start from or to use: files separated by commas.");
DEFINE_string(snapshot, "", "A solver state to resume training from.");
DEFINE_bool(accept_edited_weights, false, "Resume even if the state's weights have been changed.");
DEFINE_string(metrics, "", "A CSV file for train to record its curves in.");
DEFINE_string(gpu, "", "The GPU's number. To train, several separated by commas, or \"all\".");
DEFINE_int32(rank, 0, "Set by train itself, for the processes that it starts on several GPUs.");
DEFINE_string(engine, "", "auto, blas or cpu; with a GPU, auto, cuda or cudnn.");
DEFINE_string(precision, "",
              "fp32; with a GPU also tf32, which is the default there, bf16 or fp16.");
DEFINE_int32(threads, 0, "Threads on the CPU. The default is $OMP_NUM_THREADS, else all cores.");
DEFINE_bool(deterministic, false, "On a GPU, repeat runs bit for bit, at some cost in speed.");
DEFINE_string(plugin, "", "Shared libraries with layers of your own, separated by commas.");
DEFINE_string(phase, "TRAIN",
              "TRAIN or TEST, for time; and for summary, where the default is TEST.");
DEFINE_string(shape, "", "For summary and classify: the size of one input, as C,H,W.");
DEFINE_string(draw, "", "For summary, an .svg file. For classify, a folder for marked images.");
DEFINE_int32(level, 0, "The net's level.");
DEFINE_string(stage, "", "The net's stages, separated by commas.");
DEFINE_int32(iterations, 50, "Passes to run, for test and time.");
DEFINE_string(sigint_effect, "stop", "What SIGINT does to training: stop, snapshot or none.");
DEFINE_string(sighup_effect, "snapshot", "What SIGHUP does to training: stop, snapshot or none.");

namespace {

using caffe::Caffe;
using caffe::Error;
using std::string;
using std::vector;

constexpr const char* kUsage =
    "usage: caffe <command> <flags>\n\n"
    "  train          train or fine-tune a net: --solver [--weights | --snapshot] [--metrics]\n"
    "  test           score a net: --model --weights [--iterations]\n"
    "  time           time a net's passes: --model [--iterations] [--phase]\n"
    "  device_query   show a GPU's properties: --gpu\n"
    "  doctor         check this build on this machine, and time its engines: [--gpu]\n"
    "  classify       find the classes, boxes or masks of images: --model --weights IMAGES\n"
    "  evaluate       score a model on a labelled folder: --model --weights DATA\n"
    "  summary        list a net's shapes, parameters and work: --model [--plan] [--draw]\n"
    "  export         write a net as ONNX: --model --weights --output\n"
    "  import         write an ONNX model as a net: MODEL.onnx --output\n"
    "  zoo            fetch a pretrained model: list | get NAME\n"
    "  init           write a net and a solver that fine-tune one: --data [--from]\n"
    "  plot           draw the curves of training: METRICS.csv | LOG";

// These are modules of python/caffe/commands, and parse their own flags.
bool IsInPython(const string& command) {
  return std::set<string>{"evaluate", "export", "import", "init", "plot", "zoo"}.contains(command);
}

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

// Returns whether SIGTERM stopped it.
bool TrainRank(const caffe::Ranks& ranks) {
  const auto on_sigint = Effect(FLAGS_sigint_effect, "sigint_effect");
  const auto on_sighup = Effect(FLAGS_sighup_effect, "sighup_effect");
  if (ranks.rank() > 0) FLAGS_minloglevel = google::GLOG_ERROR;
  caffe::Solver<float> solver(FLAGS_solver, [&](caffe::SolverParameter& param) {
    ChooseDevice(param, ranks.local_rank());
    if (!gflags::GetCommandLineFlagInfoOrDie("level").is_default)
      param.mutable_train_state()->set_level(FLAGS_level);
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
  std::optional<doppio::TrainingMonitor> monitor;
  if (ranks.rank() == 0) solver.SetReportFunction(std::ref(monitor.emplace(solver, FLAGS_metrics)));
  solver.Solve();
  if (monitor) monitor->Finish();
  return signals.terminated();
}

int Train() {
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

caffe::Net<float> OpenModel(caffe::Phase phase) {
  RequireFlag(FLAGS_model, "model");
  if (FLAGS_iterations < 1) throw Error("--iterations must be at least 1");
  if (AskedGpus().size() > 1)
    throw Error("only train can use the several GPUs of --gpu=" + FLAGS_gpu + "; choose one");
  ChooseDevice();
  const vector<string> stages = caffe::SplitList(FLAGS_stage);
  return {FLAGS_model, phase, FLAGS_level, &stages};
}

void Test() {
  RequireFlag(FLAGS_weights, "weights");
  caffe::Net<float> net = OpenModel(caffe::TEST);
  for (const string& file : caffe::SplitList(FLAGS_weights)) net.CopyTrainedLayersFrom(file);
  net.WarnOfMissingWeights();
  LOG(INFO) << "Running for " << FLAGS_iterations << " iterations.";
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
  for (const string& line : means.Lines()) LOG(INFO) << line;
}

// A fused op's time goes to the first of its layers.
void LogBreakdown(const caffe::Net<float>& net, const caffe::NetTiming& timing) {
  const vector<string>& names = net.layer_names();
  vector<double> forward(names.size()), backward(names.size());
  LOG(INFO) << "Average time per op, each on its own: ";
  for (const caffe::NetTiming::Op& op : timing.ops) {
    string layers;
    for (const int layer : op.layers) layers += (layers.empty() ? "" : " + ") + names[layer];
    LOG(INFO) << std::fixed << std::setprecision(4) << std::setw(10) << op.time << " ms "
              << (op.backward ? "backward  " : "forward   ") << std::left << std::setw(28)
              << op.kernel << " " << layers;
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
  FLAGS_minloglevel = std::max(FLAGS_minloglevel, 1);
  ChooseDevice();
}

void Classify(const vector<string>& files_and_folders) {
  PrepareQuietly();
  if (caffe::SplitList(FLAGS_weights).empty()) RequireFlag("", "weights");
  doppio::Classify(files_and_folders);
}

void Summarize() {
  PrepareQuietly();
  doppio::Summarize(gflags::GetCommandLineFlagInfoOrDie("phase").is_default ? caffe::TEST
                                                                            : AskedPhase());
}

void Time() {
  caffe::Net<float> net = OpenModel(AskedPhase());
  LOG(INFO) << "*** Benchmark begins ***";
  LOG(INFO) << "Testing for " << FLAGS_iterations << " iterations.";
  const caffe::NetTiming timing = caffe::TimeNet(net, FLAGS_iterations);
  for (int i = 0; i < FLAGS_iterations; ++i) {
    LOG(INFO) << "Iteration: " << i + 1
              << " forward-backward time: " << timing.forward[i] + timing.backward[i] << " ms.";
  }
  LogBreakdown(net, timing);
  const double forward = std::accumulate(timing.forward.begin(), timing.forward.end(), 0.0);
  const double backward = std::accumulate(timing.backward.begin(), timing.backward.end(), 0.0);
  LOG(INFO) << "Average Forward pass: " << forward / FLAGS_iterations << " ms.";
  LOG(INFO) << "Average Backward pass: " << backward / FLAGS_iterations << " ms.";
  LOG(INFO) << "Average Forward-Backward: " << (forward + backward) / FLAGS_iterations << " ms.";
  LOG(INFO) << "Total Time: " << forward + backward << " ms.";
  LOG(INFO) << "*** Benchmark ends ***";
}

void QueryDevices() {
  if (FLAGS_gpu.empty()) FLAGS_gpu = "all";
  LOG(INFO) << "Querying GPUs " << FLAGS_gpu;
  for (const int gpu : AskedGpus()) {
    Caffe::SetDevice(gpu);
    Caffe::DeviceQuery();
  }
}

void Doctor() {
  FLAGS_minloglevel = google::GLOG_WARNING;
  if (FLAGS_threads != 0) Caffe::set_threads(FLAGS_threads);
  for (const int gpu : AskedGpus()) Caffe::SetDevice(gpu);
  if (!caffe::Doctor(std::cout)) throw Error("the doctor found a problem; see above");
}

int Run(const doppio::Arguments& arguments) {
  if (arguments.empty()) {
    doppio::PrintHelp();
    return 0;
  }
  const std::map<string, void (*)()> commands{{"test", Test},
                                              {"time", Time},
                                              {"device_query", QueryDevices},
                                              {"doctor", Doctor},
                                              {"summary", Summarize}};
  if (IsInPython(arguments[0])) throw Error("write the command before its flags");
  const bool classifies = arguments[0] == "classify";  // It alone takes more words.
  const bool trains = arguments[0] == "train";         // It alone has a status of its own.
  if (!commands.contains(arguments[0]) && !classifies && !trains)
    throw Error("there is no command \"" + arguments[0] + "\"\n" + kUsage);
  if (arguments.size() > 1 && !classifies)
    throw Error("\"" + arguments[1] + "\" is not a flag; write flags as --name=value");
  for (const string& plugin : caffe::SplitList(FLAGS_plugin)) caffe::LoadPlugin(plugin);
  if (trains) return Train();
  classifies ? Classify({arguments.begin() + 1, arguments.end()}) : commands.at(arguments[0])();
  return 0;
}

}  // namespace

caffe::DeployOptions doppio::DeployOptionsOfFlags() {
  caffe::DeployOptions options;
  if (FLAGS_level != 0) options.state.set_level(FLAGS_level);
  for (const string& stage : caffe::SplitList(FLAGS_stage)) options.state.add_stage(stage);
  options.shape =
      Numbers(FLAGS_shape, "--shape=" + FLAGS_shape + " is not sizes; write, say, 3,224,224");
  return options;
}

int main(int argc, char** argv) {
  if (argc < 2 || !IsInPython(argv[1])) return doppio::Main(argc, argv, kUsage, Run);
  return doppio::RunInPython(argv[1], {argv + 2, argv + argc});
}
