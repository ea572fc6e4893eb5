"""Default values shared by the CLI and the Python API. This module has no imports, to minimise `--help` latency."""

DEFAULT_MODEL = "hf://gpt2"  # OpenAI's GPT-2, even if the working directory holds a model named gpt2
