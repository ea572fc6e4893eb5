"""End-to-end tests of pre-training with `minigpt train`."""

import json
import tracemalloc

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import minigpt
from minigpt.training import memory, next_token
from minigpt.training.next_token import NextTokenObjective

MODEL_FLAGS = "--layers", 1, "--width", 32, "--context", 16, "--backend", "numpy"


@pytest.fixture
def saved_figures(monkeypatch):
    """Record each figure that is saved."""
    figures, savefig = [], Figure.savefig

    def record_saved_figure(figure, *arguments, **keywords):
        figures.append(figure)
        savefig(figure, *arguments, **keywords)

    monkeypatch.setattr(Figure, "savefig", record_saved_figure)
    return figures


def test_train_generate_and_fine_tune(cli, corpus_path, tmp_path, saved_figures):
    run = tmp_path / "run"
    outcome = cli(
        "train", corpus_path, "--out", run, *MODEL_FLAGS, "--steps", 150, "--lr", 0.02, "--warmup", 10, "--json"
    )
    assert outcome.code == 0
    assert json.loads(outcome.out)["val_loss"] < 0.45
    assert "tokens/s" in outcome.err
    assert "step 150/150" in outcome.err
    curves = {line.get_label(): line.get_xydata().tolist() for line in saved_figures[-1].axes[0].lines}
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    assert curves == {name: [[row["step"], row[name]] for row in rows if name in row] for name in ("loss", "val_loss")}
    assert imread(run / "loss.png").shape == (432, 840, 4)
    generated_text = cli("generate", "the ", "--model", run, "--temperature", 0, "--backend", "numpy").out
    assert set(generated_text.split()[:-1]) <= set(corpus_path.read_text(encoding="utf-8").split())

    (tmp_path / "cats.txt").write_text("cat " * 200, encoding="utf-8")
    options = "--model", run, "--steps", 30, "--lr", 0.01, "--backend", "numpy"
    assert cli("train", tmp_path / "cats.txt", "--out", tmp_path / "cats", *options).code == 0
    assert minigpt.load(tmp_path / "cats", "numpy").generate("cat ", 8, temperature=0).text == "cat cat "


def test_trained_tokenizer_is_saved_and_resumed(run_training, read_weights, tmp_path):
    run_training("uninterrupted", steps=4, tokenizer="bpe", vocab=270)
    run_training("resumed", steps=4, tokenizer="bpe", vocab=270, stop_at=2)
    run_training("resumed", resume=True)
    assert read_weights("resumed").tobytes() == read_weights("uninterrupted").tobytes()
    model = minigpt.load(tmp_path / "resumed", "numpy")
    assert model.config.vocab_size == 270
    assert len(model.tokenizer.encode("the cat")) < 7


@pytest.mark.weights
def test_new_model_can_use_the_gpt2_tokenizer(run_training, tmp_path, gpt2_directory, monkeypatch):
    monkeypatch.setattr(NextTokenObjective, "generate_progress_sample", lambda self: None)
    run_training("run", steps=1, tokenizer="gpt2")
    assert minigpt.load(tmp_path / "run", "numpy").tokenizer.encode("Hello world").tolist() == [15496, 995]


@pytest.mark.parametrize(("options", "std"), [({"width": 48}, 0.08), ({"width": 48, "init_std": 0.02}, 0.02)])
def test_default_init_std_scales_with_the_width(run_training, tmp_path, options, std):
    run_training("run", steps=1, learning_rate=0, **options)
    named = minigpt.load(tmp_path / "run", "numpy").weights.named
    assert named["h.0.mlp.c_fc.weight"].std() == pytest.approx(std, rel=0.05)
    assert (named["ln_f.weight"] == 1).all()


def test_gradient_accumulation_equals_a_larger_batch(run_training, read_weights):
    run_training("one-batch", steps=3, batch=6, precision="float64", dropout=0.1)
    run_training("accumulated", steps=3, batch=2, accumulate=3, precision="float64", dropout=0.1)
    np.testing.assert_allclose(read_weights("accumulated"), read_weights("one-batch"), atol=1e-10)


def test_held_out_text_is_never_trained_on(run_training, corpus_path, monkeypatch):
    corpus_path.write_text("ab" * 9 + "cc", encoding="utf-8")
    batches, step = [], minigpt.Trainer.step
    monkeypatch.setattr(minigpt.Trainer, "step", lambda self, batch: batches.append(batch) or step(self, batch))
    assert "val_loss" in run_training("run", steps=5, batch=40)
    assert np.unique(batches).tolist() == [0, 1]
    assert "val_loss" not in run_training("all", steps=5, batch=40, holdout=0)
    assert np.max(batches) == 2


