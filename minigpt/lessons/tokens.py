"""Byte-pair encoding: train a vocabulary one merge at a time, and show how GPT-2 tokenizes case and whitespace."""

from collections.abc import Iterable

from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.loading import read_tokenizer
from minigpt.tokenizer import BPETokenizer, Tokenizer, train_bpe

DATA = "a text"
SPELLINGS = [" hello", "hello", " Hello", "Hello", " HELLO", "HELLO", "  hello", " helo", " strawberry", "strawberry"]


def run(lesson: Lesson) -> Findings:
    return {**trace_merges(lesson), "spellings": compare_spellings(lesson)}


def trace_merges(lesson: Lesson) -> Findings:
    text = lesson.text[: lesson.pick(2_000_000, quick=50_000)]
    train_text = text[: len(text) * 9 // 10]
    test_text = text[len(text) * 9 // 10 :]
    tokenizer = train_bpe(train_text, 257 + lesson.pick(2000, quick=300), lesson.ops)
    total_merges = len(tokenizer.merges)
    if total_merges < 10:
        raise MiniGPTError(f"--data is too short: it must allow at least 10 BPE merges, not {total_merges}")

    def apply_bpe_merges(text: str, merge_count: int) -> list[int]:
        """Encode `text` with only the first `merge_count` merges."""
        return list(map(int, lesson.ops.bpe_encoder(tokenizer.byte_ids, tokenizer.merges[:merge_count])(text)))

    lesson.say(f"Learning from {len(train_text):,} characters, the commonest pair first (· is a space):")
    ranks = sorted({*range(1, 11), *(rank for rank in (30, 100, 300, 1000) if rank < total_merges), total_merges})
    merges = {rank: format_tokens(tokenizer, tokenizer.merges[rank - 1].tolist()) for rank in ranks}
    lesson.table(["merge", "left", "right", "new token"], [[rank, *merge] for rank, merge in merges.items()])

    phrase = " ".join(max(test_text.split("\n"), key=len).split()[:7])[:32]
    stages: list[Findings] = []
    for size in [0, *(rank for rank in ranks if rank >= 10)]:
        bytes_per_token = {
            name: len(part.encode()) / len(apply_bpe_merges(part, size))
            for name, part in [("learned", train_text), ("test", test_text)]
        }
        stages.append(
            {
                "merges": size,
                "bytes_per_token": bytes_per_token,
                "phrase": format_tokens(tokenizer, apply_bpe_merges(phrase, size)),
            }
        )
    lesson.say("On the last tenth of the text, which it has not seen:")
    lesson.table(
        ["merges", "bytes per token", "a phrase"],
        [[stage["merges"], f"{stage['bytes_per_token']['test']:.2f}", " ".join(stage["phrase"])] for stage in stages],
    )
    with lesson.figure("growth", size=(5.6, 2.8)) as axes:
        for part, name in ("learned", "the text it learned from"), ("test", "the test text"):
            axes.plot([s["merges"] for s in stages], [s["bytes_per_token"][part] for s in stages], "o-", label=name)
        axes.set(title="The first merges buy the most", xlabel="merges", ylabel="bytes per token")
        axes.legend()
    return {"merges": merges, "stages": stages}


def compare_spellings(lesson: Lesson) -> Findings:
    """Encode variants of two words. Case and leading spaces give them unrelated token ids."""
    tokenizer = lesson.model.tokenizer if isinstance(lesson.model, Model) else read_tokenizer(lesson.model, lesson.ops)
    if not isinstance(tokenizer, BPETokenizer):
        raise MiniGPTError(f"--model must have a BPE tokenizer, as gpt2 does, not {type(tokenizer).__name__}")
    ids_by_spelling = {word: tokenizer.encode(word).tolist() for word in SPELLINGS}
    lesson.say("In the model's own vocabulary, case and spaces change the ids:")
    lesson.table(
        ["text", "tokens", "ids"],
        [[f'"{word}"', " ".join(format_tokens(tokenizer, ids)), ids] for word, ids in ids_by_spelling.items()],
    )
    return ids_by_spelling


def format_tokens(tokenizer: Tokenizer, ids: Iterable[int]) -> list[str]:
    return [tokenizer.token_bytes(token_id).decode(errors="backslashreplace").replace(" ", "·") for token_id in ids]
