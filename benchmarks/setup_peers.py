"""Install the peer engines in virtual environments under the cache directory, and convert a model for them.

Completed steps are skipped, so a second run resumes an interrupted one or adds another model.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.paths import (
    PEERS_DIRECTORY,
    REPOSITORY_ROOT,
    get_converted_model_path,
    get_environment_directory,
    get_python_path,
)
from minigpt_weights import WeightsError, locate

PIP_COMMANDS = {
    "torch": ["install torch transformers ctranslate2"],
    # Compile for this CPU, since prebuilt wheels omit its SIMD instructions.
    "llama": ["install --no-binary llama-cpp-python --no-cache-dir llama-cpp-python gguf safetensors"],
    # optimum installs an older transformers, and a torchvision that can break its import.
    "openvino": ["install torch openvino-genai optimum-intel nncf", "uninstall -y torchvision"],
}

OPTIMUM = "optimum.commands.optimum_cli export openvino --task text-generation-with-past --model {source} {out}"
CONVERSIONS = {
    "torch": {"ctranslate2": "ctranslate2.converters.transformers --model {source} --output_dir {out}"},
    "llama": {"gguf": "benchmarks.engines.write_gguf {source} {out}"},
    "openvino": {f"openvino-{weights}": f"{OPTIMUM} --weight-format {weights}" for weights in ("fp32", "int8")},
}


def run_command(*command: str | Path) -> None:
    print("+", *command, file=sys.stderr)
    subprocess.run(command, check=True, cwd=REPOSITORY_ROOT)


def install_environment(environment: str) -> None:
    marker_file = get_environment_directory(environment) / "installed"
    if not marker_file.exists():
        run_command(sys.executable, "-m", "venv", marker_file.parent)
        for command in PIP_COMMANDS[environment]:
            run_command(get_python_path(environment), "-m", "pip", *command.split())
        marker_file.touch()


def convert_model(environment: str, source: Path) -> None:
    for name, command in CONVERSIONS[environment].items():
        output_directory = get_converted_model_path(source, name)
        if not output_directory.exists():
            staging_directory = output_directory.with_suffix(".unfinished")
            shutil.rmtree(staging_directory, ignore_errors=True)
            output_directory.parent.mkdir(parents=True, exist_ok=True)
            run_command(
                get_python_path(environment),
                "-m",
                *(argument.format(source=source, out=staging_directory) for argument in command.split()),
            )
            staging_directory.rename(output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.setup_peers", description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--only", nargs="+", choices=list(PIP_COMMANDS), default=list(PIP_COMMANDS))
    options = parser.parse_args()
    try:
        source = locate(options.model).resolve()
    except WeightsError as error:
        sys.exit(str(error))
    failed_environments = []
    for environment in options.only:
        try:
            install_environment(environment)
            convert_model(environment, source)
        except subprocess.CalledProcessError:
            failed_environments.append(environment)
    if failed_environments:
        sys.exit(f"could not set up {', '.join(failed_environments)} (see above); the benchmarks run without them")
    print(f"Ready in {PEERS_DIRECTORY}. Delete that directory to remove the peers.")


if __name__ == "__main__":
    main()
