"""One module for each subject of kernels/: the grids, constants and arguments of its kernels."""
