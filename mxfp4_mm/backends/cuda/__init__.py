"""CUDA C++ kernels for H100 and H200, compiled at run time by NVRTC."""
