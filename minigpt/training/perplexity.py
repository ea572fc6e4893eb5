"""Sliding-window perplexity of a text that may be longer than the model's context.

The window advances by `stride` tokens, and scores only the targets that no earlier window has scored.
So every token after the first is scored exactly once. A smaller stride gives more context at a higher compute cost.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array
from minigpt.progress import create_progress_bar
from minigpt.training.corpus import Corpus, TokenDataset
from minigpt.validation import validate_integer

log = logging.getLogger("minigpt")

TOKENS_PER_BATCH = 4096
MAX_LOGGED_CHARACTERS = 5


class EvaluationResult(NamedTuple):
    perplexity: float  # exp(loss)
    loss: float  # nats per token
    bits_per_byte: float  # comparable between tokenizers, as the other two are not. NaN without a tokenizer
    tokens: int  # the number of scored targets
    skipped_characters: int  # removed from the text, because the vocabulary cannot encode them


def evaluate(
    model: Model, text: Corpus | str | Path | Iterable[str | Path], stride: int | None = None
) -> EvaluationResult:
    """Compute the perplexity of `model` on the files or directories in `text`. `stride` defaults to `n_positions`."""
    context, tokenizer = model.config.n_positions, model.tokenizer
    stride = context if stride is None else validate_integer("stride", stride, minimum=1)
    if stride > context:
        raise MiniGPTError(f"stride {stride:,} would skip tokens: the maximum is the context length, {context:,}")
    corpus = text if isinstance(text, Corpus) else Corpus([text] if isinstance(text, str | Path) else text)
    tokens = corpus.load_tokens(tokenizer, model.config.vocab_size, skip_unknown=True)
    skipped_count = tokens.skipped_characters.total()
    examples = ", ".join(repr(key) for key, _ in tokens.skipped_characters.most_common(MAX_LOGGED_CHARACTERS))
    skipped_summary = f"skipped {skipped_count:,} characters that are not in the model's vocabulary, such as {examples}"
    if len(tokens) < 2:
        cause = f": {skipped_summary}" if skipped_count else ""
        raise MiniGPTError(f"scoring needs at least 2 tokens, but the text has {len(tokens)}{cause}")
    if skipped_count:
        log.warning("%s", skipped_summary)

    model.inference_params()  # any calibration shows its own bar first
    total_loss, token_counts = 0.0, np.zeros(model.config.vocab_size, np.int64)
    with create_progress_bar("token") as bar:
        task = bar.add_task("", total=len(tokens) - 1)
        for batch, overlap in iter_sliding_windows(tokens, context, stride):
            total_loss -= float(model.score(batch)[:, overlap:].sum(dtype=np.float64))
            token_counts += np.bincount(batch[:, 1 + overlap :].ravel(), minlength=len(token_counts))
            bar.update(
                task, completed=int(token_counts.sum()), description=f"loss {total_loss / token_counts.sum():.3f}"
            )
    if not np.isfinite(total_loss):
        raise MiniGPTError("the model's log-probabilities are not finite: its weights may be corrupt")
    byte_count = 0
    if tokenizer is not None:
        token_ids = set(np.flatnonzero(token_counts).tolist()) - {
            tokenizer.eot_id
        }  # a separator is no part of the text
        byte_count = sum(int(token_counts[token_id]) * len(tokenizer.token_bytes(token_id)) for token_id in token_ids)
    loss = total_loss / int(token_counts.sum())
    bits_per_byte = total_loss / math.log(2) / byte_count if byte_count else math.nan
    return EvaluationResult(float(np.exp(loss)), loss, bits_per_byte, int(token_counts.sum()), skipped_count)


def iter_sliding_windows(tokens: TokenDataset, context: int, stride: int) -> Iterator[tuple[Array, int]]:
    """Yield (B, ≤ context + 1) batches of ids, each with the number of leading targets that are already scored."""
    yield tokens.read_windows([0], min(context + 1, len(tokens))), 0
    overlap, rows_per_batch = context - stride, max(TOKENS_PER_BATCH // context, 1)
    full_window_starts = range(stride, len(tokens) - context, stride)
    for index in range(0, len(full_window_starts), rows_per_batch):
        yield tokens.read_windows(full_window_starts[index : index + rows_per_batch], context + 1), overlap
    last_start = stride * (len(full_window_starts) + 1)
    if len(tokens) - 1 - last_start > overlap:
        yield tokens.read_windows([last_start], len(tokens) - last_start), overlap
