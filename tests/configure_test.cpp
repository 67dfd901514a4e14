// What the build says of each toolkit, on mocks: a script for nvcc, and a tiny library for cuDNN.
#include <gmock/gmock.h>

#include "core/error.h"
#include "scratch.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

void SaveScript(const std::string& path, const std::string& body) {
  Save(path, "#!/bin/sh\n" + body);
  fs::permissions(path, fs::perms::owner_all);
}

// It refuses the compiler g++-new in nvcc's words.
void MockCuda(const std::string& folder, const std::string& version, const std::string& gpus) {
  SaveScript(folder + "/bin/nvcc", Str(R"(case "$*" in
    --version) echo "Cuda compilation tools, release )",
                                       version, R"(, V0" ;;
    --list-gpu-code) printf 'sm_%s\n' )",
                                       gpus, R"( ;;
    *g++-new*) echo "host_config.h:137:2: error: #error -- unsupported GNU version! gcc versions" \
      "later than 14 are not supported! The nvcc flag '-allow-unsupported-compiler'" >&2; exit 1 ;;
    esac)"));
  for (const std::string file : {"include/cublasLt.h", "lib/libcudart_static.a"})
    Save(Str(folder, "/", file), "");
  Save(Str(folder, "/lib/libcublasLt.so.", version.substr(0, 2)), "");
}

// Laid out as a pip wheel is. The library's versions are cuDNN's own numbers.
void MockCudnn(const std::string& folder, int major, int minor, int library, int cuda) {
  Save(Str(folder, "/include/", major < 8 ? "cudnn.h" : "cudnn_version.h"),
       Str("#define CUDNN_MAJOR ", major, "\n#define CUDNN_MINOR ", minor,
           "\n#define CUDNN_PATCHLEVEL 0\n"));
  if (library == 0) return;
  Save(folder + "/lib/c.c", Str("long cudnnGetVersion() { return ", library,
                                "; } long cudnnGetCudartVersion() { return ", cuda, "; }"));
  ASSERT_EQ(
      Shell(Str("cd ", folder, "/lib && cc -shared -o libcudnn.so.9 -Wl,-soname,libcudnn.so.9 c.c"))
          .status,
      0);
}

class ConfigureTest : public ScratchTest {
 protected:
  // A project that stops short of using nvcc, with the real Makefile and checks.
  void SetUp() override {
    const fs::path source = fs::current_path();
    ScratchTest::SetUp();
    for (const char* name : {"cmake", "Makefile"}) fs::create_symlink(source / name, name);
    Save("CMakeLists.txt", R"(cmake_minimum_required(VERSION 3.22)
        project(Mock LANGUAGES C CXX)
        foreach(part Flags Cuda Libraries)
          include(cmake/${part}.cmake)
        endforeach()
        message(STATUS "nvcc gets ${nvcc_flags}.")
        print_summary())");
    MockCuda("cuda11", "11.8", "35 50 90");
    MockCuda("cuda12", "12.0", "50 52 60 61 70 75 80 86 89 90");
    MockCuda("cuda13", "13.0", "75 80 86 89 90 100 120 110");
    SetGpus("");
  }

  static void SetGpus(const std::string& capabilities) {
    SaveScript("bin/nvidia-smi",
               capabilities.empty() ? "exit 9" : "printf '%s\\n' " + capabilities);
  }

  // One build folder serves every call, as when a user tries again.
  static Outcome Configure(const std::string& options) {
    return Shell(
        "cmake -S . -B build -DCPU_ONLY= -DCUDA_DIR=cuda13 -DCUDA_ARCH= -DCUDAHOSTCXX= "
        "-DUSE_CUDNN=0 -DCUDNN_ROOT= -DPROTOC= " +
            options,
        Bin());
  }
  static Outcome Make(const std::string& settings) {
    return Shell("env -i PATH=\"$PATH\" make configure INSTALL_PACKAGES=0 " + settings, Bin());
  }

  struct Refusal {
    const char *options, *found, *needed, *fix;
  };
  static void ExpectRefusals(std::initializer_list<Refusal> refusals) {
    for (const auto& [options, found, needed, fix] : refusals) {
      const Outcome outcome = Configure(options);
      EXPECT_EQ(outcome.status, 1) << options;
      EXPECT_THAT(outcome.output, ContainsPattern(Str("Found: .*", found, ".*\n.*Needed: .*",
                                                      needed, ".*\n.*Fix: [^]*", fix)));
      EXPECT_EQ(outcome.output.find("CMake Error"), outcome.output.rfind("CMake Error")) << options;
    }
  }

 private:
  static std::string Bin() { return fs::absolute("bin").string(); }
};

