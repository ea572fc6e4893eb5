"""Fixtures that any test may use, and the isolation of all tests from the user's environment variables."""

import functools
import importlib
import os
import re
import sys
import tempfile
from dataclasses import replace
from typing import NamedTuple

import platformdirs
import pytest
from hypothesis import HealthCheck, settings

import minigpt
import minigpt_weights
from minigpt.backend import BACKEND_NAMES
from minigpt.cli import main
from minigpt.testing import create_random_model
from minigpt.tokenizer import CharTokenizer

# HYPOTHESIS_PROFILE=thorough searches longer, and somewhere new each time.
settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

TINY = minigpt.Config(vocab_size=11, n_positions=16, n_embd=20, n_layer=2, n_head=5)
ALPHABET = "\n abcdefghi"  # the tokens of `tiny_directory`, in order

HUB_VARIABLES = re.compile(r"(HF|HUGGINGFACE|HUGGING_FACE|TRANSFORMERS)_.*|(HTTPS?|ALL|NO)_PROXY", re.IGNORECASE)
OTHER_VARIABLES = re.compile(
    r"MINIGPT_(?!TEST_).*|(NUMBA|OPENAI|TOKENIZERS|UVICORN|TYPER|TTY|PMI|PMIX|OMPI_COMM|SLURM)_.*|MPI_LOCAL.*|MPLBACKEND"
    r"|(NO|FORCE)_COLOR|CLICOLOR.*|COLORTERM|PY(THON)?_COLORS|GITHUB_ACTIONS|COLUMNS|LINES|TERMINAL_WIDTH"
)


def pop_variables(pattern):
    return {name: os.environ.pop(name) for name in list(os.environ) if pattern.fullmatch(name)}


def set_hub_variables(variables):
    """Replace the hub and proxy environment variables with `variables`, for this process and its children."""
    previous = pop_variables(HUB_VARIABLES)
    os.environ.update(variables)
    if previous != variables and "huggingface_hub.constants" in sys.modules:  # it reads them on import
        importlib.reload(sys.modules["huggingface_hub.constants"])
        sys.modules["huggingface_hub"].close_session()  # its HTTP client holds the proxy settings


EMPTY_HUB_HOME = tempfile.TemporaryDirectory(prefix="minigpt-tests-")
OFFLINE_HUB_VARIABLES = {"HF_HOME": EMPTY_HUB_HOME.name, "HF_HUB_OFFLINE": "1"}
USER_HUB_VARIABLES = pop_variables(HUB_VARIABLES)
pop_variables(OTHER_VARIABLES)
set_hub_variables(OFFLINE_HUB_VARIABLES)
os.environ["TERM"] = "xterm"
# Compiled kernels persist between runs, apart from the user's own cache.
os.environ["MINIGPT_CACHE"] = os.environ.get("MINIGPT_TEST_CACHE") or platformdirs.user_cache_dir("minigpt-tests")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Expose the user's hub cache, credentials and proxies only if `item` is marked `weights`."""
    set_hub_variables(USER_HUB_VARIABLES if item.get_closest_marker("weights") else OFFLINE_HUB_VARIABLES)


def pytest_unconfigure():
    EMPTY_HUB_HOME.cleanup()


@pytest.fixture(scope="session", params=BACKEND_NAMES[::-1])
def backend(request):
    """Parametrise a test over the backend names. Only the GPU backend may be unavailable."""
    if request.param not in ("numpy", "numba"):
        try:
            minigpt.get_backend(request.param)
        except minigpt.MiniGPTError as error:
            pytest.skip(str(error))
    return request.param


@pytest.fixture(scope="session")
def ops(backend):
    return minigpt.get_backend(backend)


@pytest.fixture(scope="session")
def tiny_model():
    """Return a factory of small models: tiny_model(backend, precision, tokenizer=..., **config_overrides).

    All its parameters are random and large. With the default initialisation, biases are zero and attention is uniform.
    """

    def create_model(backend="numpy", precision="float32", *, tokenizer=None, seed=0, **overrides):
        return create_random_model(replace(TINY, **overrides), backend, precision, seed, tokenizer, std=0.25)

    return create_model


@pytest.fixture(scope="session")
def tiny_directory(tiny_model, tmp_path_factory):
    """Return the read-only directory of a tiny model with a character tokenizer over ALPHABET."""
    directory = tmp_path_factory.mktemp("tiny")
    tiny_model(tokenizer=CharTokenizer.from_text(ALPHABET)).save(directory)
    return directory


@pytest.fixture(scope="session")
def locate_real_model():
    """Return a function from model name to directory. It skips the test if offline, so mark the test `weights`."""

    @functools.cache
    def locate_cached_model(name):
        try:
            return minigpt_weights.locate(name)
        except minigpt_weights.WeightsError as error:
            return str(error)

    def locate_model(name="gpt2"):
        result = locate_cached_model(name)
        return pytest.skip(result) if isinstance(result, str) else result

    return locate_model


@pytest.fixture(scope="session")
def gpt2_directory(locate_real_model):
    return locate_real_model("gpt2")


@pytest.fixture(scope="module")
def gpt2(gpt2_directory):
    """Load pretrained GPT-2 on the fastest backend. Tests must not modify its weights."""
    return minigpt.load(gpt2_directory)


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command in-process: cli("generate", "abc", "--model", directory)."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return CommandResult(exit.value.code or 0, *capsys.readouterr())

    return run_command
