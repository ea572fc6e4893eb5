"""Invocations of tokenization and sampling. Their token ids must match exactly."""

import functools
import itertools

import numpy as np

from minigpt.ops import bpe
from minigpt.ops.randomness import derive_key
from minigpt.ops.sampling import SamplingParams
from minigpt.parity.inputs import InputFactory, Invocation
from minigpt.parity.invocations import create_in_place_invocation

# By `text`: the strings that are concatenated at random.
TEXT_FRAGMENTS = {
    "words": [*"etaoinshrdlu", *"    ", "th", "ing", " the", ", ", ". ", "'s"],
    "edge_cases": [*"ab1 \n\t\r\x1c\x00\u00a0\u2003\u0301'!éß٣中😀", "  ", "'ll", "'S", "'re", "<|endoftext|>"],
    "repeats": ["a"] * 9 + ["b"],
}
# The temperature, top-k and top-p that the rows of a mixed batch take in turn.
MIXED_SAMPLING_PARAMS = [
    (0.8, None, 1),
    (0, None, 1),
    (1, 3, 1),
    (1, None, 0.75),
    (2, 40, 0.9),
    (1e-40, None, 1),
    (1, 1, 1),
    (1, None, 1e-12),
    (0.01, None, 1),
    (100, 5, 0.5),
    (5, None, 0.99),
]


def prepare_bpe_encoder(factory: InputFactory, characters: int, merges: int, *, text: str = "words") -> Invocation:
    """Prepare a call that builds a new BPE encoder each time, so that its word cache is initially empty."""
    new_ids = factory.create_rng("ids").permutation(256 + merges).astype(np.int32)  # ids are independent of merge ranks
    byte_ids, rules = new_ids[:256], new_ids[_train_merges(text, merges)]
    sample = _generate_text(factory.create_rng("text"), text, characters)

    def run_operation() -> dict[str, bpe.Ids]:
        encode = factory.ops.bpe_encoder(byte_ids, rules)
        return {"ids": encode(sample), "ids of the empty string": encode("")}

    return Invocation(run_operation, bytes=len(sample.encode("utf-8")), on_host=True)


def prepare_bpe_train(factory: InputFactory, characters: int, merges: int, *, text: str = "words") -> Invocation:
    sample = _generate_text(factory.create_rng("text"), text, characters)
    chunks = [sample[: characters // 3], "", sample[characters // 3 :]]
    size = len(sample.encode("utf-8"))
    return Invocation(lambda: {"merges": factory.ops.bpe_train(iter(chunks), merges)}, bytes=size, on_host=True)


def _generate_text(rng: np.random.Generator, style: str, characters: int) -> str:
    fragments = TEXT_FRAGMENTS[style]
    return "".join(fragments[index] for index in rng.integers(len(fragments), size=characters))[:characters]


@functools.cache
def _train_merges(style: str, merges: int) -> bpe.Ids:
    return bpe.bpe_train([_generate_text(np.random.default_rng(0), style, 5000)], merges)


def prepare_penalise(factory: InputFactory, vocabulary: int, seen: int, *, penalty: float = 1.3) -> Invocation:
    logits = factory.add_normal("logits", vocabulary, std=3, access="updated")
    ids = factory.add_input("seen", factory.create_rng("seen").permutation(vocabulary)[:seen])
    return create_in_place_invocation(
        lambda: factory.ops.penalise(logits, ids, penalty), {"logits": 0}, bytes=12 * ids.size
    )


def prepare_sample(
    factory: InputFactory,
    rows: int,
    vocabulary: int,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float = 1,
    padding: int = 0,
    values: str = "normal",
) -> Invocation:
    """Prepare sampling, with per-row parameters if `temperature` is None, and `padding` out-of-vocabulary logits."""
    logits = factory.sample_normal("logits", (rows, vocabulary + padding), std=3)
    logits = {"normal": logits, "low": logits - 100, "ties": np.round(logits / 3), "flat": 0 * logits + 1}[values]
    logits[:, vocabulary:] = 1e3
    backend_logits = factory.add_input("logits", logits)[:, :vocabulary]
    settings = MIXED_SAMPLING_PARAMS if temperature is None else [(temperature, top_k, top_p)]
    sampling_params = [
        SamplingParams(float(t), min(k or vocabulary, vocabulary), float(p), derive_key(factory.seed, row))
        for row, (t, k, p) in zip(range(rows), itertools.cycle(settings))
    ]
    return Invocation(lambda: {"tokens": factory.ops.sample(backend_logits, sampling_params)}, on_host=True)
