"""GPU kernels and their launch settings."""
