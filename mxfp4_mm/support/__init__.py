"""Files, and the private names of torch: what has nothing to do with MXFP4."""
