"""Every page's excerpts are current, its links resolve, and its examples run."""

from urllib.parse import unquote, urlsplit

import pytest

from draw import CHAPTERS, FIGURE_DIRECTORY, MAX_FIGURE_BYTES, collect_figures
from excerpts import refresh_excerpts
from pages import ROOT, extract_anchors, extract_links, find_pages
from snippets import MODEL_CACHE, needs_weights, run_page


@pytest.fixture(scope="module", autouse=True)
def clear_model_cache():
    yield
    MODEL_CACHE.clear()


def read_page(page):
    return page.read_text(encoding="utf-8")


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", find_pages(), ids=get_page_id)
def test_excerpts_are_current(page):
    assert read_page(page) == refresh_excerpts(read_page(page)), "run python docs/tools/excerpts.py"


@pytest.mark.parametrize("page", find_pages(), ids=get_page_id)
def test_links_resolve(page):
    broken = []
    for link in map(urlsplit, extract_links(read_page(page))):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            heading = unquote(link.fragment) if target.suffix == ".md" else ""
            if not target.exists() or (heading and heading not in extract_anchors(read_page(target))):
                broken.append(link.geturl())
    assert broken == []


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.weights] * needs_weights(read_page(page))) for page in find_pages()],
    ids=get_page_id,
)
def test_examples_run(page, tmp_path, locate_real_model):
    for model in ("gpt2", "distilgpt2"):
        if needs_weights(read_page(page)) and (model == "gpt2" or model in read_page(page)):
            locate_real_model(model)  # skips when offline
    run_page(page, tmp_path)


def test_every_figure_has_a_draw_function_and_fits_the_size_limit():
    expected = {path for chapter in CHAPTERS for path in collect_figures(chapter)}
    assert set(FIGURE_DIRECTORY.glob("[!.]*")) == expected, (
        "run python docs/tools/draw.py, and delete what it does not draw"
    )
    assert [path.name for path in expected if path.stat().st_size > MAX_FIGURE_BYTES] == []
