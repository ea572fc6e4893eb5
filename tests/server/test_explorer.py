"""The explorer: its endpoints against the model's outputs, and its page in Chromium."""

import base64
import inspect
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.special import softmax

from minigpt import interpret
from minigpt.ops.attention import attention_pattern
from minigpt.ops.sampling import compute_probabilities
from minigpt.tokenizer import CharTokenizer

TEXT = "the cat sat on the mat"
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TIMEOUT_MS = 600_000


def fetch_panel(server, panel, **body):
    return server.http.post(f"/explorer/{panel}", json=body).raise_for_status().json()


def test_panel_data_matches_model_outputs(start_server, create_text_model, backend):
    server = start_server(create_text_model(backend))
    ids = server.model.tokenizer.encode(TEXT)
    data, logits = fetch_panel(server, "text", text=TEXT), server.model.logits(ids)
    assert "".join(token["text"] for token in data["tokens"]) == data["text"] == TEXT
    np.testing.assert_allclose(np.log(data["tokenProbs"][1:]), server.model.score(ids), atol=1e-4)
    weights = (np.frombuffer(base64.b64decode(data["attention"]), np.uint8) / 255) ** 2
    patterns = interpret.attention_maps(server.model, ids)
    np.testing.assert_allclose(weights, patterns[..., np.tri(len(ids), dtype=bool)].ravel(), atol=1 / 255)
    np.testing.assert_allclose(data["points"], interpret.trajectory(server.model, ids).points, atol=1e-4)
    candidates = data["nextToken"]["candidates"]
    assert [token["id"] for token in candidates] == np.argsort(-logits[-1])[:10].tolist()
    np.testing.assert_allclose([token["p"] for token in candidates], np.sort(softmax(logits[-1]))[:-11:-1], atol=1e-5)
    layers = [[cell["id"] for cell in row] for row in fetch_panel(server, "lens", text=TEXT)["layers"]]
    assert layers == interpret.logit_lens(server.model, ids).ids[..., 0].tolist()
    assert layers[-1] == logits.argmax(axis=-1).tolist()


def test_changing_sampling_parameters_runs_no_forward_pass(server, monkeypatch):
    ids = fetch_panel(server, "text", text=TEXT)["ids"]
    logits = server.model.logits(ids)[-1]
    expected = compute_probabilities(logits, 0.5, 7, 0.8)
    monkeypatch.setattr(server.model, "activations", None)
    data = fetch_panel(server, "next", ids=ids, temperature=0.5, top_k=7, top_p=0.8)
    assert data["supportSize"] == np.count_nonzero(expected)
    np.testing.assert_allclose([token["p"] for token in data["candidates"]], np.sort(expected)[:-11:-1], atol=1e-5)
    raw_probs = np.sort(softmax(logits))[:-11:-1]
    np.testing.assert_allclose([token["rawP"] for token in data["candidates"]], raw_probs, atol=1e-5)


def test_long_text_is_truncated_from_the_left(server, monkeypatch):
    monkeypatch.setattr("minigpt.server.limits.MAX_LENS_TOKENS", 5)
    ids = list(range(100))
    data, lens = fetch_panel(server, "text", ids=ids), fetch_panel(server, "lens", ids=ids)
    assert data["ids"] == ids
    assert [token["id"] for token in data["tokens"]] == ids[-48:]
    assert lens["startPosition"] == 43
    assert [cell["id"] for cell in lens["layers"][-1]] == server.model.logits(ids[-48:])[-5:].argmax(axis=-1).tolist()


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS, timeout=TIMEOUT_MS)


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a server's page. Fail on any script error or third-party request."""
    page, errors = browser.new_page(), []
    page.set_default_timeout(TIMEOUT_MS)
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))

    def load_page(server):
        page.on("request", lambda request: request.url.startswith(f"{server.url}/") or errors.append(request.url))
        page.goto(server.url)
        return wait_for_render(page)

    yield load_page
    page.close()
    assert not errors


