"""Launch the kernels of adam.cu."""

import numpy as np

from minigpt.ops.adam import AdamStep
from minigpt_kernels.cuda.device import Array, copy_to_host, empty
from minigpt_kernels.cuda.launch import Kernel, check_same_shape, get_elementwise_grid

MAX_BLOCKS = 1024  # enough to saturate a GPU, and few enough partial sums to add on the host

_squared_norm = Kernel("adam.cu", "squared_norm")
_adamw = Kernel("adam.cu", "adamw")


def squared_norm(grads: Array) -> float:
    block_count, thread_count = get_elementwise_grid(grads.size)
    block_sums = empty(min(block_count, MAX_BLOCKS), np.float64)
    _squared_norm(len(block_sums), thread_count, block_sums=block_sums, grads=grads, size=grads.size)
    return float(copy_to_host(block_sums).sum())


def adamw(params: Array, grads: Array, mean: Array, mean_square: Array, step: AdamStep) -> None:
    check_same_shape(params, grads, mean, mean_square)
    _adamw(
        *get_elementwise_grid(params.size),
        params=params, grads=grads, mean=mean, mean_square=mean_square, size=params.size, grad_scale=step.grad_scale,
        one_minus_beta1=1 - step.beta1, bias_correction1=1 - step.beta1**step.number,
        one_minus_beta2=1 - step.beta2, bias_correction2=1 - step.beta2**step.number,
        learning_rate=step.learning_rate, epsilon=step.epsilon, weight_decay=step.weight_decay,
    )
