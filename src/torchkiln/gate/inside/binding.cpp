// These are the headers that real extensions include. They need Python's, cuBLAS's, cuSPARSE's and cuSOLVER's.
#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

extern "C" const char* launch_add_one(float* values, int count, void* stream);

torch::Tensor add_one(const torch::Tensor& input) {
  TORCH_CHECK(input.is_cuda(), "add_one needs a CUDA tensor");
  auto output = input.contiguous().clone();
  const char* error = launch_add_one(output.data_ptr<float>(), output.numel(), at::cuda::getCurrentCUDAStream());
  TORCH_CHECK(error == nullptr, error);
  return output;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("add_one", &add_one);
}
