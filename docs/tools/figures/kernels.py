"""Chapter 20: this machine's roofline, and the measured throughput of one linear layer."""

import timeit

import numpy as np

import minigpt
from minigpt.ops.arrays import Linear
from minigpt.plotting import figure
from minigpt_kernels.cpu import limits

INPUTS, OUTPUTS, N_LAYERS = 768, 3072, 32  # the layers together exceed the last-level cache


def draw_roofline(path):
    ops, token_counts = minigpt.get_backend("numba"), 2 ** np.arange(9)
    weights = ops.zeros((N_LAYERS, INPUTS, OUTPUTS), np.float32)
    weights[...] = 0.01

    def measure_flops(token_count):
        x = np.ones((token_count, INPUTS), np.float32)
        seconds = min(timeit.repeat(lambda: [ops.linear(x, Linear(w, None)) for w in weights], number=1, repeat=4))
        return 2 * token_count * weights.size / seconds

    bandwidth = limits.measure_bandwidth(weights.nbytes)
    peak = limits.measure_peak_throughput("float32")
    corners = np.array([1, 2 * peak / bandwidth, token_counts[-1]])
    with figure(path, size=(6, 3.2)) as axes:
        roofline_label = f"the roofline: {bandwidth / 1e9:.0f} GB/s and {peak / 1e9:.0f} GFLOP/s"
        axes.loglog(corners, np.minimum(corners / 2 * bandwidth, peak) / 1e9, color="C6", label=roofline_label)
        axes.loglog(
            token_counts, [measure_flops(n) / 1e9 for n in token_counts], "o", label="a 768 × 3,072 layer in float32"
        )
        axes.set(
            title="Memory limits a few tokens, and arithmetic many", xlabel="tokens in a pass, M", ylabel="GFLOP/s"
        )
        for axis, ticks in (axes.xaxis, token_counts), (axes.yaxis, [20, 50, 100, 200]):
            axis.set_ticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.legend(loc="lower right")
