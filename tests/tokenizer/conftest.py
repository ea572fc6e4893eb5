import pytest

import minigpt
from minigpt.tokenizer import train_bpe

CORPUS = "The cat's hat isn't the cat. # # ## We'll see 1,234 cats:\n\n  déjà vu, 日本語の猫 😀😀, and the rest.\n" * 3


@pytest.fixture(scope="session")
def corpus():
    return CORPUS


@pytest.fixture(scope="session")
def bpe(ops):
    """Train a small BPE tokenizer on each backend."""
    return train_bpe(CORPUS, 300, ops)


@pytest.fixture(scope="session")
def reference():
    return minigpt.get_backend("numpy")
