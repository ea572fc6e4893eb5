import json

import numpy as np
import pytest
from matplotlib.figure import Figure

import minigpt
from minigpt import interpret
from minigpt.tokenizer import CharTokenizer

TEXT = "[b]$a$\x1b\n"  # Rich markup, a matplotlib formula and a terminal escape


@pytest.fixture(scope="module")
def model_directory(tiny_model, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("inspect")
    tiny_model(tokenizer=CharTokenizer.from_text(TEXT + " cdef"), vocab_size=12).save(model_directory)
    rows = [f"bad,{'c' * n}d\ngood,{'e' * n}f\n" for n in range(1, 11)]
    (model_directory / "table.csv").write_text("label,sentence\n" + "".join(rows))
    return model_directory


@pytest.fixture
def run_inspect(cli, model_directory, monkeypatch):
    monkeypatch.chdir(model_directory)
    return lambda *arguments: cli("inspect", *arguments, "--model", model_directory, "--backend", "numpy")


def compute_token_scores(model):
    return interpret.token_scores(model, interpret.fit_probe(model, interpret.read_table("table.csv")), TEXT)


CASES = [
    (["lens", TEXT], "probabilities", lambda model: interpret.logit_lens(model, TEXT, 3).probs),
    (["surprise", TEXT], "bits", lambda model: interpret.surprise(model, TEXT)),
    (["attention", TEXT], "patterns", lambda model: interpret.attention_maps(model, TEXT)),
    (
        ["attention", TEXT, "--layer", 1, "--head", 3],
        "patterns",
        lambda model: interpret.attention_maps(model, TEXT)[1:, 3:4],
    ),
    (["ablate", TEXT], "costs", lambda model: interpret.ablation_costs(model, TEXT)),
    (
        ["ablate", TEXT, "0.1", "1.4"],
        "ablated_bits",
        lambda model: interpret.surprise(model, TEXT, interpret.ablation(model, [(0, 1), (1, 4)])),
    ),
    (["induction", "--seed", 3], "scores", lambda model: interpret.induction_scores(model, seed=3)),
    (["neighbours", "a"], "ids", lambda model: interpret.neighbours(model, "a").ids),
    (["analogy", "a", "b", "c"], "ids", lambda model: interpret.analogy(model, "a", "b", "c").ids),
    (["map", "a", TEXT, "$"], "points", lambda model: interpret.embedding_map(model, ["a", TEXT, "$"])),
    (["path", TEXT], "fan_points", lambda model: interpret.trajectory(model, TEXT, 3).fan_points),
    (["weights", "wpe"], "counts", lambda model: np.histogram(model.weights.named["wpe.weight"], 21)[0]),
    (["probe", "table.csv"], "accuracy", lambda model: 1),
    (["colour", "table.csv", TEXT], "scores", compute_token_scores),
]


@pytest.fixture
def saved_figures(monkeypatch):
    """Return a list to which each figure is appended when it is saved."""
    figures, savefig = [], Figure.savefig

    def record_figure(figure, *arguments, **options):
        figures.append(figure)
        savefig(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return figures


@pytest.mark.parametrize(("arguments", "key", "expected"), CASES, ids=[case[0][0] for case in CASES])
def test_json_output_matches_the_python_api(run_inspect, model_directory, arguments, key, expected):
    actual = json.loads(run_inspect(*arguments, "--json").out)[key]
    np.testing.assert_allclose(actual, expected(minigpt.load(model_directory, "numpy")), atol=1e-6)


def get_image(axes):
    return axes.images[0].get_array()


def get_bar_heights(axes):
    return [bar.get_height() for bar in axes.containers[-1]]


def get_scatter_points(axes):
    return axes.collections[0].get_offsets()


def get_mosaic_values(axes):
    """Return the attention patterns tiled in `axes`, without padding, as (layer, head, query, key)."""
    return get_image(axes).compressed().reshape(2, len(TEXT), 5, len(TEXT)).swapaxes(1, 2)


# The arguments, the table's row count, and functions that give the plotted values from the axes and from the JSON.
PLOT_CASES = [
    (["lens", TEXT], 2, get_image, lambda data: np.array(data["probabilities"])[..., 0]),
    (["surprise", TEXT], 7, get_bar_heights, lambda data: data["bits"]),
    (["attention", TEXT], 10, get_mosaic_values, lambda data: data["patterns"]),
    (["attention", TEXT, "--layer", 1, "--head", 3], 8, get_image, lambda data: data["patterns"][0][0]),
    (["ablate", TEXT], 10, get_image, lambda data: data["costs"]),
    (["ablate", TEXT, "0.1", "1.4"], 7, get_bar_heights, lambda data: data["ablated_bits"]),
    (["induction"], 10, get_image, lambda data: data["scores"]),
    (["neighbours", "a"], 10, lambda axes: len(get_scatter_points(axes)), lambda data: 1 + len(data["ids"])),
    (["analogy", "a", "b", "c"], 5, lambda axes: len(get_scatter_points(axes)), lambda data: 3 + len(data["ids"])),
    (["map", "a", TEXT, "$"], 3, get_scatter_points, lambda data: data["points"]),
    (["path", TEXT], 8, lambda axes: axes.lines[-2].get_xydata(), lambda data: data["points"]),
    (["weights", "wpe"], 21, lambda axes: get_image(axes).std(), lambda data: data["std"]),
    (["probe", "table.csv"], 3, lambda axes: 2 * sum(get_bar_heights(axes)), lambda data: data["tested"]),
    (
        ["colour", "table.csv", TEXT],
        8,
        lambda axes: np.unique(get_image(axes).compressed()),
        lambda data: np.unique(data["scores"]),
    ),
]


@pytest.mark.parametrize(
    ("arguments", "row_count", "get_plotted", "get_expected"), PLOT_CASES, ids=[case[0][0] for case in PLOT_CASES]
)
def test_plot_matches_the_json_output(
    run_inspect, tmp_path, saved_figures, arguments, row_count, get_plotted, get_expected
):
    result = run_inspect(*arguments, "--out", tmp_path / "plot.png")
    assert result.code == 0
    assert len(result.out.splitlines()) == 1 + row_count
    assert "\x1b" not in result.out + result.err
    assert [path.name for path in tmp_path.iterdir()] == ["plot.png"]
    [figure] = saved_figures
    data = json.loads(run_inspect(*arguments, "--json").out)
    np.testing.assert_allclose(get_plotted(figure.axes[0]), get_expected(data), atol=1e-6)


def test_coloured_output_escapes_markup_and_control_characters(run_inspect, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = run_inspect("colour", "table.csv", TEXT).out
    assert "\x1b[" in out
    assert "".join(part.partition("m")[2] for part in out.split("\x1b")) == "[b]$a$\\x1b\\n\n"


def test_saved_probe_steering_matches_refitted_probe(run_inspect, model_directory, tmp_path):
    assert run_inspect("probe", "table.csv", "--test", "table.csv", "--save", tmp_path / "p.json").code == 0
    saved, fitted = (
        run_inspect("steer", source, "a", "--seed", 1, "--json") for source in (tmp_path / "p.json", "table.csv")
    )
    negative, unsteered, positive = (row["text"] for row in json.loads(saved.out))
    assert saved.out == fitted.out
    assert len({negative, unsteered, positive}) == 3
    assert unsteered == minigpt.load(model_directory, "numpy").generate("a", 32, seed=1).text


def test_save_overwrites_only_a_probe(run_inspect, tmp_path):
    (path := tmp_path / "other.json").write_text("[1]")
    assert f"--save {path} exists and is not a probe" in run_inspect("probe", "table.csv", "--save", path).err
    assert path.read_text() == "[1]"
    for layer in 0, 1:
        assert run_inspect("probe", "table.csv", "--save", tmp_path / "p.json", "--layer", layer).code == 0
        assert interpret.load_probe(tmp_path / "p.json").layer == layer


def test_weights_without_a_name_lists_parameter_shapes(run_inspect):
    assert json.loads(run_inspect("weights", "--json").out)["h.1.mlp.c_fc.weight"]["shape"] == [20, 80]


@pytest.mark.parametrize(("name", "row_count"), [("lens", 2), ("surprise", 0), ("attention", 10), ("path", 1)])
def test_single_token_text_is_accepted(run_inspect, name, row_count):
    result = run_inspect(name, "a")
    assert result.code == 0
    assert len(result.out.splitlines()) == 1 + row_count


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["attention", "ab", "--head", 5], "no head 5"),
        (["lens", "ab", "--token", 2], "no token 2"),
        (["surprise", ""], "empty"),
        (["surprise", "ab", "--out", "plot"], ".png"),
        (["ablate", "ab", "7"], "LAYER.HEAD"),
        (["probe", "missing.csv"], "missing.csv"),
        (["probe", "table.csv", "--save", "table.csv"], "must be a .json file"),
        (["probe", "table.csv", "--rows", 2], "at least 2 rows per label"),
        (["steer", "config.json"], "not a probe"),
        (["steer", "table.csv", "--strength", "nan"], "strength"),
    ],
)
def test_invalid_argument_exits_with_an_error(run_inspect, arguments, expected_message):
    result = run_inspect(*arguments)
    assert result.code == 1
    assert result.out == ""
    assert expected_message in result.err.splitlines()[-1]
