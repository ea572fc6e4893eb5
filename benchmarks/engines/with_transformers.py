"""The adapter for transformers. As a script, it streams greedy tokens:  with_transformers DIRECTORY PROMPT COUNT"""

import sys

import numpy as np
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

from benchmarks.engines.base import Ids, InferenceEngine, ScoringEngine
from benchmarks.engines.with_pytorch import reject_emulated_bfloat16


class TransformersEngine(InferenceEngine, ScoringEngine):
    package = "transformers"

    def __init__(self, path: str, threads: int, precision: str) -> None:
        reject_emulated_bfloat16(precision)
        torch.set_num_threads(threads)
        self.model = GPT2LMHeadModel.from_pretrained(path, dtype=getattr(torch, precision), attn_implementation="sdpa")
        self.model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate_tokens(self, prompts: list[Ids], token_count: int, temperature: float) -> list[Ids]:
        ids = torch.tensor(prompts)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        sequences = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=token_count, **sampling
        )
        return sequences[:, ids.shape[1] :].tolist()

    @torch.inference_mode()
    def compute_logits(self, ids: Ids) -> np.ndarray:
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].float().numpy()

    @torch.inference_mode()
    def compute_loss(self, ids: Ids) -> float:
        window = torch.tensor([ids])
        return self.model(window, labels=window, use_cache=False).loss.item()


@torch.inference_mode()
def stream_tokens(model_directory: str, prompt: str, token_count: str) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(model_directory), GPT2LMHeadModel.from_pretrained(model_directory)
    ids, cache = tokenizer(prompt, return_tensors="pt").input_ids, None
    for _ in range(int(token_count)):
        output = model(ids, past_key_values=cache)
        ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        print(tokenizer.decode(ids[0]), end="", flush=True)


if __name__ == "__main__":
    stream_tokens(*sys.argv[1:])
