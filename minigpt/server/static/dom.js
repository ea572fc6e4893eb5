// DOM and formatting helpers. Text is inserted only as text nodes, so a token is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

function initialiseElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

export const createElement = (tag, attributes, ...children) =>
  initialiseElement(document.createElement(tag), attributes, children);

export const createSvgElement = (tag, attributes, ...children) =>
  initialiseElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const WHITESPACE_SYMBOLS = { " ": "·", "\n": "↵", "\t": "⇥" };

/** Replace whitespace and control characters with visible symbols. */
export const escapeToken = (text) =>
  text.replace(/[\p{C}\p{Z}]/gu, (c) => WHITESPACE_SYMBOLS[c] ?? `\\u{${c.codePointAt(0).toString(16)}}`);

export const quoteToken = (text) => `“${escapeToken(text)}”`;

export function truncateToken(text, maxLength) {
  const characters = [...escapeToken(text)];
  return characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : characters.join("");
}

export const formatPercent = (p) => (p === 0 ? "0%" : p < 0.0005 ? "<0.1%" : `${(100 * p).toFixed(1)}%`);

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const getCssVariable = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

/** Mark the button at `selectedIndex` as pressed, and make it the group's only tab stop. */
export function selectButton(buttons, selectedIndex) {
  buttons.forEach((button, index) => {
    button.setAttribute("aria-pressed", index === selectedIndex);
    button.tabIndex = index === selectedIndex ? 0 : -1;
  });
}

/** Make the arrow keys move the selection in a grid of buttons with `columnCount` columns. */
export function enableArrowKeys(group, columnCount) {
  group.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
    const buttons = [...group.querySelectorAll("button")];
    const target = step && buttons[buttons.indexOf(event.target) + step];
    if (!target) return;
    event.preventDefault();
    target.click();
    target.focus();
  });
}
