"""End-to-end tests of the subcommands."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import special

import minigpt
from minigpt.cli.output import escape_text, format_bar
from minigpt.tokenizer import CharTokenizer


@pytest.fixture
def model_arguments(tiny_directory):
    return ["--model", tiny_directory, "--backend", "numpy"]


@pytest.fixture(scope="module")
def model(tiny_directory):
    return minigpt.load(tiny_directory, "numpy")


def set_stdin(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))


def test_generate_prints_text_and_logs_backend(cli, tiny_directory, model, backend):
    code, out, err = cli("generate", "abc", "--model", tiny_directory, "--backend", backend, "--seed", 0)
    assert (code, out) == (0, model.generate("abc", seed=0).text + "\n")
    assert f"backend: {backend}, float32" in err
    assert ("--backend numpy" in err) == (backend != "numpy")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--max-tokens 5", {"max_tokens": 5}),
        ("--temperature 3", {"temperature": 3}),
        ("--top-k 2", {"top_k": 2}),
        ("--top-p 0.3", {"top_p": 0.3}),
        ("--repetition-penalty 5", {"repetition_penalty": 5}),
        ("--stop a --stop b --stop c", {"stop": ["a", "b", "c"]}),
    ],
)
def test_generate_applies_sampling_option(cli, model_arguments, model, flags, options):
    result = json.loads(cli("generate", "abc", *model_arguments, "--seed", 1, "--json", *flags.split()).out)
    expected = model.generate("abc", seed=1, **options)
    assert [result[key] for key in ("text", "ids", "finish_reason")] == [
        expected.text,
        list(expected.ids),
        expected.finish_reason,
    ]
    assert expected.text != model.generate("abc", seed=1).text


def test_generate_combines_truncate_echo_and_speculative(cli, model_arguments, model):
    prompt = "abcdefghi" * 2
    out = cli("generate", prompt, *model_arguments, "--seed", 0, "--truncate", "--echo", "--speculative").out
    assert out == prompt + model.generate(prompt[-16:], seed=0).text + "\n"


def test_stdin_accepts_bom_and_crlf_and_rejects_utf16(cli, model_arguments, monkeypatch):
    set_stdin(monkeypatch, "\ufeffab\r\nc".encode())
    assert json.loads(cli("tokenize", "-", *model_arguments, "--json").out)["tokens"] == ["a", "b", "\n", "c"]
    set_stdin(monkeypatch, "abc".encode("utf-16"))
    assert "not UTF-8" in cli("tokenize", "-", *model_arguments).err


def test_next_lists_top_softmax_probabilities(cli, model_arguments, model):
    probs = special.softmax(model.logits(model.tokenizer.encode("abc"))[-1])
    rows = json.loads(cli("next", "abc", *model_arguments, "--top", 3, "--json").out)
    assert [row["id"] for row in rows] == np.argsort(-probs)[:3].tolist()
    assert [row["probability"] for row in rows] == pytest.approx(np.sort(probs)[::-1][:3], rel=1e-4)
    lines = cli("next", "abc", *model_arguments, "--top", 99).out.splitlines()
    assert len(lines) == 1 + 11
    assert f"{probs.max():.1%}  {'█' * 30}" in lines[1]


def test_tokenize_aligns_ids_and_wraps_lines(cli, model_arguments, monkeypatch):
    monkeypatch.setenv("COLUMNS", "8")
    assert cli("tokenize", "ai b\n", *model_arguments).out.splitlines() == ["a i  · b", "2 10 1 3", r"\n", "0"]


def test_next_escapes_markup_and_control_characters(cli, tiny_model, tmp_path):
    tiny_model(tokenizer=CharTokenizer({"\x1b": 0, "[/b]": 1, ":smile:": 2, "a": 3})).save(tmp_path)
    out = cli("next", "a", "--model", tmp_path, "--backend", "numpy").out
    assert {line.split()[0] for line in out.splitlines()[1:]} == {r'"\x1b"', '"[/b]"', '":smile:"', '"a"'}
    assert escape_text("é".encode()[:1]) == r"\xc3"
    assert [format_bar(fraction, 2) for fraction in (0, 0.25, 1)] == ["", "▌", "██"]


def test_convert_requires_force_to_overwrite(cli, tiny_directory, model, tmp_path):
    out = tmp_path / "new" / "model"
    assert cli("convert", tiny_directory, "--out", out).code == 0
    assert minigpt.load(out, "numpy").generate("abc", seed=0).text == model.generate("abc", seed=0).text
    assert "not empty" in cli("convert", tiny_directory, "--out", out).err
    assert "is a file" in cli("convert", tiny_directory, "--out", out / "config.json").err
    assert json.loads(cli("convert", out, "--out", out, "--force", "--json").out)["parameters"] == model.n_parameters


def test_info_reports_backend_details(cli):
    info = json.loads(cli("info", "--json").out)
    numba = info["backends"]["numba"]
    assert info["auto"] == minigpt.get_backend().name
    ops = minigpt.get_backend("numba")
    assert numba == {"available": True, **ops.describe(), "precisions": list(ops.precisions)}
    assert f"instructions {numba['instructions']} " in " ".join(cli("info").out.split())


def test_check_reports_error_and_tolerance(cli, backend):
    code, out, _ = cli("check", "--backend", backend, "--op", "gelu_backward", "--shape", "3x20", "--json")
    report = json.loads(out)
    assert (code, report["passed"]) == (0, True)
    assert [(row["against"], row["case"]) for row in report["checks"]] == [
        ("reference", "3×20"),
        ("differences", "3×20"),
    ]
    assert all(0 < row["error"] < row["tolerance"] for row in report["checks"])


def test_check_accepts_saved_model(cli, model_arguments):
    code, out, _ = cli("check", "--op", "add", *model_arguments)
    assert code == 0
    assert all(f"model {part}" in out for part in ("logits", "decoding", "gradients", "generation", "backward"))


@pytest.mark.parametrize("base", ["numpy", "numba"])
def test_check_fails_for_incorrect_backend_in_working_directory(cli, tmp_path, monkeypatch, base):
    source = f"import minigpt\nclass Relu(minigpt.backend_class({base!r})):\n def gelu(self, x): return x * (x > 0)\n"
    (tmp_path / f"on_{base}.py").write_text(source, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    code, out, err = cli("check", "--backend", f"on_{base}:Relu", "--op", "gelu", "--op", "add", "--shape", "2,5")
    assert (code, err.splitlines()[-1]) == (1, "error: mismatch in gelu")
    assert "MISMATCH" in out
    assert "gelu at 2×5" in out
    assert "1 of 2 checks pass" in out
    inherited = out.split(f"Inherited from {base}: ")[1].split("\n\n")[0].replace(",", " ").split()
    assert "linear" in inherited
    assert "gelu" not in inherited


def test_bench_reports_flop_rate(cli):
    arguments = ["bench", "--op", "linear", "--shape", "2,20,11", "--seconds", 0]
    rows = json.loads(cli(*arguments, "--json").out)
    assert [row["backend"] for row in rows][:2] == ["numpy", "numba"]
    assert all(row["gflop_per_second"] == pytest.approx(880 / row["seconds"] / 1e9) for row in rows)
    out = cli(*arguments, "--precision", "int8").out
    assert all(word in out for word in ("GB/s", "GFLOP/s", "2×20×11", "int8"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate abc --temperature -2", "temperature"),
        ("generate abc --temperature nan", "temperature"),
        ("generate abc --threads 0", "threads"),
        ("generate abc --backend fast", "'fast'"),
        ("generate abc --precision int3", "'int3'"),
        ("generate abc --model missing", "'missing'"),
        ("generate xyz", "'x'"),
        ("generate " + "a" * 17, "17 tokens"),
        ("next " + "a" * 17, "17 tokens"),
        ("next abc --top 0", "--top"),
        ("tokenize abc --model missing", "'missing'"),
        ("check --op gleu", "'gleu'"),
        ("check --shape 1,2", "--op"),
        ("check --op linear --shape 1,2", "rows,inputs,outputs"),
        ("check --op gelu --shape 0,2", "at least 1"),
        ("check --op gelu --shape 1.5,2", "integers"),
        ("check --op gelu --shape 9999999999,9999999999", "too large"),
        ("bench --op gelu --precision int8", "--op gelu has no benchmark case for --precision int8"),
    ],
)
def test_invalid_input_prints_one_line_error(cli, model_arguments, arguments, cause):
    command, *flags = arguments.split()
    code, out, err = cli(command, *model_arguments, *flags) if command != "bench" else cli(command, *flags)
    (message,) = [line for line in err.splitlines() if not line.startswith(("model: ", "backend: "))]
    assert (code, out) == (1, "")
    assert message.startswith("error: ")
    assert cause in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate -n many", "--max-tokens"),
        ("generate hello world", "world"),
        ("generat", "'generate'"),
        ("convert gpt2", "--out"),
        ("serve --slots 100000000000000000", "--slots"),
    ],
)
def test_usage_error_prints_one_line_error(cli, arguments, cause):
    code, out, err = cli(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ")
    assert cause in err


@pytest.mark.parametrize("arguments", [[], ["inspect"]])
def test_missing_subcommand_prints_help(cli, arguments):
    code, out, err = cli(*arguments)
    assert (code, err) == (2, "")
    assert "Usage" in out


def test_control_characters_are_escaped_only_on_terminal(cli, tiny_model, tmp_path, monkeypatch):
    tiny_model(tokenizer=CharTokenizer.from_text("\x1b[2J\ufffd")).save(tmp_path)
    arguments = "generate", "\x1b[2J\udcff", "-m", tmp_path, "--backend", "numpy", "--seed", 0, "--temperature", 99
    piped = cli(*arguments, "--echo").out
    assert piped.startswith("\x1b[2J\ufffd")
    assert piped.count("\x1b") > 1
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli(*arguments).out.replace("\x1b[1m", "").replace("\x1b[0m", "") == piped.replace("\x1b", r"\x1b")


@pytest.mark.parametrize("stream", ["stdin", "stdout", "stderr"])
def test_command_runs_with_closed_standard_stream(cli, model_arguments, monkeypatch, stream):
    with monkeypatch.context() as patch:
        set_stdin(patch, b"")
        patch.setattr(sys, stream, None)
        code, out, _ = cli("tokenize", "-", *model_arguments, "--json")
        getattr(sys, stream).close()
    assert (code, out) == (0, "" if stream == "stdout" else '{"ids": [], "tokens": []}\n')


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_prints_one_line_error():
    with Path("/dev/full").open("wb") as full_device:
        process = subprocess.run(
            [sys.executable, "-m", "minigpt", "lesson"], stdout=full_device, stderr=subprocess.PIPE
        )
    assert process.returncode == 1
    assert process.stderr.count(b"\n") == 1
    assert b"No space left" in process.stderr


@pytest.mark.skipif(os.name != "posix", reason="Windows expands ~ even for unknown users")
def test_convert_accepts_directory_name_with_leading_tilde(cli, tiny_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("convert", tiny_directory, "--out", "~no-such-user").code == 0
    assert minigpt.load(tmp_path / "~no-such-user", "numpy").config == minigpt.load(tiny_directory, "numpy").config


@pytest.mark.parametrize(
    ("arguments", "exit_status", "calibration_count"),
    [
        ("generate abc --precision int8", 0, 1),
        ("generate xyz --precision int8", 1, 0),
        ("generate xyz --speculative", 1, 0),
        ("next xyz --precision int8", 1, 0),
        ("inspect lens xyz --precision int8", 1, 0),
        ("inspect neighbours a --precision int8", 0, 0),
    ],
)
def test_quantisation_runs_only_for_forward_pass(
    cli, model_arguments, monkeypatch, arguments, exit_status, calibration_count
):
    quantise_params = Mock(wraps=minigpt.api.quantise_params)
    monkeypatch.setattr(minigpt.api, "quantise_params", quantise_params)
    assert cli(*arguments.split(), *model_arguments).code == exit_status
    assert quantise_params.call_count == calibration_count


def test_missing_extra_prints_install_command(cli, monkeypatch):
    def raise_missing_matplotlib(*arguments, **options):
        raise ModuleNotFoundError(name="matplotlib.pyplot")

    monkeypatch.setattr("minigpt.loading.load", raise_missing_matplotlib)
    code, _, err = cli("generate")
    assert (code, err) == (1, 'error: this needs matplotlib: run `pip install ".[plots]"` in a clone of minigpt\n')


def run_isolated_cli(libraries, *arguments):
    script = f"import sys; sys.modules.update(dict.fromkeys({libraries})); from minigpt.cli import main; main()"
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, encoding="utf-8")


def test_help_does_not_import_numpy():
    process = run_isolated_cli(["numpy"], "--help")
    assert process.returncode == 0, process.stderr
    assert "generate" in process.stdout


def test_without_extras_numpy_runs_and_numba_prints_install_command(tiny_directory):
    extras = ["numba", "cupy", "hypothesis", "scipy", "matplotlib"]
    process = run_isolated_cli(extras, "check", "--op", "add", "--model", tiny_directory)
    assert process.returncode == 0, process.stderr
    assert set(process.stderr.splitlines()) == {"backend: numpy, float32", f"model: {tiny_directory}"}
    process = run_isolated_cli(extras, "generate", "--model", tiny_directory, "--backend", "numba")
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert 'pip install ".[cpu]"' in process.stderr


def restore_sigint_handler():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts background jobs with SIGINT ignored


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
@pytest.mark.parametrize("interruption", ["Ctrl-C", "closed pipe"])
def test_generate_exits_without_traceback_on_interruption(model_arguments, interruption):
    arguments = [
        sys.executable,
        "-m",
        "minigpt",
        "generate",
        "abc",
        *map(str, model_arguments),
        "--max-tokens",
        "1000000000",
    ]
    with subprocess.Popen(
        arguments, preexec_fn=restore_sigint_handler, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.read(5)
            if interruption == "Ctrl-C":
                process.send_signal(signal.SIGINT)
                process.stdout.read()
            else:
                process.stdout.close()
            assert process.stderr.read().strip().splitlines()[1:] == [b"backend: numpy, float32"]
            assert process.wait() == (130 if interruption == "Ctrl-C" else 1)
        finally:
            process.kill()
