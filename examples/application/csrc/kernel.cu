// None of torch's headers are here, as nvcc parses this file once for each architecture.
#include <cstdint>
#include <cuda_runtime.h>

__global__ void blend_kernel(const float* first, const float* second, float weight, float* result, int64_t count) {
  int64_t index = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < count) result[index] = first[index] + weight * (second[index] - first[index]);
}

cudaError_t launch_blend(
    const float* first, const float* second, float weight, float* result, int64_t count, cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  blend_kernel<<<static_cast<unsigned>((count + 255) / 256), 256, 0, stream>>>(first, second, weight, result, count);
  return cudaGetLastError();
}
