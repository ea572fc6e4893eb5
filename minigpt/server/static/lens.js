// The logit lens: a row per layer, and a column per token position.

import { createElement, formatPercent, getElement, quoteToken, truncateToken } from "./dom.js";

export function renderLens({ tokens }, { startPosition, layers }, selectToken) {
  const inputs = tokens.slice(startPosition);
  const getColumnAttributes = (index) => ({
    "data-position": startPosition + index,
    onclick: () => selectToken(startPosition + index),
  });
  const createRow = (heading, cells) => createElement("tr", {}, createElement("th", { scope: "row" }, heading), ...cells);
  const headings = inputs.map(({ text }, index) =>
    createElement("th", { scope: "col", ...getColumnAttributes(index) }, truncateToken(text, 12)),
  );
  const rows = layers.map((predictions, layer) => {
    const cells = predictions.map(({ id, text, p }, index) => {
      const attributes = {
        ...getColumnAttributes(index),
        "--intensity": p,
        class: id === inputs[index + 1]?.id ? "correct" : "",
        title: `After ${quoteToken(inputs[index].text)}, layer ${layer} gives ${quoteToken(text)} ${formatPercent(p)}`,
      };
      return createElement("td", attributes, truncateToken(text, 12));
    });
    return createRow(layer, cells);
  });
  const head = createElement("thead", {}, createRow("layer", headings));
  getElement("lens").replaceChildren(createElement("table", {}, head, createElement("tbody", {}, ...rows)));
  getElement("lens-note").textContent =
    "Darker blue is a higher probability, and an underlined prediction is the actual next token. " +
    "The bottom row is the model's output." +
    (startPosition ? ` These are the last ${inputs.length} tokens.` : "");
}

export function highlightLensColumn(position) {
  const lens = getElement("lens");
  for (const cell of lens.querySelectorAll("[data-position]")) {
    cell.classList.toggle("selected", Number(cell.dataset.position) === position);
  }
  const heading = lens.querySelector("th.selected");
  if (!heading) return;
  const left = heading.offsetLeft - lens.scrollLeft;
  if (left < 60 || left + heading.offsetWidth > lens.clientWidth) lens.scrollLeft = heading.offsetLeft - lens.clientWidth / 2;
}
