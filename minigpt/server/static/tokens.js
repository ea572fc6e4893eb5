// The token panel, coloured by surprisal, and the next-token distribution.

import { createElement, escapeToken, formatCount, formatPercent, getElement, quoteToken, selectButton } from "./dom.js";

const MAX_SURPRISAL_BITS = 16; // the upper end of the colour scale
const computeSurprisal = (p) => -Math.log2(p);

export function createTokenButton(text, p, onclick) {
  const intensity = p === null ? 0 : Math.min(computeSurprisal(p) / MAX_SURPRISAL_BITS, 1);
  return createElement("button", { "--intensity": intensity, onclick }, escapeToken(text));
}

export function renderTokens({ tokens, tokenProbs }, selectToken) {
  const buttons = tokens.map(({ text }, position) => createTokenButton(text, tokenProbs[position], () => selectToken(position)));
  getElement("tokens").replaceChildren(...buttons);
}

export function highlightToken({ ids, tokens, tokenProbs }, position) {
  selectButton([...getElement("tokens").children], position);
  const { id, text } = tokens[position];
  const p = tokenProbs[position];
  const description =
    p === null
      ? "is the first token, so it is not predicted"
      : `has probability ${formatPercent(p)}: a surprisal of ${computeSurprisal(p).toFixed(1)} bits`;
  const truncation = ids.length > tokens.length ? `; the panels use only the last ${tokens.length}` : "";
  getElement("token-note").textContent = ids.length
    ? `${formatCount(ids.length, "token")}${truncation}. ${quoteToken(text)} (id ${id}) ${description}. ` +
      "Click a token to select it in the panels below."
    : `With an empty prompt, the model's input is ${quoteToken(text)}.`;
}

/** Update the candidate list. Rows are reused between responses, so that their CSS transitions run. */
export function renderNextToken({ candidates, supportSize }, vocabSize, appendToken) {
  const list = getElement("next");
  const scale = Math.max(candidates[0].p, candidates[0].rawP);
  const createCells = () => ["name", "bar", "value"].map((className) => createElement("span", { class: className }));
  candidates.forEach(({ id, text, p, rawP }, rank) => {
    const row = list.children[rank] ?? list.appendChild(createElement("button", {}, ...createCells()));
    row.querySelector(".name").textContent = row.title = escapeToken(text);
    row.querySelector(".value").textContent = formatPercent(p);
    row.style.setProperty("--bar-width", p / scale);
    row.style.setProperty("--tick-offset", rawP / scale);
    row.classList.toggle("filtered", p === 0);
    row.onclick = () => appendToken(id);
  });
  const tailMass = Math.max(1 - candidates.reduce((sum, { p }) => sum + p, 0), 0);
  const tailNote = supportSize > candidates.length ? `; the unlisted ones total ${formatPercent(tailMass)}` : "";
  getElement("next-note").textContent =
    `${supportSize.toLocaleString("en")} of ${formatCount(vocabSize, "token")} can be sampled${tailNote}. ` +
    "Ticks mark the unmodified probabilities.";
}
