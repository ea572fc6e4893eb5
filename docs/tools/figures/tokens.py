"""Chapter 6: the token count of one sentence in four languages, against the number of GPT-2's merges."""

from figures import load_gpt2
from minigpt.plotting import figure

LESSON_FIGURES = {"tokens": ["growth"]}
TRANSLATIONS = {
    "English": "The children played in the garden until evening, and then their mother called them in for dinner.",
    "German": "Die Kinder spielten bis zum Abend im Garten, und dann rief ihre Mutter sie zum Abendessen herein.",
    "Russian": "Дети играли в саду до вечера, а потом мама позвала их ужинать.",
    "Japanese": "子供たちは夕方まで庭で遊び、それから母親が夕食に呼びました。",
}


def draw_merges(path):
    tokenizer = load_gpt2().tokenizer
    merge_counts = [round(50_000 ** (step / 30)) for step in range(31)]
    encoders = [
        tokenizer.ops.bpe_encoder(tokenizer.byte_ids, tokenizer.merges[:merge_count]) for merge_count in merge_counts
    ]
    with figure(path, size=(7, 3.2)) as axes:
        for language, sentence in TRANSLATIONS.items():
            lengths = [len(encode(sentence)) for encode in encoders]
            (line,) = axes.plot(merge_counts, lengths)
            axes.text(58_000, lengths[-1], f"{language}: {lengths[-1]}", color=line.get_color(), va="center")
        axes.set(title="One sentence in four languages shrinks as GPT-2's merges are added", xscale="log")
        axes.set(xlabel="merges in use", ylabel="tokens", xlim=(1, 50_000), ylim=(0, None))
