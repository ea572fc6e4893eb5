"""The adapter for OpenVINO GenAI."""

import functools

import numpy as np
import openvino
import openvino_genai

from benchmarks.engines.base import Ids, InferenceEngine


class OpenVinoEngine(InferenceEngine):
    package = "openvino-genai"

    def __init__(self, path: str, threads: int, precision: str) -> None:
        self.path = path
        self.settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        if precision != "int8":  # by default, OpenVINO selects the precision and an 8-bit KV cache
            self.settings |= {"INFERENCE_PRECISION_HINT": precision, "KV_CACHE_PRECISION": precision}
        scheduler = openvino_genai.SchedulerConfig()  # paged attention, the faster of its two pipelines
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = 1024
        self.pipeline = openvino_genai.LLMPipeline(path, "CPU", scheduler_config=scheduler, **self.settings)

    def generate_tokens(self, prompts: list[Ids], token_count: int, temperature: float) -> list[Ids]:
        config = openvino_genai.GenerationConfig(max_new_tokens=token_count, ignore_eos=True, apply_chat_template=False)
        if temperature:
            config.do_sample, config.temperature, config.top_k = True, temperature, 0
        return self.pipeline.generate(openvino.Tensor(np.array(prompts, np.int64)), config).tokens

    @functools.cached_property
    def _infer_request(self) -> openvino.InferRequest:
        """Create an inference request with the pipeline's model and settings, since the pipeline returns no logits."""
        compiled = openvino.Core().compile_model(f"{self.path}/openvino_model.xml", "CPU", self.settings)
        return compiled.create_infer_request()

    def compute_logits(self, ids: Ids) -> np.ndarray:
        window = np.array([ids], np.int64)
        inputs = {
            "input_ids": window,
            "attention_mask": np.ones_like(window),
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        self._infer_request.reset_state()
        return self._infer_request.infer(inputs)["logits"][0]
