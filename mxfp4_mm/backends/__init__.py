"""One folder for each family of kernels, and what the strategies ask of them."""
