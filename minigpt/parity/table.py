"""The cases and tolerance of every operation. A case's `shape` lists the size parameters of `prepare_NAME`.

Kernels process vectors of 4 to 16 lanes, tiles of about 6 rows and 48 or 64 columns, and groups of 128 inputs, so the
edge cases have sizes just below and above those. A tolerance counts float32 roundings (2⁻²³) of a result's terms: see
`Invocation`. One rounding to bfloat16 is 32,768 of them, and one to TF32 is 4,096.
"""

import math
from typing import Any

from minigpt.errors import MiniGPTError
from minigpt.parity.cases import OperationSpec, case
from minigpt.parity.invocations import attention, layers, linear, sequences, text, training

V, C = 50257, 768  # GPT-2's vocabulary and width
XL_WIDTH, XL_MLP_WIDTH, XL_HEADS, CONTEXT = 1600, 6400, 25, 1024  # gpt2-xl, the largest supported model
SMOKE_ROWS, SMOKE_WIDTH = 70, 128  # more than one tile of tokens, and two heads of GPT-2's size
NORMWISE_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}  # for sequences of operations, and for the GPU self-check

ROW_CASES = [
    case(*shape) for shape in [(1, 1), (1, 20), (3, 15), (2, 16), (7, 17), (5, 63), (13, 65), (49, 129), (2, 769)]
]
ROW_CASES += [case(6, 20, batch=3), case(130, 128, batch=2)]

MATMUL_SHAPES = [(1, 1, 1), (1, 20, 11), (2, 17, 15), (5, 16, 48), (6, 47, 49), (7, 64, 63), (13, 65, 64)]
MATMUL_SHAPES += [(1, 129, 65), (3, 767, 129), (16, 128, 128), (17, 769, 47), (49, 127, 200), (130, 260, 70)]
MATMUL_CASES = [case(*shape) for shape in MATMUL_SHAPES] + [case(*shape, tied=True) for shape in MATMUL_SHAPES]
MATMUL_CASES += [case(*plain.shape, matrix="rounded", **plain.options) for plain in MATMUL_CASES]
MATMUL_CASES += [
    case(7, 20, 60, batch=3),
    case(7, 20, 11, batch=3, tied=True),
    case(7, 20, 60, batch=3, matrix="rounded"),
]
MATMUL_CASES += [case(1, C, C), case(4, 4 * C, 96), case(800, 33, 50), case(3, 20, V, tied=True)]
MATMUL_CASES += [case(rows, 400, 800, tied=tied) for rows in (2, 9, 43) for tied in (False, True)]

FROZEN_CASES = [case(*shape, frozen=True) for shape in [(1, 20, 11), (2, 17, 15), (49, 127, 70)]]
FROZEN_CASES += [case(13, 65, 64, tied=True, frozen=True), case(13, 65, 64, matrix="rounded", frozen=True)]

QUANTISED_CASES = [case(*shape, matrix=matrix) for matrix in linear.MATRIX_BITS for shape in MATMUL_SHAPES]
for matrix in linear.MATRIX_BITS:
    QUANTISED_CASES += [
        case(7, 20, 11, batch=2, matrix=matrix, tied=True),
        case(3, 130, 20, matrix=matrix, values="mean"),
        case(2, 4 * C, 70, matrix=matrix),
    ]
for matrix in ("int8", "int4"):
    QUANTISED_CASES += [
        case(7, 256, 33, matrix=matrix, values="saturated"),
        case(1, 20, 11, matrix=matrix, shortlist=64),
        case(7, 129, 1000, matrix=matrix, shortlist=8),
        case(3, 20, 300, batch=2, matrix=matrix, shortlist=1),
        case(2, 64, V, matrix=matrix, shortlist=64),
    ]