TEST_F(ConfigureTest, ExplainsAToolkitThatWillNotDo) {
  MockCuda("bare", "12.4", "80");
  fs::remove("bare/include/cublasLt.h");
  ExpectRefusals({
      {"-DCPU_ONLY=1 -DUSE_CUDNN=1", "both CPU_ONLY=1 and USE_CUDNN=1", "one of", "USE_CUDNN=0"},
      {"-DCUDA_DIR=nowhere", "no bin/nvcc in .*/nowhere", "12 or 13", "pip install"},
      {"-DCUDA_DIR=cuda11", "CUDA 11.8", "12 or 13", "set CUDA_DIR"},
      {"-DCUDA_DIR=bare", "without cuBLAS", "cublasLt.h", "apt install libcublas-dev-12-4"},
      {"-DCUDAHOSTCXX=g++-new", "refuses g...new: unsupported GNU version.*supported!", "compiler",
       "CUDAHOSTCXX=g...14"},
      {"-DCUDA_ARCH=61", "\"61\"", "13.0 knows .*on: 75 80 86 89 90 100 110 120", "CUDA_ARCH=auto"},
      {"-DCUDA_ARCH='80 sm_20'", "\"sm_20\"", "runs on: 75", "CUDA_ARCH=auto"},
      {"-DCUDA_ARCH=86a", "\"86a\"", "runs on: 75", "CUDA_ARCH=auto"},
      {"-DCUDA_ARCH=Kepler", "\"kepler\"", "runs on: 75", "CUDA_ARCH=auto"},
      {"-DCUDA_ARCH=120 -DCUDA_DIR=cuda12", "\"120\"", "12.0 knows .*on: 80 86 89 90", "CUDA_DIR"},
  });
  SetGpus("6.1");
  ExpectRefusals({{"", "compute capability 6.1", "runs on: 75", "CPU_ONLY=1"}});
}

TEST_F(ConfigureTest, ExplainsACudnnThatWillNotDo) {
  MockCudnn("v5", 5, 1, 0, 0);
  MockCudnn("v8", 8, 9, 8900, 12020);
  MockCudnn("v90", 9, 0, 0, 0);
  MockCudnn("header", 9, 1, 0, 0);
  MockCudnn("for12", 9, 1, 90100, 12040);
  MockCudnn("mixed", 9, 12, 91000, 13000);
  MockCudnn("stale", 9, 12, 8907, 13000);
  MockCudnn("broken", 9, 1, 0, 0);
  Save("broken/lib/libcudnn.so.9",
       "\x7f"
       "ELF");
  constexpr const char* kFix = "USE_CUDNN=0[^]*pip install .*nvidia-cudnn-cu13";
  ExpectRefusals({
      {"-DUSE_CUDNN=1 -DCUDNN_ROOT=bin", "no cudnn.h in CUDNN_ROOT", "cuDNN 9 for CUDA 13", kFix},
      {"-DUSE_CUDNN=1 -DCUDNN_ROOT=v5", "cuDNN 5.1.0 in", "cuDNN 9", kFix},
      {"-DUSE_CUDNN= -DCUDNN_ROOT=v8", "cuDNN 8.9.0 in", "cuDNN 9", kFix},
      {"-DUSE_CUDNN=1 -DCUDNN_ROOT=v90", "cuDNN 9.0.0 in", "cuDNN 9.1 or a later", kFix},
      {"-DUSE_CUDNN=1 -DCUDNN_ROOT=header", "but not its library", "same cuDNN", kFix},
      {"-DUSE_CUDNN=1 -DCUDNN_ROOT=for12", "9.1.0 for CUDA 12", "for CUDA 13", kFix},
      {"-DUSE_CUDNN=1 -DCUDNN_ROOT=mixed", "cuDNN 9.12.0, but .* cuDNN 9.10.0", "same", kFix},
      {"-DUSE_CUDNN=1 -DCUDNN_ROOT=stale", "cuDNN 9.12.0, but .* cuDNN 8.9.7", "same", kFix},
      {"-DUSE_CUDNN=1 -DCUDNN_ROOT=broken", "does not load", "a whole cuDNN", kFix},
      {"-DUSE_CUDNN=1 -DCMAKE_IGNORE_PATH=\"$(echo /usr/include /usr/include/*-linux-gnu "
       "/usr/local/include | tr ' ' ';')\"",
       "no cudnn.h beside CUDA", "cuDNN 9", kFix},
  });
}

