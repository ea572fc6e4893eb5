"""Collecting preference data: sample several completions of a prompt, and store an annotator's ranking of them."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from minigpt.alignment.models import encode_prompt
from minigpt.alignment.records import Prompt, Record, parse_ranking, read_records, wrap_record_errors
from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.generation.settings import GenerationSettings
from minigpt.training.objective import create_rng


class RankingFile:
    """An append-only JSON Lines file for `reward` and `dpo`. Each ranking is synced to disk as it is appended."""

    def __init__(self, path: Path, prompts_path: Path) -> None:
        """Open or create `path`. A new file copies the permissions of `prompts_path`, whose text it contains."""
        self.path, self._mode = path.expanduser(), prompts_path.expanduser().stat().st_mode & 0o666 | 0o600
        self._append_bytes(b"")  # fail before any annotation if the file is not writable
        text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        self.existing_records = read_records(self.path, parse_ranking) if text.strip() else []
        if self.existing_records and "(line " not in self.existing_records[-1].location.removeprefix(str(self.path)):
            raise MiniGPTError(f"{path} is one JSON list, so JSON Lines cannot be appended to it: choose another --out")
        self._pending_newline = "" if text.endswith("\n") or not text else "\n"

    def iterate_unranked_records(self, records: list[Record]) -> Iterator[tuple[int, Record]]:
        """Yield (1-based record number, record) for each of `records` whose prompt is not yet in the file."""
        ranked_counts = Counter(json.dumps(record.prompt) for record in self.existing_records)
        for record_number, record in enumerate(records, start=1):
            key = json.dumps(record.prompt)
            ranked_counts[key] -= 1
            if ranked_counts[key] < 0:
                yield record_number, record

    def append_ranking(self, prompt: Prompt, ranked: list[str]) -> None:
        line = json.dumps({"prompt": prompt, "ranked": ranked}, ensure_ascii=False)
        self._append_bytes(f"{self._pending_newline}{line}\n".encode("utf-8", "backslashreplace"))
        self._pending_newline = ""

    def _append_bytes(self, data: bytes) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab", opener=partial(os.open, mode=self._mode)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise MiniGPTError(f"cannot write {self.path}: {error.strerror}") from None


def encode_record_prompt(model: Model, record: Record, settings: GenerationSettings) -> list[int]:
    with wrap_record_errors(record.location):
        return model.create_request(encode_prompt(model, record.prompt, model.config.n_positions), settings).window


def generate_candidates(
    model: Model, prompt: list[int], count: int, settings: GenerationSettings, record_number: int
) -> list[str]:
    """Sample 2 × `count` completions of `prompt`, and return up to `count` of them after deduplication."""
    seeds = None
    if settings.seed is not None:
        seeds = create_rng(settings.seed, record_number).integers(2**62, size=2 * count).tolist()
    prompts = [prompt] * (2 * count)
    completions = model.generate_batch(prompts, settings.max_tokens, temperature=settings.temperature, seed=seeds)
    return list(dict.fromkeys(completion.text for completion in completions))[:count]


def parse_order(text: str, count: int) -> list[int]:
    """Parse `text`, such as "3 1 2", "3,1,2", "3>1>2" or "312", into `count` zero-based indices, best first."""
    digits = re.sub(r"[\s,;>]", "", text)
    if sorted(digits) != [str(number) for number in range(1, count + 1)]:
        raise MiniGPTError(f"the ranking must list each number from 1 to {count} once, best first, not {text!r:.40}")
    return [int(digit) - 1 for digit in digits]
