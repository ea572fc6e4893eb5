"""GPT-2 in explicit NumPy. The network is in model/gpt2.py, and its operations are in ops/."""

# Imported on first use (PEP 810), which keeps NumPy out of `minigpt --help`.
__lazy_modules__ = [
    "minigpt.api",
    "minigpt.backend",
    "minigpt.generation.settings",
    "minigpt.loading",
    "minigpt.model.config",
    "minigpt.training.trainer",
]

from minigpt import import_time  # noqa: F401 (records the time before any other module is loaded)
from minigpt.api import Model
from minigpt.backend import Backend, backend_class, get_backend
from minigpt.errors import MiniGPTError
from minigpt.generation.settings import Completion
from minigpt.loading import create, load
from minigpt.model.config import Config
from minigpt.training.trainer import Trainer

__all__ = [
    "Backend",
    "Completion",
    "Config",
    "MiniGPTError",
    "Model",
    "Trainer",
    "backend_class",
    "create",
    "get_backend",
    "load",
]
