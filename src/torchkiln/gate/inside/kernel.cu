// The gate's CUDA library. nvcc parses it again for every architecture, so it takes only one of torch's headers:
// that one brings in Thrust, as the kernels of real extensions do.
#ifdef TORCH_EXTENSION_NAME
#include <c10/util/complex.h>
#endif
#include <cuda_fp16.h>
#include <cuda_runtime.h>

__global__ void add_one_kernel(float* values, int count) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) values[index] += __half2float(__float2half(1.0f));
}

extern "C" const char* launch_add_one(float* values, int count, void* stream) {
  if (count == 0) return nullptr;
  add_one_kernel<<<(count + 255) / 256, 256, 0, static_cast<cudaStream_t>(stream)>>>(values, count);
  cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
