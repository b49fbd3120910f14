from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    ext_modules=[CUDAExtension("blend._native", ["csrc/binding.cpp", "csrc/kernel.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
