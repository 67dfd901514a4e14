// Asks the cuDNN library, and not its header, what it is. This needs no GPU.
#include <stdio.h>

size_t cudnnGetVersion(void);
size_t cudnnGetCudartVersion(void);

int main(void) {
  const size_t version = cudnnGetVersion();
  const size_t major = version < 90000 ? 1000 : 10000;  // 8.9.7 is 8907, and 9.1.0 is 90100.
  printf("%zu.%zu.%zu for CUDA %zu", version / major, version % major / 100, version % 100,
         cudnnGetCudartVersion() / 1000);
  return 0;
}
