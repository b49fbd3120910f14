#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

cudaError_t launch_blend(
    const float* first, const float* second, float weight, float* result, int64_t count, cudaStream_t stream);

torch::Tensor blend(torch::Tensor first, torch::Tensor second, float weight) {
  TORCH_CHECK(first.sizes() == second.sizes() && first.device() == second.device(), "the shapes or devices differ");
  if (!first.is_cuda()) return first + (second - first) * weight;

  const c10::cuda::CUDAGuard guard(first.device());
  first = first.contiguous();
  second = second.contiguous();
  auto result = torch::empty_like(first);
  C10_CUDA_CHECK(launch_blend(
      first.data_ptr<float>(), second.data_ptr<float>(), weight, result.data_ptr<float>(), result.numel(),
      c10::cuda::getCurrentCUDAStream().stream()));
  return result;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("blend", &blend);
}
