// The text's trajectory through embedding space, and the top predictions after the selected token.

import { createSvgElement, formatPercent, getElement, quoteToken, truncateToken } from "./dom.js";

// In pixels.
const MARGIN = 28;
const CHARACTER_WIDTH = 7.3;
const LINE_HEIGHT = 14;

/** Return a function that converts projected coordinates to pixels, scaled so that all `points` fit. */
function createScale(points, width, height) {
  const [scaleX, scaleY] = [width, height].map((pixels, axis) => {
    const values = points.map((point) => point[axis]);
    const [min, max] = [Math.min(...values), Math.max(...values)];
    return (value) => MARGIN + (max > min ? (value - min) / (max - min) : 0.5) * (pixels - 2 * MARGIN);
  });
  return ([x, y]) => ({ x: scaleX(x), y: height - scaleY(y) });
}

/** Return a function that creates a label at the nearest unoccupied position, or no label if there is none. */
function createLabeller(markers, width, height) {
  const occupied = markers.map(({ x, y }) => ({ x: x - 4, y: y - 4, w: 8, h: 8 }));
  const areOverlapping = (a, b) => a.x < b.x + b.w && b.x < a.x + a.w && a.y < b.y + b.h && b.y < a.y + a.h;
  const isInBounds = ({ x, y, w, h }) => x >= 0 && x + w <= width && y >= 0 && y + h <= height;
  return ({ x, y }, text, className) => {
    const w = [...text].length * CHARACTER_WIDTH;
    const candidates = [0, -1, 1, -2, 2].flatMap((lineOffset) =>
      [x + 9, x - 9 - w, x - w / 2].map((left) => ({ x: left, y: y + (lineOffset - 0.5) * LINE_HEIGHT, w, h: LINE_HEIGHT })),
    );
    const box = candidates.find((box) => isInBounds(box) && !occupied.some((other) => areOverlapping(box, other)));
    if (!box) return [];
    occupied.push(box);
    const background = createSvgElement("rect", { x: box.x, y: box.y, width: w, height: LINE_HEIGHT, rx: 3 });
    const label = createSvgElement("text", { x: box.x, y: box.y + 11, class: className }, text);
    return createSvgElement("g", {}, background, label);
  };
}

const createLine = (a, b, attributes) => createSvgElement("line", { x1: a.x, y1: a.y, x2: b.x, y2: b.y, ...attributes });

const createMarker = ({ x, y, text }, attributes) =>
  createSvgElement("circle", { cx: x, cy: y, r: 4, ...attributes }, createSvgElement("title", {}, quoteToken(text)));

export function renderMap({ tokens, points, predictions }, position, hiddenSize, selectToken) {
  const map = getElement("map");
  const size = [map.clientWidth, map.clientHeight];
  // The scale covers the predictions at every position, so that it does not change with the selection.
  const toPixels = createScale([...points, ...predictions.flat().map(({ point }) => point)], ...size);
  const path = tokens.map((token, index) => ({ ...token, ...toPixels(points[index]) }));
  const selected = path[position];
  const candidates = predictions[position].map((token) => ({ ...token, ...toPixels(token.point) }));
  const createLabel = createLabeller([...path, ...candidates], ...size);
  const labels = [
    createLabel(selected, truncateToken(selected.text, 16), "selected"),
    ...candidates.map((token) => createLabel(token, `${truncateToken(token.text, 16)} ${formatPercent(token.p)}`, "prediction")),
  ];
  const labelledTexts = new Set([selected, ...candidates].map(({ text }) => text));
  for (const token of path) {
    if (!labelledTexts.has(token.text)) labels.push(createLabel(token, truncateToken(token.text, 16), "step"));
    labelledTexts.add(token.text);
  }
  map.replaceChildren(
    ...path.slice(1).map((end, index) => createLine(path[index], end, { class: end === selected ? "step last" : "step" })),
    ...candidates.map((end) => createLine(selected, end, { class: "prediction", "stroke-width": 1 + 7 * end.p })),
    ...path.map((token, index) => createMarker(token, { class: "step", onclick: () => selectToken(index) })),
    ...candidates.map((token) => createMarker(token, { class: "prediction" })),
    createMarker(selected, { class: "selected", r: 6.5 }),
    ...labels.flat(),
  );
  getElement("map-note").textContent =
    `Blue is the text, and orange is the top predictions after ${quoteToken(selected.text)}. ` +
    `The axes are the first two principal components of these tokens' ${hiddenSize}-dimensional embeddings.`;
}
