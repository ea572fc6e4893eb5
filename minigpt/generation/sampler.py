"""Sample a token from each row of logits, with its own request's parameters."""

from typing import NamedTuple

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.generation.request import Request
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend


class LogitRow(NamedTuple):
    """The context of one row of logits: the tokens of `request`, followed by the tokens in `draft`."""

    request: Request
    draft: list[int]


def sample_tokens(ops: Backend, logits: Array, rows: list[LogitRow], vocab_size: int) -> list[int]:
    """Return one token id below `vocab_size` for each of `rows`. Penalties modify `logits` in place."""
    for index, (request, draft) in enumerate(rows):
        if request.settings.repetition_penalty != 1:
            seen = np.fromiter(request.seen.union(draft), np.int32)
            ops.penalise(logits[index], ops.from_numpy(seen), request.settings.repetition_penalty)
    params = [request.get_sampling_params(vocab_size, offset=len(draft)) for request, draft in rows]
    tokens = ops.sample(logits[:, :vocab_size], params)
    for index, token in enumerate(tokens):
        if token == 0 and np.isnan(ops.to_numpy(logits[index, :1])).any():  # a row of NaN always samples token 0
            raise MiniGPTError("the model's logits are not finite: its weights may be corrupt")
    return tokens