def wait_for_render(page):
    expect(page.locator('section[aria-busy="false"]')).to_have_count(5)
    return page


def test_page_renders_panels_and_handles_controls(server, open_page):
    page, tokenizer = open_page(server), server.model.tokenizer
    ids = tokenizer.encode(TEXT).tolist()
    page.fill("#text", TEXT)
    tokens = wait_for_render(page).locator("#tokens button")
    assert tokens.all_text_contents() == [tokenizer.decode([id]).replace(" ", "·") for id in ids]
    assert page.locator("#lens td").count() == 2 * len(ids)
    assert page.locator("#map circle.step").count() == len(ids)
    assert page.locator("#map circle.prediction").count() == 5
    assert page.locator("#lens .selected").count() == 3  # the heading and 2 layers
    assert "2 layers of 5 heads" in page.inner_text("#model")
    assert inspect.getsource(attention_pattern).rstrip() in page.inner_text("#attention-panel pre")
    assert page.locator("section:has(.description):has(pre)").count() == 5

    page.get_by_label("Layer 1, head 2", exact=True).click()
    page.keyboard.press("ArrowRight")
    tokens.nth(3).click()
    expect(page.locator("#head-name")).to_have_text("Layer 1, head 3")
    percentage = int(re.search(r"gives (\d+)%", page.inner_text("#pattern-note"))[1])
    assert abs(percentage - 100 * interpret.attention_maps(server.model, ids)[1, 3, 3].max()) < 1

    for slider, value in {"#temperature": "0.5", "#top-k": "3", "#top-p": "0.99"}.items():
        page.fill(slider, value)
    probs = compute_probabilities(server.model.logits(ids)[-1], 0.5, 3, 0.99)
    expected_labels = [f"{p:.1%}" if p else "0%" for p in np.sort(probs)[:-11:-1]]
    expect(page.locator("#next .value")).to_have_text(expected_labels)

    page.locator("#next button").first.click()
    assert wait_for_render(page).input_value("#text") == tokenizer.decode([*ids, probs.argmax()])
    assert tokens.count() == len(ids) + 1
    page.click("#undo")
    page.fill("#temperature", "0")
    assert wait_for_render(page).input_value("#text") == TEXT
    page.click("#generate")
    completion = server.model.generate(TEXT, 40, temperature=0).text
    assert wait_for_render(page).input_value("#text") == TEXT + re.sub(r"\r\n?", "\n", completion)

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_markup_in_tokens_is_rendered_as_text(start_server, tiny_model, open_page):
    """Check markup in the input and in the output: the tags are tokens of this vocabulary."""
    tags = ["<img src=x>", "<b>", "</pre>", "&amp;"]
    tokenizer = CharTokenizer({text: id for id, text in enumerate([*"<>i/\n", *tags])})
    page = open_page(start_server(tiny_model(tokenizer=tokenizer)))
    page.fill("#text", "<i></i>")
    assert "".join(wait_for_render(page).locator("#tokens button").all_text_contents()) == "<i></i>"
    page.locator("#next button", has_text="<img").click()
    assert wait_for_render(page).input_value("#text") == "<i></i><img src=x>"
    for panel in "#tokens", "#next", "#attended", "#lens", "#map", "#token-note":
        assert "<img·src=x>" in page.text_content(panel)
        assert page.locator(panel).locator("img, b, i").count() == 0

    page.fill("#text", "z")
    expect(page.get_by_role("alert")).to_contain_text("the character 'z'")
    page.fill("#text", "")
    expect(wait_for_render(page).get_by_role("alert")).to_be_hidden()


def test_stop_button_aborts_generation(start_stepped_server, create_text_model, open_page):
    server, step_semaphore, _ = start_stepped_server(create_text_model())
    page = open_page(server)
    prompt = page.input_value("#text")
    page.click("#generate")
    server.wait_for_health(running=1)
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Stop").click()
    step_semaphore.release(100)
    server.wait_for_health(running=0)
    assert wait_for_render(page).input_value("#text") == prompt
