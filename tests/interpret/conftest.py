import numpy as np
import pytest

from minigpt.interpret import Table
from minigpt.tokenizer import CharTokenizer


@pytest.fixture(scope="module")
def model(tiny_model, backend):
    return tiny_model(backend, tokenizer=CharTokenizer.from_text("\n abcdefghi"))


@pytest.fixture(scope="session")
def table():
    """Return a table whose class 0 mostly uses the letters a to d, and class 1 f to i."""
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    letters = [list("abcdabcde"), list("fghifghie")]
    return Table(["".join(rng.choice(letters[label], rng.integers(5, 12))) for label in labels], labels)
