"""bf16 x MXFP4 matrix multiplication."""