def test_validation_loss_covers_every_file(run_training, tmp_path, monkeypatch):
    paths = [tmp_path / f"{character}.txt" for character in "abc"]
    for path in paths:
        path.write_text(path.stem * 50, encoding="utf-8")
    batches = []
    create_examples = next_token.create_next_token_examples
    monkeypatch.setattr(
        next_token, "create_next_token_examples", lambda ids: batches.append(ids) or create_examples(ids)
    )
    run_training("run", files=paths, steps=1)
    assert np.unique(batches[0][:, 1:]).tolist() == [0, 1, 2]


def test_output_directory_contains_no_corpus_text(run_training, corpus_path, tmp_path):
    corpus_path.write_text("SECRET " + corpus_path.read_text(encoding="utf-8"), encoding="utf-8")
    run_training("run", steps=2, eval_every=1)
    assert '"sample"' in (tmp_path / "run" / "metrics.jsonl").read_text(encoding="utf-8")
    for path in (tmp_path / "run").rglob("*.*"):
        assert b"SECRET" not in path.read_bytes()


def test_flags_override_the_toml_file(cli, corpus_path, tmp_path, disable_plots):
    settings = (
        f"\ufefffiles = ['{corpus_path}']\r\nWidth = 8\r\nlayers = 3\r\nsteps = 2\r\nfinal-rate = 0\r\nlr = 1e-3\r\n"
    )
    (tmp_path / "run.toml").write_bytes(settings.encode())
    outcome = cli("train", "--config", tmp_path / "run.toml", "--out", tmp_path / "run", "--layers", 1, "--json")
    config = minigpt.load(tmp_path / "run", "numpy").config
    assert (config.n_embd, config.n_layer, json.loads(outcome.out)["step"]) == (8, 1, 2)


@pytest.mark.parametrize(
    ("flags", "toml", "message"),
    [
        (["--context", 5000], "", "but a context of 5,000 needs at least 5,001"),
        (["--width", 30], "", "must be a multiple of n_head=4"),
        (["--steps", 0], "", "steps must be"),
        (["--freeze", "head"], "", "freeze pattern 'head' matches no parameter"),
        (["--init-std", 0], "", "init_std must be"),
        (["--holdout", 1], "", "holdout must be"),
        (["--holdout", 1e-9], "", "raise --holdout"),
        (["--holdout", 0, "--early-stopping"], "", "needs a validation set"),
        (["--precision", "int8"], "", "int8 cannot be trained"),
        (["--tokenizer", "words"], "", "tokenizer must be 'char', 'bpe' or 'gpt2', not 'words'"),
        (["--vocab", 500], "", "--tokenizer bpe"),
        (["--model", "gpt2", "--layers", 2], "", "--layers describes a new model"),
        (["--prompt", "Z"], "", "the character 'Z'"),
        (["--layers", 10**9], "", "--layers"),
        (["--width", 10**6], "", "parameters: lower --layers or --width"),
        (["--batch", 10**12], "", "lower --batch"),
        (["--context", 10**6], "", "lower --context"),
        ([], "stesp = 3", "no setting 'stesp': did you mean steps?"),
        ([], "steps = 'many'", "steps must be"),
        ([], "lr = 0.1\nlearning-rate = 0.2", "sets learning_rate twice"),
        ([], "resume = 'no'", "resume must be true or false"),
        ([], "steps = ", "run.toml is not valid TOML"),
        ([], "[train]\nsteps = 1", "section [train]"),
    ],
)
def test_invalid_run_is_rejected_in_one_line_before_step_1(cli, corpus_path, tmp_path, flags, toml, message):
    (tmp_path / "run.toml").write_text(toml, encoding="utf-8")
    outcome = cli(
        "train", corpus_path, "--out", tmp_path / "run", "--config", tmp_path / "run.toml", "--backend", "numpy", *flags
    )
    assert outcome.code == 1
    assert outcome.err.count("\n") == 1
    assert message in outcome.err
    assert not (tmp_path / "run").exists()


def test_memory_estimate_bounds_the_measured_peak():
    config, ops = minigpt.Config(300, 128, 64, 3, 4), minigpt.get_backend("numpy")
    tracemalloc.start()
    model = minigpt.create(config, ops)
    minigpt.Trainer(model).step(np.zeros((12, 129), int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert memory.count_parameters(config) == model.n_parameters
    assert peak < sum(memory.estimate_memory(ops, config, "float32", 12, 128).values()) < 2.5 * peak
