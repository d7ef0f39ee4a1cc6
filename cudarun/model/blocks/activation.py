"""How a feed-forward network joins the results of its gate and up matrices."""

from enum import IntEnum

CLAMP_LIMIT = 7.0
CLAMPED_SLOPE = 1.702


class Activation(IntEnum):
    SWIGLU = 0  # silu(gate) * up
    GEGLU = 1  # gelu(gate) * up, where GELU is the approximation by tanh
    # gate * sigmoid(CLAMPED_SLOPE * gate) * (up + 1), once gate and |up| are cut to CLAMP_LIMIT
    CLAMPED_SWIGLU = 2
