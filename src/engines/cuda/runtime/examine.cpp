#include "engines/cuda/runtime/examine.h"

#include <cublasLt.h>

#include "core/os.h"
#include "engines/cuda/runtime/gpu.h"

#ifdef DOPPIO_CUDNN
#include <cudnn.h>
#endif

namespace doppio::cuda {
namespace {

Finding Cudnn() {
#ifdef DOPPIO_CUDNN
  Finding finding = LibraryFinding("cuDNN", CUDNN_VERSION, cudnnGetVersion(),
                                   cudnnGetErrorString(CUDNN_STATUS_SUCCESS));
  if (const size_t cuda = cudnnGetCudartVersion() / 1000; cuda != CUDART_VERSION / 1000) {
    finding.problem =
        Str("the cuDNN that was loaded is for CUDA ", cuda, ", but this build is for CUDA ",
            CUDART_VERSION / 1000,
            "; take its folder off LD_LIBRARY_PATH, or set CUDNN_ROOT and build again");
  }
  return finding;
#else
  return {"cuDNN", "not in this build"};
#endif
}

Finding Describe(int index, std::vector<int>& usable) {
  const cudaDeviceProp p = PropertiesOf(index);
  Finding finding{Str("GPU ", index),
                  Str(p.name, ", compute capability ", p.major, ".", p.minor, ", ",
                      ByteSize(static_cast<double>(p.totalGlobalMem)), "; ")};
  try {
    const DeviceInfo& code = Gpu::Get(index).info();
    finding.text += Str("the build has code for it (", code.version, code.wgmma ? "a" : "", ")");
    if (p.major == 9 && !code.wgmma) finding.text += ", but CUDA_ARCH=90 would be faster";
    usable.push_back(index);
  } catch (const caffe::Error& error) {
    finding.text += "this build cannot use it";
    finding.problem = error.what();
  }
  return finding;
}

}  // namespace

GpuFindings Examine() {
  int driver = 0, runtime = 0, count = 0;
  Check(cudaDriverGetVersion(&driver), "find the driver's version");
  // It is linked in, but without a driver it does not answer.
  if (cudaRuntimeGetVersion(&runtime) != cudaSuccess) runtime = CUDART_VERSION;
  GpuFindings found;
  found.lines = {
      {"Driver", driver == 0 ? "none" : "serves CUDA up to " + VersionName(driver)},
      {"CUDA", Str("built against ", VersionName(CUDART_VERSION), ", loaded ", VersionName(runtime),
                   " from ", LibraryOf(cudaGetErrorName(cudaSuccess)))},
      LibraryFinding("cuBLAS", CUBLAS_VER_MAJOR * 10000 + CUBLAS_VER_MINOR * 100 + CUBLAS_VER_PATCH,
                     cublasLtGetVersion(), cublasLtGetStatusName(CUBLAS_STATUS_SUCCESS)),
      Cudnn()};
  try {
    count = GpuCount();
  } catch (const caffe::Error& error) {
    // A machine may well have no GPU.
    const bool is_absent = driver == 0 || cudaGetDeviceCount(&count) == cudaErrorNoDevice;
    found.lines.push_back(is_absent ? Finding{"GPU", error.what()}
                                    : Finding{"GPU", "none can be used", error.what()});
    return found;
  }
  found.lines[0].text += ", from " + LibraryOf(DriverAddress("cuInit"));
  for (int index = 0; index < count; ++index) found.lines.push_back(Describe(index, found.usable));
  return found;
}

}  // namespace doppio::cuda
