"""Fetch, read and write GPT-2 checkpoints in the Hugging Face directory format, as NumPy arrays and dicts."""

from minigpt_weights.config import read_config
from minigpt_weights.files import WeightsError
from minigpt_weights.generation import GenerationConfig, read_generation_config
from minigpt_weights.read import read_tensors, validate_tensors
from minigpt_weights.sources import SHORT_NAMES, locate, resolve_source
from minigpt_weights.write import write_model

__all__ = [
    "SHORT_NAMES",
    "GenerationConfig",
    "WeightsError",
    "locate",
    "read_config",
    "read_generation_config",
    "read_tensors",
    "resolve_source",
    "validate_tensors",
    "write_model",
]
