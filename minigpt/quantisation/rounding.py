"""Round weights to integer codes so that the errors cancel in the product.

If a column of weights has the error e, its output has the error z · e. The mean square of that is eᵀ H e, where the
Hessian H is the mean of z zᵀ over the inputs z. Every step here reduces eᵀ H e.
"""

import numpy as np

from minigpt.ops.arrays import Array
from minigpt.ops.precision import GROUP_SIZE, round_to_bfloat16

CODE_RANGES = {8: (-127, 127), 4: (-8, 7)}
CLIP_RATIOS = {8: (1.0,), 4: (1.0, 0.96, 0.92, 0.88, 0.84, 0.79)}  # candidate ranges, over a group's largest weight
COLUMN_BLOCK_SIZE = 4096  # columns rounded together, which keeps the working set in the CPU's cache
ROW_BLOCK_SIZE = 64  # rows whose errors are propagated by one matrix product


def compute_median_variance(variances: Array) -> float:
    """Return the median of `variances`, plus an epsilon that keeps it positive if most channels are constant."""
    return float(np.median(variances) + 1e-4 * variances.mean() + 1e-20)


def round_to_codes(weight: Array, hessian: Array, bits: int) -> tuple[Array, Array]:
    """Return codes and scales whose product approximates `weight`.  (I, O), (I, I) -> (I, O) int8, (groups, O)"""
    variances = hessian.diagonal()
    order = np.argsort(variances, kind="stable")  # the largest inputs come last, and so are rounded first
    # Damping, since other text has other correlations: it models independent noise on each input.
    damping = 0.01 * variances[order] + 0.2 * compute_median_variance(variances)
    cholesky = np.linalg.cholesky(hessian[np.ix_(order, order)] + np.diag(damping))
    feedback = (cholesky / cholesky.diagonal()).T
    importance = np.empty_like(variances)
    importance[order] = cholesky.diagonal() ** 2  # the variance of each input that the others do not explain

    groups = [slice(row, row + GROUP_SIZE) for row in range(0, len(weight), GROUP_SIZE)]
    codes, scales = np.empty(weight.shape, np.int8), []
    for start in range(0, weight.shape[1], COLUMN_BLOCK_SIZE):
        columns = slice(start, start + COLUMN_BLOCK_SIZE)
        scales.append(np.stack([search_scales(weight[group, columns], importance[group], bits) for group in groups]))
        row_scales = scales[-1][order // GROUP_SIZE]
        codes[order, columns] = round_with_feedback(weight[order, columns], row_scales, feedback, bits)
    return codes, np.concatenate(scales, axis=1)


def round_to_nearest(weight: Array, scale: Array, bits: int) -> Array:
    return np.rint(weight / scale).clip(*CODE_RANGES[bits])


def search_scales(group: Array, importance: Array, bits: int) -> Array:
    """Return the optimal scale per column of `group`, trading clipping error against rounding error.

    The 4-bit range includes -8 but not +8, so the scale's sign maps the largest-magnitude weight to a negative code.
    """
    minimum, maximum = group.min(axis=0), group.max(axis=0)
    max_scale = np.where(-minimum > maximum, minimum, maximum) / CODE_RANGES[bits][0]
    max_scale[np.abs(max_scale) < 1e-30] = 1e-30  # for a group of zeros
    candidates = round_to_bfloat16(np.stack([max_scale * ratio for ratio in CLIP_RATIOS[bits]]))
    errors = [importance @ (group - round_to_nearest(group, scale, bits) * scale) ** 2 for scale in candidates]
    return np.choose(np.argmin(errors, axis=0), candidates)


def round_with_feedback(weight: Array, scales: Array, feedback: Array, bits: int) -> Array:
    """Round `weight` with GPTQ: from the last row to the first, each row compensates for the accumulated error.

    With H = L Lᵀ and L lower triangular, eᵀ H e = Σ_i L_ii² (e_i + Σ_{j>i} feedback_ij e_j)², where feedback_ij is
    L_ji / L_ii. Term i involves no row above i, so row i can reduce its residual to at most half a scale.
    """
    codes, errors = np.empty(weight.shape, np.int8), np.zeros_like(weight)
    for end in range(len(weight), 0, -ROW_BLOCK_SIZE):
        start = max(end - ROW_BLOCK_SIZE, 0)
        targets = weight[start:end] + feedback[start:end, end:] @ errors[end:]
        for i in reversed(range(start, end)):
            target = targets[i - start] + feedback[i, i + 1 : end] @ errors[i + 1 : end]
            codes[i] = row_codes = round_to_nearest(target, scales[i], bits)
            errors[i] = weight[i] - row_codes * scales[i]
    return codes
