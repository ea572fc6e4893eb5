"""LeNet, forward and backward: two convolution and pooling stages, then an MLP."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minigpt.lessons.net import Backward, Weights, mlp
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.gelu import gelu, gelu_backward
from minigpt.ops.linear import linear, linear_backward

K = 5  # the kernel size: a patch is K × K pixels
CHANNELS, HIDDEN_WIDTH = (8, 16), 64


def im2col(x: Array) -> Array:
    """Flatten every K × K patch of the images `x` into a row.  (B, H, W, C) -> (B, H - K + 1, W - K + 1, K K C)"""
    patches = sliding_window_view(x, (K, K), axis=(1, 2)).transpose(0, 1, 2, 4, 5, 3)
    return patches.reshape(*patches.shape[:3], -1)


def im2col_backward(d_out: Array, x: Array) -> Array:
    """Return the gradient of `x`: for each pixel, the sum of `d_out` over the up to K² patches that contain it."""
    B, H, W, _ = d_out.shape
    d_patches, d_x = d_out.reshape(B, H, W, K, K, -1), np.zeros_like(x)
    for row, column in np.ndindex(K, K):
        d_x[:, row : row + H, column : column + W] += d_patches[:, :, :, row, column]
    return d_x


def max_pool(x: Array) -> Array:
    """Return the maximum of each 2 × 2 window of `x`.  (B, H, W, C) -> (B, H / 2, W / 2, C)"""
    row_maxima = np.maximum(x[:, ::2], x[:, 1::2])
    return np.maximum(row_maxima[:, :, ::2], row_maxima[:, :, 1::2])


def max_pool_backward(d_out: Array, x: Array, out: Array) -> Array:
    """Route `d_out` to the argmax of each window of `x`. Ties go to the first index."""
    d_x, d_remaining = np.zeros_like(x), d_out.copy()
    for row, column in np.ndindex(2, 2):
        d_routed = d_remaining * (x[:, row::2, column::2] == out)
        d_x[:, row::2, column::2] = d_routed
        d_remaining -= d_routed
    return d_x


def convolve_and_pool(layer: Linear, x: Array) -> tuple[Array, Backward]:
    """Apply the linear `layer` to every patch of `x`, then max pooling and GELU.

    (B, H, W, C) -> (B, (H - 4) / 2, (W - 4) / 2, C')
    """
    patches = im2col(x)
    features = linear(patches, layer)
    pooled = max_pool(features)

    def backward(d_out: Array, grads: list[Linear]) -> Array:
        d_features = max_pool_backward(gelu_backward(d_out, pooled), features, pooled)
        return im2col_backward(linear_backward(d_features, patches, layer, grads[0]), x)

    return gelu(pooled), backward


def lenet(layers: list[Linear], images: Array) -> tuple[Array, Backward]:
    """Compute the class logits.  (B, 28, 28) -> (B, 12, 12, 8) -> (B, 4, 4, 16) -> (B, 64) -> (B, 10)"""
    features_1, stage_1_backward = convolve_and_pool(layers[0], images[..., None])
    features_2, stage_2_backward = convolve_and_pool(layers[1], features_1)
    logits, mlp_backward = mlp(layers[2:], features_2.reshape(len(images), -1))

    def backward(d_logits: Array, grads: list[Linear]) -> Array:
        d_features_2 = mlp_backward(d_logits, grads[2:]).reshape(features_2.shape)
        d_features_1 = stage_2_backward(d_features_2, grads[1:2])
        return stage_1_backward(d_features_1, grads[:1])[..., 0]

    return logits, backward


def create_lenet_weights(height: int, width: int, class_count: int, dtype: type = np.float32) -> Weights:
    """Create the weights for images whose `height` and `width` are multiples of 4, and at least 16."""
    channels_1, channels_2 = CHANNELS
    pixel_count = (height // 4 - 3) * (width // 4 - 3)  # each stage removes 4 pixels, then halves the side
    shapes = [
        (K * K, channels_1),
        (K * K * channels_1, channels_2),
        (pixel_count * channels_2, HIDDEN_WIDTH),
        (HIDDEN_WIDTH, class_count),
    ]
    return Weights(shapes, dtype=dtype)
