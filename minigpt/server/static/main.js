// The page's state and event handlers. The server does all the model's arithmetic.

import { coalesceCalls, fetchJson, streamCompletion } from "./api.js";
import { AttentionPanel } from "./attention.js";
import { renderCode } from "./code.js";
import { createElement, enableArrowKeys, formatCount, getElement } from "./dom.js";
import { highlightLensColumn, renderLens } from "./lens.js";
import { renderMap } from "./map.js";
import { createTokenButton, highlightToken, renderNextToken, renderTokens } from "./tokens.js";

const MAX_OUTPUT_TOKENS = 40;
const LENS_DEBOUNCE_MS = 100; // the lens is the most expensive panel, so it waits for a pause in typing

function setError(error) {
  getElement("error").textContent = error?.message ?? "";
  getElement("error").hidden = !error;
}

const metadata = await fetchJson("explorer/metadata").catch(setError);
const editor = getElement("text");
const attentionPanel = new AttentionPanel(metadata, selectToken);
const undoStack = [];
let input = { text: "" }; // or { ids }, after a candidate token is clicked
let renderedInput = null;
let renderedData = null; // the server's response for `renderedInput`
let selectedPosition = 0;
let generationController = null; // an AbortController, while a completion streams
let lensTimer;

/** Return the sampling parameters that the sliders select, and update the sliders' labels. */
function readSliders() {
  const [temperature, topK, topP] = ["temperature", "top-k", "top-p"].map(getElement);
  const isTopKDisabled = topK.value === topK.max;
  temperature.previousElementSibling.value = temperature.valueAsNumber.toFixed(2);
  topK.previousElementSibling.value = isTopKDisabled ? "all" : topK.value;
  topP.previousElementSibling.value = topP.valueAsNumber.toFixed(2);
  return {
    temperature: temperature.valueAsNumber,
    top_k: isTopKDisabled ? null : topK.valueAsNumber,
    top_p: topP.valueAsNumber,
  };
}

/** Set `aria-busy`, which dims a panel while its content is stale. */
function setBusy(panelNames, isBusy) {
  for (const name of panelNames) getElement(`${name}-panel`).setAttribute("aria-busy", isBusy);
}

const refreshTextPanels = coalesceCalls(async () => {
  const [requestedInput, settings] = [input, readSliders()];
  const data = await fetchJson("explorer/text", { ...requestedInput, ...settings }).catch((error) => {
    if (requestedInput === input) throw error; // an error about a stale input is ignored
  });
  if (generationController || !data) return;
  [renderedData, renderedInput] = [data, requestedInput];
  renderTokens(data, selectToken);
  renderNextToken(data.nextToken, metadata.vocabSize, appendToken);
  attentionPanel.render(data);
  selectToken(data.tokens.length - 1);
  getElement("tokens").scrollTop = getElement("tokens").scrollHeight;
  if (requestedInput !== input) return;
  if (requestedInput.ids) setEditorText(data.text);
  if (JSON.stringify(settings) !== JSON.stringify(readSliders())) refreshNextToken();
  setBusy(["tokens", "next", "attention", "map"], false);
  lensTimer = setTimeout(refreshLens, LENS_DEBOUNCE_MS);
}, setError);

const refreshNextToken = coalesceCalls(async () => {
  const [requestedInput, settings] = [input, readSliders()];
  if (requestedInput !== renderedInput) return;
  const data = await fetchJson("explorer/next", { ...requestedInput, ...settings });
  if (requestedInput === input) renderNextToken(data, metadata.vocabSize, appendToken);
}, setError);

const refreshLens = coalesceCalls(async () => {
  const requestedInput = renderedInput;
  const data = await fetchJson("explorer/lens", requestedInput);
  if (requestedInput !== input) return;
  renderLens(renderedData, data, selectToken);
  highlightLensColumn(selectedPosition);
  setBusy(["lens"], false);
}, setError);

function selectToken(position) {
  selectedPosition = position;
  highlightToken(renderedData, position);
  attentionPanel.selectPosition(position);
  highlightLensColumn(position);
  renderMap(renderedData, position, metadata.hiddenSize, selectToken);
}

function setEditorText(text) {
  editor.value = text;
  editor.scrollTop = editor.scrollHeight;
}

/** Abort any generation, and refresh the panels for `newInput`. */
function setInput(newInput) {
  generationController?.abort();
  generationController = null;
  getElement("generate").textContent = "Generate";
  input = newInput;
  setError(null);
  clearTimeout(lensTimer);
  setBusy(["tokens", "next", "attention", "lens", "map"], true);
  refreshTextPanels();
}

function pushUndoState() {
  undoStack.push({ input, text: editor.value });
  getElement("undo").disabled = false;
}

function popUndoState() {
  const state = undoStack.pop();
  getElement("undo").disabled = !undoStack.length;
  setEditorText(state.text);
  setInput(state.input);
}

function appendToken(id) {
  if (renderedInput !== input) return; // the listed candidates are stale
  pushUndoState();
  setInput({ ids: [...renderedData.ids, id] });
}

async function generateText() {
  if (input.ids && renderedInput !== input) return; // the editor does not contain the appended token yet
  pushUndoState();
  const prompt = input.ids ?? input.text;
  generationController = new AbortController();
  const { signal } = generationController;
  input = { text: editor.value };
  clearTimeout(lensTimer);
  getElement("generate").textContent = "Stop";
  setBusy(["next", "attention", "lens", "map"], true);
  try {
    const body = { prompt, max_tokens: MAX_OUTPUT_TOKENS, logprobs: 0, truncate: true, ...readSliders() };
    for await (const { text, logprobs } of streamCompletion(body, signal)) {
      if (signal.aborted) return;
      setEditorText(editor.value + text);
      const probs = logprobs.token_logprobs.map(Math.exp);
      getElement("tokens").append(...logprobs.tokens.map((token, index) => createTokenButton(token, probs[index], () => {})));
      getElement("tokens").scrollTop = getElement("tokens").scrollHeight;
    }
  } catch (error) {
    if (signal.aborted) return;
    setInput({ text: editor.value });
    return setError(error);
  }
  if (!signal.aborted) setInput({ text: editor.value });
}

function loadExample(text) {
  pushUndoState();
  setEditorText(text);
  setInput({ text });
}

const modelDetails = [
  `${new Intl.NumberFormat("en", { notation: "compact" }).format(metadata.parameterCount)} parameters`,
  `${formatCount(metadata.layerCount, "layer")} of ${formatCount(metadata.headCount, "head")}`,
  metadata.backend,
];
getElement("model").append(
  createElement("strong", {}, metadata.name),
  ...modelDetails.map((detail) => createElement("span", {}, detail)),
);
for (const [title, text] of Object.entries(metadata.examples)) {
  getElement("examples").append(createElement("button", { title: text, onclick: () => loadExample(text) }, title));
}
renderCode(metadata.code);
enableArrowKeys(getElement("tokens"), 0);
editor.oninput = () => setInput({ text: editor.value });
getElement("generate").onclick = () => (generationController ? setInput({ text: editor.value }) : generateText());
getElement("undo").onclick = popUndoState;
for (const slider of document.querySelectorAll("[type=range]")) {
  slider.oninput = () => {
    readSliders();
    refreshNextToken();
  };
}
onresize = () => renderedData && selectToken(selectedPosition);
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  if (!renderedData) return;
  attentionPanel.render(renderedData);
  selectToken(selectedPosition);
};
editor.value ||= Object.values(metadata.examples)[0] ?? "";
setInput({ text: editor.value });
