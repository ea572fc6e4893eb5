"""The adapter for llama.cpp's C API. llama-cpp-python's own generation loop is slower, and cannot batch."""

import llama_cpp as llama
import numpy as np

from benchmarks.engines.base import Ids, InferenceEngine


class LlamaEngine(InferenceEngine):
    package = "llama-cpp-python"

    def __init__(self, path: str, threads: int, precision: str) -> None:
        llama.llama_backend_init()
        file = f"{path}/{precision}.gguf"
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = 0
        settings.load_mode = llama.LLAMA_LOAD_MODE_NONE  # no mmap, so the page cache cannot evict the weights
        self.model = llama.llama_model_load_from_file(file.encode(), settings)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {file}")
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.single_context = self._create_context(threads, sequence_count=1, length=1024)
        self.batch_context = self._create_context(threads, sequence_count=16, length=256)
        self.batch = llama.llama_batch_init(1024, 0, 1)

    def _create_context(self, threads: int, sequence_count: int, length: int) -> llama.llama_context_p:
        settings = llama.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx, settings.n_batch = sequence_count, sequence_count * length, 1024
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        return llama.llama_init_from_model(self.model, settings)

    def _run_forward(
        self, context: llama.llama_context_p, rows: list[Ids], start: int, all_logits: bool = False
    ) -> None:
        batch, token_index = self.batch, 0
        if start == 0:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        for row, ids in enumerate(rows):
            for offset, token in enumerate(ids):
                batch.token[token_index], batch.pos[token_index] = token, start + offset
                batch.n_seq_id[token_index], batch.seq_id[token_index][0] = 1, row
                batch.logits[token_index] = all_logits or offset == len(ids) - 1
                token_index += 1
        batch.n_tokens = token_index
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _get_logits(self, context: llama.llama_context_p, row_count: int) -> np.ndarray:
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (row_count, self.vocab_size))

    def generate_tokens(self, prompts: list[Ids], token_count: int, temperature: float) -> list[Ids]:
        context = self.single_context if len(prompts) == 1 else self.batch_context
        rng = np.random.default_rng(0)
        pending_ids, position, steps = prompts, 0, []
        for _ in range(token_count):
            self._run_forward(context, pending_ids, position)
            position += len(pending_ids[0])
            steps.append([sample_token(row, temperature, rng) for row in self._get_logits(context, len(prompts))])
            pending_ids = [[token] for token in steps[-1]]
        return np.transpose(steps).tolist()

    def compute_logits(self, ids: Ids) -> np.ndarray:
        self._run_forward(self.single_context, [ids], 0, all_logits=True)
        return self._get_logits(self.single_context, len(ids))


def sample_token(logits: np.ndarray, temperature: float, rng: np.random.Generator) -> int:
    """Sample from `logits` in NumPy, since llama.cpp's samplers first copy every logit into an array of structs."""
    if not temperature:
        return int(logits.argmax())
    cumulative = np.exp((logits - logits.max()) / temperature).cumsum()
    return int(cumulative.searchsorted(np.float32(rng.random()) * cumulative[-1]))
