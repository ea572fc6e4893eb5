"""Interpretability tools. Each takes a `Model` and returns NumPy arrays: see docs/looking-inside.md."""

from minigpt.interpret.embeddings import analogy, embed_word, embedding_map, encode_word, neighbours, trajectory
from minigpt.interpret.heads import ablation, ablation_costs, attention_maps, create_repeated_tokens, induction_scores
from minigpt.interpret.predictions import guesses, logit_lens, surprise
from minigpt.interpret.probes import Probe, fit_probe, load_probe, sentence_vectors, steering, token_scores
from minigpt.interpret.tables import Table, read_table
from minigpt.interpret.weights import histogram, moving_average, weight_matrix

__all__ = [
    "Probe",
    "Table",
    "ablation",
    "ablation_costs",
    "analogy",
    "attention_maps",
    "create_repeated_tokens",
    "embed_word",
    "embedding_map",
    "encode_word",
    "fit_probe",
    "guesses",
    "histogram",
    "induction_scores",
    "load_probe",
    "logit_lens",
    "moving_average",
    "neighbours",
    "read_table",
    "sentence_vectors",
    "steering",
    "surprise",
    "token_scores",
    "trajectory",
    "weight_matrix",
]
