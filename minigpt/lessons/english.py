"""The default corpus: the language reference that `help()` displays, by the Python Software Foundation."""

import functools
import re
from pydoc_data.topics import topics


@functools.cache
def english() -> str:
    """Return about 250 kB of ASCII prose, one paragraph per line. It differs slightly between Python versions."""
    text = "\n\n".join(topics.values()).translate(str.maketrans("“”‘’—–", "\"\"''--"))
    paragraphs = (" ".join(block.split()) for block in re.split(r"\n\s*\n", text))
    return "".join(
        dict.fromkeys(f"{paragraph}\n" for paragraph in paragraphs if _is_prose(paragraph))
    )  # the reference repeats whole sections


def _is_prose(paragraph: str) -> bool:
    """Return whether `paragraph` is prose rather than code, a heading or a table."""
    letter_count = sum(character.isalpha() or character == " " for character in paragraph)
    return (
        len(paragraph) > 40 and paragraph.isascii() and paragraph[-1] in ".:)" and letter_count > 0.85 * len(paragraph)
    )
