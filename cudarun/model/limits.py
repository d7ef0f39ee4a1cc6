"""The largest models that cudarun takes."""

# What the kernels can run.
MAX_HEAD_SIZE = 128
HEAD_SIZE_MULTIPLE = 8
WIDE_HEAD_SIZE, WIDEST_HEAD_SIZE = 256, 512  # the only sizes above those
MAX_HEADS_PER_KV_HEAD = 16
DELTA_HEAD_SIZES = (32, 64, 128)  # of DeltaNet's keys, and of its values
MIN_TAPS, MAX_TAPS = 2, 8  # of DeltaNet's convolution
MAX_GPU_HIDDEN = 8192  # one thread block holds a row; the CPU runner has no such limit
MAX_EXPERTS = 512
MAX_EXPERTS_PER_TOKEN = 32

# Far above any real model: a larger figure means a damaged file.
MAX_LAYERS = 1024
MAX_WIDTH = 1 << 18
MAX_VOCAB = 1 << 22
