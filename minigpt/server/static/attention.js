// The attention panel: a thumbnail of every head's pattern, and the selected head at full size.

import {
  createElement,
  enableArrowKeys,
  escapeToken,
  getCssVariable,
  getElement,
  quoteToken,
  selectButton,
  truncateToken,
} from "./dom.js";

const LABEL_MARGIN = 84; // pixels for the axis labels
const getTriangleSize = (n) => (n * (n + 1)) / 2;

export class AttentionPanel {
  constructor({ layerCount, headCount }, selectToken) {
    Object.assign(this, { headCount, selectedHead: 0, buttons: [] });
    const grid = getElement("heads");
    grid.style.setProperty("--head-count", headCount);
    grid.append(createElement("span", {}), ...Array.from({ length: headCount }, (_, head) => createElement("span", {}, head)));
    for (let head = 0; head < layerCount * headCount; head++) {
      if (head % headCount === 0) grid.append(createElement("span", {}, head / headCount));
      const label = { title: this.getHeadName(head), "aria-label": this.getHeadName(head) };
      const button = createElement("button", { ...label, onclick: () => this.selectHead(head) }, createElement("canvas", {}));
      this.buttons.push(grid.appendChild(button));
    }
    enableArrowKeys(grid, headCount);
    const canvas = getElement("pattern");
    canvas.onpointermove = (event) => this.describeCell(this.getCellAt(event));
    canvas.onpointerleave = () => this.describeCell(null);
    canvas.onclick = (event) => this.getCellAt(event) && selectToken(this.getCellAt(event).row);
  }

  getHeadName(head) {
    return `Layer ${Math.floor(head / this.headCount)}, head ${head % this.headCount}`;
  }

  /** Return √weight. The server sends 255 √weight as a byte, which resolves small weights, for the lower triangle only. */
  getSqrtWeight(head, row, column) {
    return this.bytes.charCodeAt(head * getTriangleSize(this.tokens.length) + getTriangleSize(row) + column) / 255;
  }

  render({ tokens, attention }) {
    this.tokens = tokens;
    this.bytes = atob(attention);
    const rgb = getCssVariable("--blue").match(/\w\w/g).map((hex) => parseInt(hex, 16));
    const tokenCount = tokens.length;
    const image = new ImageData(tokenCount, tokenCount);
    for (let index = 0; index < tokenCount * tokenCount; index++) image.data.set(rgb, 4 * index);
    this.buttons.forEach(({ firstChild: canvas }, head) => {
      for (let row = 0; row < tokenCount; row++) {
        for (let column = 0; column <= row; column++) {
          image.data[4 * (row * tokenCount + column) + 3] = 255 * this.getSqrtWeight(head, row, column);
        }
      }
      canvas.width = canvas.height = tokenCount;
      canvas.getContext("2d").putImageData(image, 0, 0);
    });
    getElement("heads").classList.toggle("dense", tokenCount > 40);
  }

  selectHead(head) {
    this.selectedHead = head;
    this.selectPosition(this.position);
  }

  selectPosition(position) {
    this.position = position;
    selectButton(this.buttons, this.selectedHead);
    getElement("head-name").textContent = this.getHeadName(this.selectedHead);
    this.drawPattern();
    this.describeCell(null);
    const spans = this.tokens.map(({ text }, index) => {
      const intensity = index <= position ? this.getSqrtWeight(this.selectedHead, position, index) : 0;
      const className = index > position ? "masked" : index === position ? "selected" : "";
      return createElement("span", { "--intensity": intensity, class: className }, escapeToken(text));
    });
    getElement("attended").replaceChildren(...spans);
    getElement("attended").scrollTop = spans[position].offsetTop + 30 - getElement("attended").clientHeight;
  }

  drawPattern() {
    const canvas = getElement("pattern");
    const size = canvas.clientWidth;
    const tokenCount = this.tokens.length;
    this.margin = (size - LABEL_MARGIN) / tokenCount >= 9 ? LABEL_MARGIN : 0; // 0 hides labels that do not fit
    this.cellSize = Math.min((size - this.margin) / tokenCount, 44);
    const { margin, cellSize } = this;
    const side = cellSize * tokenCount;
    canvas.width = size * devicePixelRatio;
    canvas.height = (side + margin * 0.8) * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.fillStyle = getCssVariable("--inset");
    context.fillRect(margin, 0, side, side);
    context.imageSmoothingEnabled = false;
    context.drawImage(this.buttons[this.selectedHead].firstChild, margin, 0, side, side);
    context.strokeStyle = getCssVariable("--orange");
    context.lineWidth = 2;
    context.strokeRect(margin + 1, this.position * cellSize + 1, (this.position + 1) * cellSize - 2, cellSize - 2);
    if (!margin) return;
    context.font = `${Math.min(cellSize, 12)}px ${getCssVariable("--mono")}`;
    context.textAlign = "right";
    context.textBaseline = "middle";
    this.tokens.forEach(({ text }, index) => {
      context.fillStyle = getCssVariable(index === this.position ? "--orange" : "--text");
      context.fillText(truncateToken(text, 10), margin - 6, (index + 0.5) * cellSize);
      context.save();
      context.translate(margin + (index + 0.5) * cellSize, side + 6);
      context.rotate(-Math.PI / 3);
      context.fillText(truncateToken(text, 9), 0, 0);
      context.restore();
    });
  }

  getCellAt({ offsetX, offsetY }) {
    const [row, column] = [offsetY, offsetX - this.margin].map((pixels) => Math.floor(pixels / this.cellSize));
    return row >= 0 && row < this.tokens?.length && column <= row ? { row, column: Math.max(column, 0) } : null;
  }

  /** Describe `cell` in the caption, or if it is null the largest weight in the selected token's row. */
  describeCell(cell) {
    if (!this.tokens) return;
    const row = cell?.row ?? this.position;
    const sqrtWeights = Array.from({ length: row + 1 }, (_, column) => this.getSqrtWeight(this.selectedHead, row, column));
    const column = cell?.column ?? sqrtWeights.indexOf(Math.max(...sqrtWeights));
    const target = column === row ? "itself" : quoteToken(this.tokens[column].text);
    getElement("pattern-note").textContent =
      `${quoteToken(this.tokens[row].text)} gives ${Math.round(100 * sqrtWeights[column] ** 2)}% of its attention to ${target}.`;
  }
}
