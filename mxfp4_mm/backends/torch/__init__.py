"""Plain torch, on any device. The CPU runs it, and our kernels are checked against it."""
