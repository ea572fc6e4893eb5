"""The excerpt extractor, the Markdown parser and the example runner."""

import pytest

from excerpts import extract_cuda_definition, extract_python_definition, refresh_excerpts
from pages import extract_anchors, extract_links
from snippets import needs_weights, run_page

PYTHON_SOURCE = """\
A, B = 1, 2

class Layer:
    @property
    def size(self):
        return 3

def mlp(x):
    def backward(d):
        return d

    return x, backward
"""
CUDA_SOURCE = """\
__device__ float twice(float x);
__device__ float one() { return 1; }
// Doubles. {
template <int N>
__device__ float twice(float x) {
    if (x) { return 2 * x; }  // }
    return 0;
}

extern "C" __global__ void __launch_bounds__(256)
scale(float* x,
      int n) {
    twice(x[0]);
}
"""


def test_python_excerpt_selects_definition_by_name():
    assert extract_python_definition(PYTHON_SOURCE, "B") == "A, B = 1, 2"
    assert extract_python_definition(PYTHON_SOURCE, "Layer.size") == "@property\ndef size(self):\n    return 3"
    assert extract_python_definition(PYTHON_SOURCE, "mlp.backward") == "def backward(d):\n    return d"
    assert (
        extract_python_definition(PYTHON_SOURCE, "mlp", forward_only=True)
        == "def mlp(x):\n    ...\n\n    return x, backward"
    )


def test_cuda_excerpt_selects_definition_by_name():
    lines = CUDA_SOURCE.splitlines()
    assert extract_cuda_definition(CUDA_SOURCE, "one") == lines[1]
    assert extract_cuda_definition(CUDA_SOURCE, "twice").splitlines() == lines[2:8]
    assert extract_cuda_definition(CUDA_SOURCE, "scale").splitlines() == lines[9:]


def test_refresh_replaces_only_the_stale_excerpt():
    page = "Before.\n\n<!-- excerpt: minigpt/ops/gelu.py gelu -->\n```python\nold\n```\n\nAfter.\n"
    refreshed = refresh_excerpts(page)
    assert refreshed.startswith(page[: page.index("old")] + "def gelu(")
    assert refreshed.endswith(")\n```\n\nAfter.\n")
    assert refresh_excerpts(refreshed) == refreshed


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("<!-- excerpt: minigpt/ops/gelu.py relu -->\n```python\n```\n", "no definition is named relu"),
        ("<!-- excerpt: minigpt/ops/relu.py relu -->\n```python\n```\n", "relu.py"),
        ("<!-- excerpt: minigpt/ops/gelu.py gelu -->\n\nProse.\n", "no code block follows"),
    ],
)
def test_refresh_rejects_invalid_excerpt_directive(page, message):
    with pytest.raises(ValueError, match=message):
        refresh_excerpts(page)


def test_links_and_anchors_are_extracted():
    page = "## The `KV` cache, again\n\n| a |\n|---|\n| [x](a.md#b) |\n\n![y](c.png) `[z](code.md)`\n"
    assert extract_links(page) == ["a.md#b", "c.png"]
    assert extract_anchors(page) == {"the-kv-cache-again"}


def format_block(language, code, comment=None):
    return (f"<!-- test: {comment} -->\n" if comment else "") + f"```{language}\n{code}\n```\n"


@pytest.fixture
def run_blocks(tmp_path):
    def run_markdown_blocks(*blocks):
        (tmp_path / "page.md").write_text("\n".join(blocks), encoding="utf-8")
        run_page(tmp_path / "page.md", tmp_path)

    return run_markdown_blocks


def test_blocks_use_one_namespace_and_directory(run_blocks, tmp_path, tiny_directory):
    run_blocks(
        format_block("text", "hello", "file greeting.txt"),
        format_block("python", "import pathlib\ntext = pathlib.Path('greeting.txt').read_text()"),
        format_block("python", "print(text.upper())"),
        format_block("text", "HELLO", "output"),
        format_block("python", "1 / 0", "skip"),
        format_block(
            "sh", f"pip install .\nminigpt convert '{tiny_directory}' \\\n  --out large  # a copy", "with --out small"
        ),
        format_block("sh", f"minigpt convert '{tiny_directory}' --out parsed", "parse"),
    )
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["small"]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([format_block("python", "1 / 0")], "division by zero"),
        ([format_block("python", "print(1)"), format_block("text", "2", "output")], "the block above prints"),
        ([format_block("python", "1 +", "parse")], "invalid syntax"),
        ([format_block("python", "1", "skipp")], "unknown test comment"),
        ([format_block("sh", "minigpt generate --temperature -1")], "exited with status 1"),
        ([format_block("sh", "minigpt generate --heat 1", "parse")], "--heat"),
        ([format_block("sh", "mpiexec -n 2 minigpt invent")], "unknown command invent"),
    ],
)
def test_invalid_example_raises_error(run_blocks, blocks, message):
    with pytest.raises(Exception, match=message):
        run_blocks(*blocks)


def test_only_pages_that_run_a_model_need_weights():
    assert needs_weights(format_block("python", "minigpt.load()"))
    assert needs_weights(format_block("sh", "minigpt generate"))
    assert not needs_weights(format_block("sh", "minigpt generate", "parse") + format_block("sh", "pip install ."))
