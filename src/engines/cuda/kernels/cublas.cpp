// Products through cuBLASLt.
#include <cublasLt.h>

#include <map>

#include "core/error.h"
#include "engines/cuda/kernels.h"
#include "engines/plain/backend.h"
#include "ops/matmul.h"

namespace doppio::cuda {
namespace {

void Check(cublasStatus_t status, const char* action) {
  Require(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed to ", action, ": ",
          cublasLtGetStatusString(status));
}

cublasLtHandle_t Handle() {
  static std::mutex mutex;
  static auto& handles = *new std::map<const Gpu*, cublasLtHandle_t>;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[&Gpu::Current()];
  if (handle == nullptr) Check(cublasLtCreate(&handle), "start");
  return handle;
}

cudaDataType TypeOf(DType type) {
  if (type == DType::kBfloat16) return CUDA_R_16BF;
  return type == DType::kHalf ? CUDA_R_16F : CUDA_R_32F;
}

// cuBLAS is column-major, so it is asked for c^T = b^T * a^T.
class Product {
 public:
  Product(const GemmProblem& p, DType operands, DType result, bool tf32) {
    Check(cublasLtMatmulDescInit(
              &product_, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
          kDescribe);
    for (const auto& [name, transposed] :
         {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, p.b.transposed),
          std::pair(CUBLASLT_MATMUL_DESC_TRANSB, p.a.transposed)}) {
      const cublasOperation_t operation = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
      Check(cublasLtMatmulDescSetAttribute(&product_, name, &operation, sizeof(operation)),
            kDescribe);
    }
    Describe(a_, p.a, p.m, p.k, operands, p.batch);
    Describe(b_, p.b, p.k, p.n, operands, p.batch);
    Describe(c_, p.c, p.m, p.n, result, p.batch);
  }

  // Takes the algorithm of this rank, or the last if there are fewer. False if there is none.
  bool Choose(int rank, uint32_t alignment, uint64_t most_workspace) {
    cublasLtMatmulPreferenceOpaque_t preference;
    Check(cublasLtMatmulPreferenceInit(&preference), kDescribe);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      Check(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof(value)),
            kDescribe);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto name :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(name, alignment);
    }
    std::vector<cublasLtMatmulHeuristicResult_t> results(rank + 1);
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        Handle(), &product_, &b_, &a_, &c_, &c_, &preference, rank + 1, results.data(), &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) Check(status, "choose a product");
    if (found > 0) chosen_ = results[found - 1];
    return found > 0;
  }

  size_t workspace_bytes() const { return chosen_.workspaceSize; }

  void Run(const KernelContext& context, const void* a, const void* b, void* c, float beta) {
    const float alpha = 1;
    Check(cublasLtMatmul(Handle(), &product_, &alpha, b, &b_, a, &a_, &beta, c, &c_, c, &c_,
                         &chosen_.algo, context.scratch, workspace_bytes(), LibraryStream(context)),
          "multiply");
  }

 private:
  static constexpr const char* kDescribe = "describe a product";

  static void Describe(cublasLtMatrixLayoutOpaque_t& layout, const GemmProblem::Matrix& matrix,
                       int64_t rows, int64_t columns, DType type, int32_t batch) {
    if (matrix.transposed) std::swap(rows, columns);
    Check(cublasLtMatrixLayoutInit(&layout, TypeOf(type), columns, rows, matrix.pitch), kDescribe);
    const auto set = [&](cublasLtMatrixLayoutAttribute_t name, auto value) {
      Check(cublasLtMatrixLayoutSetAttribute(&layout, name, &value, sizeof(value)), kDescribe);
    };
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }

  cublasLtMatmulDescOpaque_t product_{};
  cublasLtMatrixLayoutOpaque_t a_{}, b_{}, c_{};
  cublasLtMatmulHeuristicResult_t chosen_{};
};

constexpr int kAlgorithms = 4;

// A result with an epilogue is float until it has been through that.
std::optional<Kernel> MakeMatMul(const MatMul& op, int variant, Precision precision) {
  constexpr uint64_t kMostWorkspace = 32 << 20;  // What NVIDIA advises for Hopper.
  if (op.y->count() == 0 || op.depth() == 0) return std::nullopt;
  const bool direct =
      op.epilogue.empty() && (op.y->type == DType::kFloat || op.y->type == op.a->type);
  const GemmProblem problem{op.y->shape[0],
                            op.y->shape[1],
                            op.depth(),
                            {nullptr, op.a->shape[1], op.transpose_a},
                            {nullptr, op.b->shape[1], op.transpose_b},
                            {nullptr, op.y->shape[1]}};
  const auto product = std::make_shared<Product>(
      problem, op.a->type, direct ? op.y->type : DType::kFloat, precision == Precision::kTf32);
  uint32_t offsets = Buffer::kAlignment;
  for (Value value : {op.a, op.b, op.y}) offsets |= value->RootOffset() * SizeOf(value->type);
  if (!product->Choose(variant, offsets & -offsets, kMostWorkspace)) return std::nullopt;
  const size_t workspace = RoundUp(product->workspace_bytes(), Buffer::kAlignment);
  const auto run = [=, &op](const KernelContext& context) {
    void* result = direct ? op.y->data : static_cast<std::byte*>(context.scratch) + workspace;
    product->Run(context, op.a->data, op.b->data, result, 0);
    if (!direct) ApplyEpilogue(context, static_cast<float*>(result), op.epilogue, op.y);
  };
  return Kernel{run, workspace + (direct ? 0 : sizeof(float) * op.y->count())};
}

}  // namespace

size_t CublasVersion() { return cublasLtGetVersion(); }

void Gemm(const KernelContext& context, const GemmProblem& p) {
  if (p.m == 0 || p.n == 0 || (p.k == 0 && p.accumulate)) return;
  if (p.k == 0) {
    for (int i = 0; i < p.batch; ++i) {
      cuda::Check(cudaMemset2DAsync(p.c.data + i * p.c.batch_stride, p.c.pitch * sizeof(float), 0,
                                    p.n * sizeof(float), p.m, LibraryStream(context)),
                  "fill memory");
    }
    return;
  }
  Product product(p, DType::kFloat, DType::kFloat, false);
  Require(product.Choose(0, sizeof(float), 0), "cuBLAS cannot multiply ", p.m, " by ", p.k, " by ",
          p.n);
  product.Run({nullptr, context.stream}, p.a.data, p.b.data, p.c.data, p.accumulate ? 1 : 0);
}

Implementations CublasKernels(Precision precision) {
  const auto make = [precision](const MatMul& op, int variant) {
    return MakeMatMul(op, variant, precision);
  };
  return {Implement<MatMul>("cublas", make, kAlgorithms)};
}

}  // namespace doppio::cuda
