"""A mixture of experts: a router, and gated networks of which each token uses a few."""

from dataclasses import dataclass

from cudarun.model.blocks.activation import Activation
from cudarun.model.blocks.dense import mlp_norm, swiglu_shapes
from cudarun.model.tensors import QUIET_SPREAD, USUAL_SPREAD, FileNames, TensorSpec

_MOE = "block_sparse_moe."  # Mixtral's and Granite's name for the block
_STACKS = ("mlp.experts.", _MOE + "experts.", "experts.")
_STACKED_GATE_UP = (*(stack + "gate_up_proj" for stack in _STACKS), _MOE + "input_linear.weight")
_STACKED_DOWN = (*(stack + "down_proj" for stack in _STACKS), _MOE + "output_linear.weight")
_ROUTERS = ("mlp.gate", "mlp.router", "router.proj", _MOE + "gate", _MOE + "router.layer", _MOE + "router")
_ROUTER = FileNames(tuple(f"{module}.weight" for module in _ROUTERS), ("ffn_gate_inp.weight",))
_ROUTER_BIAS = FileNames(("mlp.router.bias",), ("ffn_gate_inp.bias",))
_GATE_UP_BIAS = FileNames(("mlp.experts.gate_up_proj_bias",), ("ffn_gate_up_exps.bias",))
_DOWN_BIAS = FileNames(("mlp.experts.down_proj_bias",), ("ffn_down_exps.bias",))
_SHARED_ROUTER = FileNames(("mlp.shared_expert_gate.weight",), ("ffn_gate_inp_shexp.weight",))


def _expert_names(name: str, mixtral_name: str) -> FileNames:
    single = f"mlp.experts.{{expert}}.{name}_proj.weight", f"{_MOE}experts.{{expert}}.{mixtral_name}.weight"
    gguf = f"ffn_{name}_exps.weight", f"ffn_{name}.{{expert}}.weight"
    if name == "down":
        return FileNames((*single, *_STACKED_DOWN), gguf)
    return FileNames((*single, *_STACKED_GATE_UP), (*gguf, "ffn_gate_up_exps.weight"))


@dataclass(frozen=True)
class ExpertsSpec:
    """A shared expert is one that every token uses, beside its `top_k`. Its gate is
    sigmoid(shared_router . x), which takes no part in the softmax. Its matrices are tensors of their own,
    so their width and their formats may differ from the other experts'.
    """

    experts: int
    top_k: int  # how many experts each token uses
    width: int
    renormalize: bool = True  # otherwise the gates are the softmax over all experts
    shared_width: int = 0  # zero if there is no shared expert
    activation: Activation = Activation.SWIGLU
    biases: bool = False  # of the router and of every expert's matrices; gate's and up's alternate

    def tensors(self, hidden: int) -> list[TensorSpec]:
        return [
            mlp_norm(hidden),
            *self.routed_tensors(hidden),
            *(self._shared_tensors(hidden) if self.shared_width else []),
            *(self._biases(hidden) if self.biases else []),
        ]

    def routed_tensors(self, hidden: int) -> list[TensorSpec]:
        experts, inward, outward = self.experts, (self.width, hidden), (hidden, self.width)
        return [
            TensorSpec("router", (experts, hidden), _ROUTER, quantized=False),
            TensorSpec("gate", inward, _expert_names("gate", "w1"), experts=experts),
            TensorSpec("up", inward, _expert_names("up", "w3"), experts=experts),
            TensorSpec(
                "down", outward, _expert_names("down", "w2"), experts=experts, random_spread=QUIET_SPREAD
            ),
        ]

    def _biases(self, hidden: int) -> list[TensorSpec]:
        return [
            TensorSpec("router_bias", (self.experts,), _ROUTER_BIAS, quantized=False),
            TensorSpec("gate_up_bias", (self.experts, 2 * self.width), _GATE_UP_BIAS, quantized=False),
            TensorSpec(
                "down_bias", (self.experts, hidden), _DOWN_BIAS, quantized=False, random_spread=QUIET_SPREAD
            ),
        ]

    def _shared_tensors(self, hidden: int) -> list[TensorSpec]:
        matrices = [
            TensorSpec(
                f"shared_{name}",
                shape,
                FileNames((f"mlp.shared_expert.{name}_proj.weight",), (f"ffn_{name}_shexp.weight",)),
                random_spread=QUIET_SPREAD if name == "down" else USUAL_SPREAD,
            )
            for name, shape in swiglu_shapes(self.shared_width, hidden).items()
        ]
        return [TensorSpec("shared_router", (hidden,), _SHARED_ROUTER, quantized=False), *matrices]

    def describe(self) -> tuple[str, str]:
        shared = f", and a shared one of {self.shared_width:,}" if self.shared_width else ""
        return "Experts", f"{self.top_k} of {self.experts}, width {self.width:,}{shared}"
