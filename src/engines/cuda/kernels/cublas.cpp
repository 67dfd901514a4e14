// Products through cuBLASLt.
#include <cublasLt.h>

#include <map>

#include "core/error.h"
#include "engines/cuda/kernels.h"
#include "engines/cuda/kernels/pad_matrix.h"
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

// An operand as cuBLAS reads it: the matrix itself, or a larger copy in scratch memory.
struct PaddedMatrix {
  Value matrix;
  Shape shape;

  // With `aligns`, its rows become whole vectors.
  PaddedMatrix(Value matrix, int64_t rows, int64_t columns, bool transposed, bool aligns)
      : matrix(matrix), shape(transposed ? Shape{columns, rows} : Shape{rows, columns}) {
    if (aligns) shape[1] = RoundUp(shape[1], VectorLanes(matrix->type));
  }

  int64_t pitch() const { return shape[1]; }
  int64_t scratch_bytes() const {
    return shape != matrix->shape ? shape.Count() * SizeOf(matrix->type) : 0;
  }

  const void* Prepare(const KernelContext& context, std::byte* scratch) const {
    if (shape == matrix->shape) return matrix->data;
    PadMatrix(context, matrix, shape, scratch);
    return scratch;
  }
};

// cuBLAS's kernels for tensor cores need rows of whole vectors, and its others are several times
// slower. So the columns and the depth are padded with zeros where they are the length of a row. A
// result that is padded, or has an epilogue, goes through scratch memory as floats.
std::optional<Kernel> MakeMatMul(const MatMul& op, int variant, Precision precision) {
  constexpr uint64_t kMostWorkspace = 32 << 20;  // What NVIDIA advises for Hopper.
  if (op.y->count() == 0 || op.depth() == 0) return std::nullopt;
  const int64_t rows = op.y->shape[0];
  const bool aligns = precision != Precision::kFp32;
  const int lanes = aligns ? VectorLanes(op.a->type) : 1;
  const int64_t columns = RoundUp(op.y->shape[1], lanes);
  const int64_t depth = RoundUp(op.depth(), op.transpose_a && !op.transpose_b ? 1 : lanes);
  const PaddedMatrix a(op.a, rows, depth, op.transpose_a, aligns);
  const PaddedMatrix b(op.b, depth, columns, op.transpose_b, aligns);
  const bool direct = op.epilogue.empty() && columns == op.y->shape[1] &&
                      (op.y->type == DType::kFloat || op.y->type == op.a->type);
  const int64_t pitch = direct ? columns : RoundUp(columns, VectorLanes(DType::kFloat));
  const GemmProblem problem{rows,
                            columns,
                            depth,
                            {nullptr, a.pitch(), op.transpose_a},
                            {nullptr, b.pitch(), op.transpose_b},
                            {nullptr, pitch}};
  const auto product = std::make_shared<Product>(
      problem, op.a->type, direct ? op.y->type : DType::kFloat, precision == Precision::kTf32);
  uint32_t offsets = Buffer::kAlignment;
  for (Value value : {op.a, op.b, op.y}) offsets |= value->RootOffset() * SizeOf(value->type);
  if (!product->Choose(variant, offsets & -offsets, kMostWorkspace)) return std::nullopt;
  // The workspace comes first.
  const auto place = [=](BumpAllocator& scratch) {
    scratch.Take<std::byte>(static_cast<int64_t>(product->workspace_bytes()));
    return std::tuple{scratch.Take<std::byte>(a.scratch_bytes()),
                      scratch.Take<std::byte>(b.scratch_bytes()),
                      scratch.Take(direct ? 0 : rows * pitch)};
  };
  const auto run = [=, &op](const KernelContext& context) {
    BumpAllocator scratch(context.scratch);
    const auto [a_copy, b_copy, result] = place(scratch);
    const void *left = a.Prepare(context, a_copy), *right = b.Prepare(context, b_copy);
    product->Run(context, left, right, direct ? op.y->data : result, 0);
    if (!direct) ApplyEpilogue(context, result, pitch, op.epilogue, op.y);
  };
  BumpAllocator measure;
  place(measure);
  return Kernel{run, measure.bytes()};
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