TEST_F(ConfigureTest, ExplainsALibraryThatWillNotDo) {
  SaveScript("old-protoc", "echo libprotoc 3.6.1");
  Save("old-glog/glog-config.cmake", "");
  Save("old-glog/glog-config-version.cmake", "set(PACKAGE_VERSION 0.4.0)");
  ExpectRefusals({
      {"-DPROTOC=$PWD/old-protoc", "protoc 3.6.1 at", "the protoc of Protobuf [0-9]", "PROTOC="},
      {"-DPROTOC=$PWD/none", "no protoc", "the protoc of", "apt install .*protobuf-compiler"},
      {"-DUSE_LMDB=1 -DCMAKE_FIND_ROOT_PATH=$PWD/bin -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY "
       "-DCPU_ONLY=1",
       "no LMDB", "USE_LMDB is on",
       "apt install liblmdb-dev\n.*dnf install lmdb-devel\n.*brew install lmdb\n.*conda-forge "
       "lmdb\n.*vcpkg install lmdb"},
      {"-DCPU_ONLY=1 -Dglog_DIR=$PWD/old-glog -DCMAKE_DISABLE_FIND_PACKAGE_ZLIB=1",
       "glog 0.4.0, no zlib", "glog 0.6, zlib 1.2, or later", "dnf install glog-devel zlib-devel"},
  });
  EXPECT_THAT(Make("CXX=no-such-compiler").output, HasSubstr("dnf install cmake gcc-c++"));
}

TEST_F(ConfigureTest, ReadsEveryFormOfCudaArch) {
  const std::tuple<const char*, const char*, const char*> kCases[] = {
      // Asked, present, chosen.
      {"", "", "75-virtual 80-virtual 90a"},
      {"auto", "8.6 9.0 8.6", "86 90a"},
      {"Auto", "7.0 8.7 12.1", "86-virtual 120-virtual"},
      {"all", "", "75 80 86 89 90a 100 110 120 120-virtual"},
      {"90", "8.6", "90a"},
      {"8.6, SM_90;compute_75", "", "86 90a 75-virtual"},
      {"8.9+PTX 120-real 100f", "", "89 89-virtual 120 100f"},
      {"-gencode arch=compute_61,code=sm_61 -gencode=arch=compute_80,code=[sm_80,compute_80]", "",
       "80 80-virtual"},
      {"-gencode arch=compute_20,code=sm_21", "8.9", "89"},
  };
  for (const auto& [asked, present, chosen] : kCases) {
    SetGpus(present);
    EXPECT_THAT(Configure(Str("'-DCUDA_ARCH=", asked, "'")).output,
                HasSubstr(Str("CUDA_ARCH    ", chosen, "  (")));
  }
  EXPECT_THAT(
      Configure("-DCUDA_ARCH=7.5+PTX").output,
      HasSubstr(";-gencode=arch=compute_75,code=sm_75;-gencode=arch=compute_75,code=compute_75."));
}

TEST_F(ConfigureTest, ChoosesAmongVersionsSideBySide) {
  MockCuda("wheels/nvidia/cu13", "13.1", "80 90");
  MockCudnn("wheels/nvidia/cudnn", 9, 19, 91900, 13000);
  MockCudnn("cuda12", 9, 1, 90100, 12040);
  EXPECT_THAT(Configure("-DCUDA_DIR=cuda12 -DUSE_CUDNN=").output,
              ContainsPattern("CUDA 12.0 at[^]*cuDNN 9.1.0 at .*/cuda12/lib/libcudnn.so.9"));
  EXPECT_THAT(Configure("-DCUDA_DIR=wheels -DCUDNN_ROOT=wheels -DUSE_CUDNN=").output,
              ContainsPattern("CUDA 13.1 at[^]*cuDNN 9.19.0 at .*/nvidia/cudnn/lib/libcudnn.so.9"));
}

TEST_F(ConfigureTest, TakesCaffesMakefileConfig) {
  Save("Makefile.config",
       "USE_CUDNN := 0\r\nCUDA_DIR := cuda12  # Ours.\r\n"
       "CUDA_ARCH := -gencode arch=compute_20,code=sm_20 \\\r\n"
       "\t\t-gencode arch=compute_61,code=sm_61 \\\r\n"
       "\t\t-gencode arch=compute_86,code=\\\"sm_86,compute_86\\\"\r\n"
       "BLAS := atlas\r\nPYTHON_INCLUDE := /usr/include/python2.7\r\nUSE_LMBD := 0\r\n"
       "INCLUDE_DIRS := $(PYTHON_INCLUDE) /usr/local/include\r\n"
       "DEBUG := 1\r\nBUILD_DIR := out  # Not build.\r\nTEST_GPUID := 0\r\nQ ?= @\r\n");
  EXPECT_THAT(
      Make("").output,
      AllOf(HasSubstr("BLAS is ignored: Doppio uses OpenBLAS"), HasSubstr("Q is ignored"),
            HasSubstr("USE_LMBD is ignored: there is no such setting"),
            Not(ContainsPattern("(DIR|DEBUG|ARCH) is ignored")), HasSubstr("dropped sm_20 sm_61;"),
            HasSubstr("CUDA_ARCH    86 86-virtual  ("), ContainsPattern("Debug, .*/out\n")));
  EXPECT_EQ(Make("").output, "");
  EXPECT_THAT(Make("CUDA_DIR=cuda13 DEBUG=0").output,
              AllOf(HasSubstr("found CUDA 13.0"), Not(HasSubstr("Debug"))));
}

}  // namespace
}  // namespace doppio
