"""Write the fixtures of one stored format: `python write_fixtures.py OUTPUT_DIRECTORY`, with that release installed.

Runs record absolute paths, so `expected.json` records the original output directory.
"""

import json
import os
import shutil
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import minigpt
from minigpt.alignment import load_reward
from minigpt.tokenizer import CharTokenizer

ANIMALS = ["cat", "dog", "hen", "cow", "fox", "owl", "bee", "ant", "elk", "yak", "pig", "rat"]
PROBE_IDS = [1, 2, 3, 4]
COMMON_OPTIONS = "--steps 4 --stop-at 2 --eval-every 2 --batch 4 --learning-rate 0.01 --warmup 1"
NEW_MODEL_OPTIONS = "--layers 1 --heads 2 --width 8 --context 16 --eval-tokens 64"
RUNS = {
    "train": f"train first.txt second.txt {NEW_MODEL_OPTIONS} --dropout 0.1",
    "train-bpe": f"train first.txt {NEW_MODEL_OPTIONS} --tokenizer bpe --vocab 270",
    "fine-tune": "train first.txt --model model --context 16 --eval-tokens 64",
    "sft": "sft examples.jsonl --model model",
    "reward": "reward pairs.jsonl --model sft",
    "dpo": "dpo pairs.jsonl --model sft",
    "ppo": "ppo prompts.txt --model sft --reward reward --max-tokens 4",
}


def run_command(arguments, stdin=""):
    command = [sys.executable, "-m", "minigpt", *arguments.split(), "--backend", "numpy"]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def write_inputs():
    def write_lines(name, lines):
        Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    write_lines("first.txt", (f"the {first} sees the {second}." for first in ANIMALS[:4] for second in ANIMALS))
    write_lines("second.txt", (f"no {first} is a {second}." for first in ANIMALS[4:7] for second in ANIMALS))
    write_lines("prompts.txt", (f"a {name}?" for name in ANIMALS))
    write_lines("examples.jsonl", (json.dumps({"instruction": f"a {name}?", "output": name}) for name in ANIMALS))
    pairs = ({"prompt": f"a {name}?", "chosen": name, "rejected": "no"} for name in ANIMALS)
    write_lines("pairs.jsonl", map(json.dumps, pairs))
    tokenizer = CharTokenizer.from_text(string.ascii_lowercase + " .?\n")
    config = minigpt.Config(tokenizer.vocab_size, 48, 8, 1, 2)
    minigpt.create(config, "numpy", tokenizer=tokenizer, init_std=0.3).save("model")


def compute_logits(directory):
    return minigpt.load(directory, "numpy").logits(PROBE_IDS)[-1, :8].tolist()


def main():
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_inputs()
    expected = {"directory": str(Path.cwd()), "ids": PROBE_IDS, "logits": {"model": compute_logits("model")}}
    expected["resumed"] = {}
    for name, arguments in RUNS.items():
        run_command(f"{arguments} {COMMON_OPTIONS} --out {name}")
        Path(name, "loss.png").unlink(missing_ok=True)
        expected["logits"][name] = compute_logits(name)
        with tempfile.TemporaryDirectory() as temporary_directory:
            copy = shutil.copytree(name, Path(temporary_directory, name))
            subcommand = arguments.split()[0]
            metrics = json.loads(run_command(f"{subcommand} --out {copy} --resume --json"))
            values = {key: value for key, value in metrics.items() if key.startswith("val_") or key == "grad_norm"}
            expected["resumed"][name] = {"subcommand": subcommand, "metrics": values}
    expected["reward"] = load_reward("reward", "numpy")("a cat?", "cat")
    run_command(
        "rank prompts.txt --model sft --out rankings.jsonl --answers 2 --max-tokens 4 --seed 0", "2 1\n1 2\nq\n"
    )
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
