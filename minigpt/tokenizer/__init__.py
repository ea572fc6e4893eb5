"""Tokenizers: GPT-2's byte-pair encoding, or one token for each character."""

from minigpt.tokenizer.added_tokens import AddedToken
from minigpt.tokenizer.base import Tokenizer
from minigpt.tokenizer.bpe import BPETokenizer, train_bpe
from minigpt.tokenizer.characters import CharTokenizer
from minigpt.tokenizer.loading import load_tokenizer

__all__ = ["AddedToken", "BPETokenizer", "CharTokenizer", "Tokenizer", "load_tokenizer", "train_bpe"]
