// The Python source under each panel, which the server reads from its own modules.

import { createElement } from "./dom.js";

const SYNTAX_PATTERN = /("""[^]*?"""|#.*)|\b(def|return|if|else|elif|for|in|while|not|and|or|raise|del|None|lambda)\b/g;

function highlightSyntax(source) {
  const tags = [null, "i", "b"]; // the split cycles through plain text, a comment and a keyword
  return source.split(SYNTAX_PATTERN).flatMap((text, index) => {
    const tag = tags[index % tags.length];
    if (!text) return [];
    return tag ? createElement(tag, {}, text) : text;
  });
}

export function renderCode(functionsByPanel) {
  for (const details of document.querySelectorAll("[data-code]")) {
    const functions = functionsByPanel[details.dataset.code];
    const names = functions.map(({ name }) => createElement("code", {}, name));
    const source = functions.map(({ file, source }) => `# ${file}\n${source}`).join("\n").trimEnd();
    details.append(
      createElement("summary", {}, "NumPy source:", ...names),
      createElement("pre", { tabindex: 0 }, ...highlightSyntax(source)),
    );
    details.open = matchMedia("(min-width: 900px)").matches;
  }
}
