"""Chapter 14: the logit lens, and the sentiment lesson's figures."""

from figures import load_gpt2
from minigpt.interpret import logit_lens, plots
from minigpt.plotting import figure

LESSON_FIGURES = {"sentiment": ["probe", "colours"]}
TEXT = "The Eiffel Tower is in the city of"


def draw_logit_lens(path):
    model = load_gpt2()
    with figure(path, size=(7.5, 3.6)) as axes:
        plots.draw_logit_lens(axes, model, logit_lens(model, TEXT), plots.decode_tokens(model, model.encode(TEXT)))
