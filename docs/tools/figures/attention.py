"""Chapter 8: three of GPT-2's 144 heads."""

from figures import load_gpt2
from minigpt.interpret import attention_maps
from minigpt.plotting import escape_label, figure

LESSON_FIGURES = {"attention": ["hello", "bank"]}
TEXT = "Then Mira Okafor spoke. We thanked Mira Okafor"
HEADS = {(4, 11): "the token before", (3, 0): "an earlier copy", (5, 5): "what followed that copy"}


def draw_heads(path):
    tokenizer = load_gpt2().tokenizer
    ids = tokenizer.encode(TEXT)
    tokens = [escape_label(tokenizer.decode([token_id])) for token_id in ids]
    patterns = attention_maps(load_gpt2(), ids)
    with figure(path, columns=3, size=(8.4, 3.5)) as panels:
        for axes, ((layer, head), description) in zip(panels, HEADS.items(), strict=True):
            image = axes.imshow(patterns[layer][head], vmin=0, vmax=1, aspect="equal")
            axes.set_xticks(range(len(ids)), tokens, rotation=90)
            axes.set_yticks(range(len(ids)), tokens)
            axes.set(title=f"Block {layer}, head {head}:\n{description}", xlabel="key: the token heard", ylabel="query")
            axes.label_outer()
        axes.figure.colorbar(image, ax=panels, label="share of attention", shrink=0.8)