# Sequences, tokens, heads, head size.
ATTENTION_SHAPES = [
    (1, 1, 1, 1),
    (1, 1, 5, 4),
    (3, 7, 5, 4),
    (2, 16, 2, 16),
    (1, 17, 3, 17),
    (2, 47, 1, 24),
    (1, 49, 2, 64),
]
ATTENTION_SHAPES += [(1, 64, 4, 32), (2, 65, 2, 7), (1, 129, 1, 80), (1, 33, 1, 130), (7, 5, 12, 64), (1, 300, 2, 48)]
ATTENTION_CASES = [case(*shape) for shape in ATTENTION_SHAPES] + [case(2, 70, 2, 20, values="sharp")]
# The second size is the maximum length, so sequence boundaries fall anywhere in a tile.
RAGGED_CASES = [case(*shape, ragged=True) for shape in [(5, 7, 5, 4), (9, 2, 1, 4), (3, 70, 2, 64), (4, 140, 2, 16)]]
RAGGED_CASES += [case(3, 40, 2, 20, values="sharp", ragged=True)]

EMBEDDING_CASES = [case(1, 1, 1), case(1, 11, 20), case(40, 11, 17), case(7, 11, 20, batch=3), case(300, 3, 65)]
EMBEDDING_CASES += [case(5, 70001, 3), case(64, 100, C)]
GATHER_CASES = [case(1, 1, 1), case(11, 1, 20), case(11, 40, 17), case(300, 3, 65), case(70001, 5, 3)]
SOFTMAX_CASES = [*ROW_CASES, case(20, 17, masked=True), case(3, 1025, masked=True), case(5, 9, batch=3, masked=True)]
NORM_CASES = ROW_CASES + [
    case(5, width, values=values) for values in list(layers.NORM_DISTRIBUTIONS)[1:] for width in (20, C)
]
NORM_CASES += [case(3, 20, epsilon=0.1)]
GELU_CASES = [*ROW_CASES, case(3, 19, values="extreme"), case(20, 1000, values="sweep")]
LOGIT_CASES = [case(1, 1), case(1, 11), case(7, 16), case(6, 17), case(49, 65), case(3, 1025), case(2, 70001)]
LOGIT_CASES += [
    case(5, vocabulary, values=values) for values in list(training.LOGIT_DISTRIBUTIONS)[1:] for vocabulary in (11, V)
]
VECTOR_CASES = [case(size) for size in (1, 15, 16, 17, 63, 1000, 70001)]
TEXT_CASES = [case(1, 5), case(12, 300), *(case(2000, 100, text=style) for style in text.TEXT_FRAGMENTS)]

WIDE_ROWS = [case(rows, width) for rows in (1, 9) for width in (XL_WIDTH, XL_MLP_WIDTH)] + [case(CONTEXT, 20)]
WIDE_EMBEDDINGS = [case(9, 11, XL_WIDTH), case(CONTEXT, V, 4)]
WIDE_GATHERS = [case(9, 11, XL_MLP_WIDTH), case(CONTEXT, CONTEXT, 4)]
WIDE_HEADS = [case(2, 9, XL_HEADS, 64), case(1, CONTEXT, 1, 64)]
WIDE_LOGITS = [case(2, V), case(CONTEXT, 11)]
# One row selects a GEMV kernel, and 17 rows a GEMM kernel.
WIDE_SHAPES = [shape for rows in (1, 17) for shape in [(rows, XL_MLP_WIDTH, 70), (rows, 70, XL_MLP_WIDTH)]]
WIDE_OPTIONS: list[dict[str, Any]] = [{}, {"tied": True}, {"matrix": "rounded"}]
WIDE_MATMULS = [case(*shape, **options) for shape in WIDE_SHAPES for options in WIDE_OPTIONS]
WIDE_MATMULS += [case(2, XL_WIDTH, XL_WIDTH), case(CONTEXT, 20, 33), case(2, 20, V, tied=True)]
WIDE_QUANTISED = [case(*shape, matrix=matrix) for shape in WIDE_SHAPES for matrix in linear.MATRIX_BITS]
WIDE_QUANTISED += [case(2, XL_WIDTH, 300, matrix=matrix, shortlist=8) for matrix in ("int8", "int4")]

SMOKE_CASES = [case(SMOKE_ROWS, SMOKE_WIDTH)]
SMOKE_EMBEDDINGS = [case(SMOKE_ROWS, 9, SMOKE_WIDTH)]

