"""Measurements of the Hopper kernels. Run each as `python -m benchmarks.<name>`."""
