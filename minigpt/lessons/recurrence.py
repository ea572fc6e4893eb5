"""Two recurrent networks, with backpropagation through time. Both map ids (B, T) to logits (B, T, V).

Each has three layers: the token embedding, the hidden-to-hidden layer and the output layer.
"""

import numpy as np

from minigpt.lessons.net import Backward, Weights
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.embedding import embedding, embedding_backward
from minigpt.ops.linear import linear, linear_backward


def create_elman_weights(vocab_size: int, width: int, seed: int = 0, dtype: type = np.float32) -> Weights:
    return Weights([(vocab_size, width), (width, width), (width, vocab_size)], seed, dtype)


def compute_elman_states(layers: list[Linear], ids: Array) -> Array:
    """h = tanh(embedding + h W + b), from h = 0.  (B, T) -> (T + 1, B, C)"""
    embeddings = embedding(ids.T, layers[0].weight)
    h = np.zeros_like(embeddings, shape=(len(embeddings) + 1, *embeddings.shape[1:]))
    for t in range(len(embeddings)):
        h[t + 1] = np.tanh(embeddings[t] + linear(h[t], layers[1]))
    return h


def elman(layers: list[Linear], ids: Array) -> tuple[Array, Backward]:
    h = compute_elman_states(layers, ids)

    def backward(d_logits: Array, grads: list[Linear]) -> Array:
        d_outputs = linear_backward(d_logits.swapaxes(0, 1), h[1:], layers[2], grads[2])
        d_embeddings, d_h = np.empty_like(d_outputs), np.zeros_like(h[0])
        for t in reversed(range(len(d_embeddings))):  # a state feeds both its own logits and the next state
            d_embeddings[t] = (d_outputs[t] + d_h) * (1 - h[t + 1] ** 2)
            d_h = linear_backward(d_embeddings[t], h[t], layers[1], grads[1])
        embedding_backward(d_embeddings, ids.T, grads[0].weight)
        return d_embeddings

    return linear(h[1:], layers[2]).swapaxes(0, 1), backward


def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), in a form that cannot overflow. Its derivative is sigmoid · (1 - sigmoid)."""
    return (1 + np.tanh(x / 2)) / 2


def create_lstm_weights(vocab_size: int, width: int, seed: int = 0, dtype: type = np.float32) -> Weights:
    weights = Weights([(vocab_size, 4 * width), (width, 4 * width), (width, vocab_size)], seed, dtype)
    bias = weights.layers[1].bias
    assert bias is not None
    bias[:width] = 2  # the forget gate starts near 1, so that gradients flow back through the cell
    return weights


def lstm(layers: list[Linear], ids: Array) -> tuple[Array, Backward]:
    """c = forget_gate · c + input_gate · candidate, and h = output_gate · tanh(c)."""
    embeddings = embedding(ids.T, layers[0].weight)
    (B, T), C = ids.shape, len(layers[1].weight)
    h, c = np.zeros((2, T + 1, B, C), embeddings.dtype)
    gates = np.empty((T, 4, B, C), embeddings.dtype)
    for t in range(T):
        pre_activations = (embeddings[t] + linear(h[t], layers[1])).reshape(B, 4, C).swapaxes(0, 1)
        gates[t, :3] = sigmoid(pre_activations[:3])
        gates[t, 3] = np.tanh(pre_activations[3])
        forget_gate, input_gate, output_gate, candidate = gates[t]
        c[t + 1] = forget_gate * c[t] + input_gate * candidate
        h[t + 1] = output_gate * np.tanh(c[t + 1])

    def backward(d_logits: Array, grads: list[Linear]) -> Array:
        d_outputs = linear_backward(d_logits.swapaxes(0, 1), h[1:], layers[2], grads[2])
        d_embeddings = np.empty_like(embeddings)
        d_h = np.zeros_like(h[0])
        d_c = np.zeros_like(c[0])
        for t in reversed(range(T)):
            forget_gate, input_gate, output_gate, candidate = gates[t]
            tanh_c = np.tanh(c[t + 1])
            d_h = d_h + d_outputs[t]
            d_c = d_c + d_h * output_gate * (1 - tanh_c**2)
            d_forget = d_c * c[t] * forget_gate * (1 - forget_gate)
            d_input = d_c * candidate * input_gate * (1 - input_gate)
            d_output = d_h * tanh_c * output_gate * (1 - output_gate)
            d_candidate = d_c * input_gate * (1 - candidate**2)
            d_embeddings[t] = np.concatenate([d_forget, d_input, d_output, d_candidate], axis=-1)
            d_h = linear_backward(d_embeddings[t], h[t], layers[1], grads[1])
            d_c = d_c * forget_gate  # the cell's path has no matrix product and no nonlinearity
        embedding_backward(d_embeddings, ids.T, grads[0].weight)
        return d_embeddings

    return linear(h[1:], layers[2]).swapaxes(0, 1), backward