_OPERATIONS = [
    # Ids and copies are exact.
    OperationSpec(text.prepare_bpe_encoder, 0, TEXT_CASES, [case(100_000, 500)], wide=[case(2000, V - 257)]),
    OperationSpec(text.prepare_bpe_train, 0, TEXT_CASES, [case(20_000, 200)], wide=[case(500, V - 257)]),
    OperationSpec(
        layers.prepare_embedding, 0, EMBEDDING_CASES, [case(512, 1024, C)], WIDE_EMBEDDINGS, SMOKE_EMBEDDINGS
    ),
    # In any order of summation, the error is a few roundings of the sum of the terms' magnitudes.
    OperationSpec(
        layers.prepare_embedding_backward, 2, EMBEDDING_CASES, [case(512, 1024, C)], WIDE_EMBEDDINGS, SMOKE_EMBEDDINGS
    ),
    OperationSpec(layers.prepare_gather, 0, GATHER_CASES, [case(512, 16, C)], WIDE_GATHERS, SMOKE_EMBEDDINGS),
    OperationSpec(layers.prepare_gather_backward, 2, GATHER_CASES, [case(512, 16, C)], WIDE_GATHERS, SMOKE_EMBEDDINGS),
    # Two sums, a root and a division, then a gain of up to 2.
    OperationSpec(layers.prepare_layer_norm, 8, NORM_CASES, [case(1, C), case(512, C)], WIDE_ROWS, SMOKE_CASES),
    OperationSpec(layers.prepare_layer_norm_backward, 8, NORM_CASES, [case(512, C)], WIDE_ROWS, SMOKE_CASES),
    OperationSpec(
        linear.prepare_linear,
        4,
        MATMUL_CASES + QUANTISED_CASES,
        [
            case(1, C, 4 * C),
            case(1, C, V, tied=True),
            case(16, C, 4 * C),
            case(512, C, 3 * C),
            case(512, 4 * C, C),
            *(case(rows, C, 4 * C, matrix=matrix) for matrix in linear.MATRIX_BITS for rows in (1, 512)),
        ],
        WIDE_MATMULS + WIDE_QUANTISED,
    ),
    OperationSpec(
        linear.prepare_linear_backward,
        4,
        MATMUL_CASES + FROZEN_CASES,
        [case(512, C, 4 * C), case(128, C, 4096, tied=True), case(512, C, 4 * C, matrix="rounded")],
        WIDE_MATMULS,
    ),
    # A tanh or exp accurate to two roundings. In the backward, 1 - g loses one more, magnified by x³ / 5 up to x = 5.
    OperationSpec(layers.prepare_gelu, 4, GELU_CASES, [case(1, 4 * C), case(512, 4 * C)], WIDE_ROWS, SMOKE_CASES),
    OperationSpec(layers.prepare_gelu_backward, 24, GELU_CASES, [case(512, 4 * C)], WIDE_ROWS, SMOKE_CASES),
    # The error of a shifted score, which reaches 8, is the relative error of its exp. Then a sum and a division.
    OperationSpec(layers.prepare_softmax, 8, SOFTMAX_CASES, [case(512, 512)], WIDE_ROWS, SMOKE_CASES),
    # A score's error is the relative error of its weight, and scores reach 5. The backward chains two more products.
    OperationSpec(attention.prepare_attention, 16, ATTENTION_CASES + RAGGED_CASES, [case(1, 512, 12, 64)], WIDE_HEADS),
    OperationSpec(
        attention.prepare_attention_backward, 32, ATTENTION_CASES + RAGGED_CASES, [case(2, 256, 12, 64)], WIDE_HEADS
    ),
    OperationSpec(attention.prepare_new_cache, 16, [case(*shape) for shape in ATTENTION_SHAPES[:7]], wide=WIDE_HEADS),
    OperationSpec(
        attention.prepare_cached_attention,
        16,
        [*ATTENTION_CASES, case(5, 40, 5, 4), case(3, 130, 2, 64), case(3, 65, 5, 4, decode=True)],
        [case(1, 1024, 12, 64, decode=True), case(16, 64, 12, 64, decode=True)],
        [*WIDE_HEADS, case(2, 130, XL_HEADS, 64, decode=True)],
        [case(1, SMOKE_ROWS, 2, 64, decode=True)],
    ),
    # Correctly rounded: half an ulp. Dropout may round 1 / (1 - rate) first, and its mask must be exact.
    OperationSpec(layers.prepare_add, 0.5, ROW_CASES, [case(512, C)], WIDE_ROWS),
    OperationSpec(
        layers.prepare_dropout,
        2,
        [
            *ROW_CASES,
            *(case(9, 33, rate=rate, start=start) for rate, start in [(0.0, 0), (0.5, 77), (0.9, 2**32 - 100)]),
        ],
        [case(512, C)],
        WIDE_ROWS,
        SMOKE_CASES,
    ),
    # A long sum of exps, a log and a subtraction.
    OperationSpec(training.prepare_log_probs, 4, LOGIT_CASES, [case(64, V)], WIDE_LOGITS, SMOKE_CASES),
    OperationSpec(training.prepare_log_probs_backward, 4, LOGIT_CASES, [case(64, V)], WIDE_LOGITS, SMOKE_CASES),
    # Blocks of about a thousand may be summed in float32. A single float32 total drifts much further.
    OperationSpec(
        training.prepare_squared_norm,
        4,
        [*VECTOR_CASES, case(100, std=0), case(100, std=1e25), case(33, last=math.inf), case(33, last=math.nan)],
        [case(4_000_000)],
        smoke=[case(SMOKE_ROWS)],
    ),
    # About ten roundings in a row, which mostly cancel.
    OperationSpec(
        training.prepare_adamw,
        8,
        [
            *VECTOR_CASES,
            case(100, step=1),
            case(100, step=1, std=0),
            case(100, std=1e-8),
            case(100, step=100_000, beta2=0.999, decay=0.0),
            case(100, step=2, clip=0.25),
        ],
        [case(4_000_000)],
        smoke=[case(SMOKE_ROWS)],
    ),
    OperationSpec(
        text.prepare_penalise,
        2,
        [case(1, 1), case(11, 4), case(11, 11, penalty=0.5), case(70001, 900)],
        [case(V, 500)],
        [case(V, CONTEXT)],
        [case(SMOKE_WIDTH, SMOKE_ROWS)],
    ),
    OperationSpec(
        text.prepare_sample,
        0,
        [
            *(case(44, vocabulary) for vocabulary in (1, 2, 11, 16, 17, 65, 1000)),
            *(case(66, size, values=values) for values in ("low", "ties", "flat") for size in (4, 11, 300)),
            case(22, 11, padding=5),
            case(11, V, padding=47, values="low"),
            case(11, V, values="ties"),
            case(2, 70001, temperature=1, values="flat"),
        ],
        [case(1, V, temperature=1), case(1, V, temperature=1, top_k=40), case(1, V, temperature=1, top_p=0.9)],
        smoke=[case(5, SMOKE_WIDTH)],
    ),
]
OPERATION_SPECS = {spec.name: spec for spec in _OPERATIONS}

_CAPTURED_WEIGHTS: list[dict[str, Any]] = [{}, {"tied": True}, {"matrix": "bfloat16"}]
_SEQUENCES = [
    OperationSpec(
        sequences.prepare_attention_layer,
        None,
        smoke=[case(SMOKE_ROWS, 2, 64), case(SMOKE_ROWS, 2, 64, matrix="rounded")],
    ),
    OperationSpec(
        sequences.prepare_captured_step,
        None,
        smoke=[case(rows, SMOKE_WIDTH, **options) for options in _CAPTURED_WEIGHTS for rows in (1, SMOKE_ROWS)],
    ),
]
SEQUENCE_SPECS = {spec.name: spec for spec in _SEQUENCES}


def get_operation_spec(name: str) -> OperationSpec:
    if name not in OPERATION_SPECS:
        raise MiniGPTError(f"unknown operation {name!r}: use {', '.join(OPERATION_SPECS)}")
    return OPERATION_SPECS[name]
