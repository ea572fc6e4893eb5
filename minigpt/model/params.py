"""GPT-2's parameters: the checkpoint name, the shape and the initialisation of each."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from minigpt.model.config import Config
from minigpt.ops.arrays import Array, Linear, Norm

INIT_STD = 0.02  # the standard deviation of a new GPT-2's weights


class AttentionParams(NamedTuple):
    norm: Norm
    qkv: Linear  # C -> 3C
    out: Linear  # C -> C


class MLPParams(NamedTuple):
    norm: Norm
    up: Linear  # C -> 4C
    down: Linear  # 4C -> C


class BlockParams(NamedTuple):
    attention: AttentionParams
    mlp: MLPParams


class Params(NamedTuple):
    tokens: Array  # (V, C)
    positions: Array  # (n_positions, C)
    blocks: list[BlockParams]
    norm: Norm
    lm_head: Linear  # C -> V, tied: its weight is a transposed view of `tokens`


class ParameterFactory(Protocol):
    """A callable that returns one parameter's array, which a new model samples from a normal distribution."""

    def __call__(self, name: str, shape: tuple[int, ...], mean: float = 0, std: float = 0) -> Array: ...


def build_params(config: Config, create: ParameterFactory) -> Params:
    """Build the parameter tree from the arrays that `create` returns."""
    C, std = config.n_embd, INIT_STD
    residual_std = std / math.sqrt(2 * config.n_layer)  # the residual stream sums 2 · n_layer outputs

    def create_norm(name: str) -> Norm:
        return Norm(create(f"{name}.weight", (C,), mean=1), create(f"{name}.bias", (C,)))

    def create_linear(name: str, inputs: int, outputs: int, std: float) -> Linear:
        return Linear(create(f"{name}.weight", (inputs, outputs), std=std), create(f"{name}.bias", (outputs,)))

    def create_block(name: str) -> BlockParams:
        attention = AttentionParams(
            create_norm(f"{name}.ln_1"),
            create_linear(f"{name}.attn.c_attn", C, 3 * C, std),
            create_linear(f"{name}.attn.c_proj", C, C, residual_std),
        )
        mlp = MLPParams(
            create_norm(f"{name}.ln_2"),
            create_linear(f"{name}.mlp.c_fc", C, config.mlp_width, std),
            create_linear(f"{name}.mlp.c_proj", config.mlp_width, C, residual_std),
        )
        return BlockParams(attention, mlp)

    tokens = create("wte.weight", (config.vocab_size, C), std=std)
    positions = create("wpe.weight", (config.n_positions, C), std=std)
    blocks = [create_block(f"h.{layer}") for layer in range(config.n_layer)]
    return Params(tokens, positions, blocks, create_norm("ln_f"), Linear(tokens.T, None))


def map_linears[Tree](transform: Callable[[Linear], Linear], tree: Tree) -> Tree:
    """Copy the parameter `tree`, with `transform` applied to each linear layer in field declaration order."""
    node: Any = tree
    if isinstance(node, Linear):
        node = transform(node)
    elif isinstance(node, list):
        node = [map_linears(transform, child) for child in node]
    elif isinstance(node, tuple):
        node = type(node)(*(map_linears(transform, child) for child in node))
    result: Tree = node
    return result


def list_linears(params: Params) -> list[Linear]:
    """Return every linear layer of `params`, in the order of `map_linears`."""
    layers: list[Linear] = []

    def record_layer(layer: Linear) -> Linear:
        layers.append(layer)
        return layer

    map_linears(record_layer, params)
    return layers
