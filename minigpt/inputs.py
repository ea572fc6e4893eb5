"""Convert input text or token ids to a validated array of ids."""

from typing import Any

from minigpt.errors import MiniGPTError
from minigpt.model.config import Config
from minigpt.ops.arrays import Array
from minigpt.tokenizer import Tokenizer
from minigpt.validation import validate_token_ids


class InputEncoder:
    def __init__(self, config: Config, tokenizer: Tokenizer | None) -> None:
        self.config, self.tokenizer = config, tokenizer

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise MiniGPTError("this model has no tokenizer, so it works on token ids only")
        return self.tokenizer

    def encode_ids(self, text_or_ids: Any, dimensions: tuple[int, ...], allow_special: bool = False) -> Array:
        """Encode `text_or_ids` as an id array of any length, whose `ndim` must be in `dimensions`."""
        ids = text_or_ids
        if isinstance(text_or_ids, str):
            ids = self.require_tokenizer().encode(text_or_ids, allow_special=allow_special)
        elif self.tokenizer and self.tokenizer.token_count > self.config.vocab_size:
            self.tokenizer.validate_embedding_rows(validate_token_ids(ids, self.tokenizer.token_count, dimensions))
        return validate_token_ids(ids, self.config.vocab_size, dimensions)

    def encode_rows(
        self,
        text_or_ids: Any,
        dimensions: tuple[int, ...],
        min_length: int,
        max_length: int,
        allow_special: bool = False,
    ) -> Array:
        """Encode `text_or_ids` as an id array whose row length must be from `min_length` to `max_length`."""
        ids = self.encode_ids(text_or_ids, dimensions, allow_special)
        if ids.shape[-1] > max_length:
            raise MiniGPTError(
                f"the input has {ids.shape[-1]:,} tokens, but the model's context holds {self.config.n_positions:,}"
            )
        if min_length and isinstance(text_or_ids, str) and not text_or_ids:
            raise MiniGPTError("the text is empty")
        if min_length and (ids.shape[-1] < min_length or ids.size == 0):
            raise MiniGPTError(f"the input has shape {ids.shape}, but needs a row of {min_length} or more tokens")
        return ids

    def encode_prompt(self, prompt: Any, allow_special: bool) -> list[int]:
        """Encode `prompt` as ids. If it is empty, use the end-of-text token, or a newline if there is none."""
        ids: list[int] = self.encode_ids(prompt, (1,), allow_special).tolist()
        if ids:
            return ids
        if self.tokenizer is None:
            raise MiniGPTError("the prompt is empty, and this model has no tokenizer to supply a start token")
        if self.tokenizer.eot_id is not None:
            return [self.tokenizer.eot_id]
        try:
            return list(self.tokenizer.encode("\n").tolist())
        except MiniGPTError:
            raise MiniGPTError(
                "the prompt is empty, and the vocabulary has no end-of-text token or newline to start from"
            ) from None
