"""The backend that runs the kernels of aiter, the library by AMD, on gfx950."""
