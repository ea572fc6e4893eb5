"""The adapter for CTranslate2, which takes tokens as strings."""

import json
from pathlib import Path

import ctranslate2
import numpy as np

from benchmarks.engines.base import Ids, InferenceEngine


class CTranslate2Engine(InferenceEngine):
    package = "ctranslate2"

    def __init__(self, path: str, threads: int, precision: str) -> None:
        self.model = ctranslate2.Generator(path, compute_type=precision, intra_threads=threads)
        self.vocabulary = json.loads(Path(path, "vocabulary.json").read_bytes())

    def generate_tokens(self, prompts: list[Ids], token_count: int, temperature: float) -> list[Ids]:
        sampling = {"sampling_topk": 0, "sampling_temperature": temperature} if temperature else {}
        outputs = self.model.generate_batch(
            [[self.vocabulary[token] for token in prompt] for prompt in prompts],
            max_length=token_count,
            end_token=[],
            include_prompt_in_result=False,  # also enables prefill in one forward pass
            **sampling,
        )
        return [output.sequences_ids[0] for output in outputs]

    def compute_logits(self, ids: Ids) -> np.ndarray:
        return np.array(self.model.forward_batch([ids]))[0]
