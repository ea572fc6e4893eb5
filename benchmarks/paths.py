"""Paths of the repository, and of the peers' virtual environments and converted models."""

import hashlib
import os
import sys
from pathlib import Path

import platformdirs

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
PEERS_DIRECTORY = Path(os.environ.get("MINIGPT_CACHE") or platformdirs.user_cache_dir("minigpt"), "peers").resolve()
MINIGPT_ENVIRONMENT = "minigpt"  # the name of the environment that runs the benchmark


def get_environment_directory(environment: str) -> Path:
    return PEERS_DIRECTORY / "envs" / environment


def get_python_path(environment: str) -> Path:
    if environment == MINIGPT_ENVIRONMENT:
        return Path(sys.executable)
    return get_environment_directory(environment) / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def get_converted_model_path(model_directory: Path, name: str) -> Path:
    """Return the path of `model_directory` converted to the format `name`. The path depends on the weights."""
    file_versions = [
        (str(file.resolve()), file.stat().st_mtime_ns) for file in sorted(model_directory.glob("*.safetensors"))
    ]
    return PEERS_DIRECTORY / "models" / hashlib.sha256(repr(file_versions).encode()).hexdigest()[:12] / name
