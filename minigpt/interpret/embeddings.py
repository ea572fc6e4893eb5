"""Token embeddings: nearest neighbours, analogies and two-dimensional projections."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minigpt.api import Model, Prompt
from minigpt.errors import MiniGPTError
from minigpt.interpret.predictions import get_vocab_size, guesses
from minigpt.ops.arrays import Array
from minigpt.validation import validate_integer, validate_token_ids

Word = str | int  # a word, or one token's id


class NearestTokens(NamedTuple):
    ids: Array  # (top,), in descending order of similarity
    similarities: Array  # (top,): cosine similarity


class Trajectory(NamedTuple):
    ids: Array  # (T,)
    points: Array  # (T, 2): the projected embeddings of `ids`
    fan_ids: Array  # (T, top): the most probable next tokens at each position
    fan_probs: Array  # (T, top): their probabilities
    fan_points: Array  # (T, top, 2): their projected embeddings
    actual: Array  # (T - 1,): the probability of the actual next token


def get_embedding_table(model: Model) -> Array:
    """Return the unquantised token embeddings, without padding rows.  (V, C)"""
    return model.ops.to_numpy(model.weights.params.tokens)[: get_vocab_size(model)]


def encode_word(model: Model, word: Word) -> Array:
    """Return the token ids of `word` with a leading space, unless the space increases the token count."""
    if not isinstance(word, str):
        return validate_token_ids([word], get_vocab_size(model), dimensions=(1,))
    ids = model.encode_sequence(word)
    try:
        return ids if word[0].isspace() else min(model.encode_sequence(" " + word), ids, key=len)
    except MiniGPTError:  # the vocabulary has no space character
        return ids


def embed_word(model: Model, word: Word) -> Array:
    """Return the mean embedding of the tokens of `word`.  (C,)"""
    ids = model.ops.from_numpy(encode_word(model, word))
    return model.ops.to_numpy(model.weights.params.tokens[ids]).mean(axis=0)


def l2_norm(vectors: Array) -> Array:
    """|x| = √(x · x), plus 1e-30 to avoid division by zero.  (..., C) -> (...)"""
    return np.sqrt(np.einsum("...c,...c->...", vectors, vectors)) + 1e-30


def l2_normalise(vectors: Array) -> Array:
    """x / |x|.  (..., C) -> (..., C)"""
    return vectors / l2_norm(vectors)[..., None]


def embed_text(model: Model, text: Prompt) -> Array:
    """Return the mean-pooled final hidden state of `text`, normalised to unit length.  (C,)"""
    hidden = model.activations(model.encode_sequence(text), "ln_final")["ln_final"]
    return l2_normalise(hidden.mean(axis=0))


def find_nearest_tokens(table: Array, vector: Array, top: int, excluded: Sequence[int] | Array = ()) -> NearestTokens:
    """Return the `top` rows of `table` with the highest cosine similarity to `vector`: a · b / (|a| |b|)."""
    similarities = table @ l2_normalise(vector) / l2_norm(table)
    ranking = np.argsort(-similarities, kind="stable")
    top_ids = ranking[~np.isin(ranking, excluded)][: validate_integer("top", top, minimum=1)]
    return NearestTokens(top_ids, similarities[top_ids])


def neighbours(model: Model, word: Word, top: int = 10) -> NearestTokens:
    """Return the `top` tokens whose mean-centred embeddings have the highest cosine similarity to that of `word`."""
    table, ids = get_embedding_table(model), encode_word(model, word)
    table = table - table.mean(axis=0)  # untrained tokens lie near the mean, and would be similar to every word
    return find_nearest_tokens(table, table[ids].mean(axis=0), top, excluded=ids)


def analogy(model: Model, a: Word, b: Word, c: Word, top: int = 5) -> NearestTokens:
    """Solve a : b :: c : ?. Return the `top` tokens nearest to b/|b| - a/|a| + c/|c|, excluding `a`, `b` and `c`."""
    input_ids = np.concatenate([encode_word(model, word) for word in (a, b, c)])
    a_vector, b_vector, c_vector = (l2_normalise(embed_word(model, word)) for word in (a, b, c))
    return find_nearest_tokens(get_embedding_table(model), b_vector - a_vector + c_vector, top, excluded=input_ids)


def project_pca(vectors: Array) -> Array:
    """Project `vectors` onto their first two principal components.  (N, C) -> (N, 2)"""
    centred = vectors - vectors.mean(axis=0)
    if not np.isfinite(centred).all():
        raise MiniGPTError("the vectors to project are not finite: the model's weights may contain NaN or infinity")
    if len(centred) < centred.shape[1]:  # X Xᵀ and Xᵀ X give the same points, so decompose the smaller matrix
        eigenvalues, eigenvectors = np.linalg.eigh(centred @ centred.T)
        points = eigenvectors[:, :-3:-1] * np.sqrt(np.abs(eigenvalues[:-3:-1]))
    else:
        _, eigenvectors = np.linalg.eigh(centred.T @ centred)
        points = centred @ eigenvectors[:, :-3:-1]
    points = np.pad(points, [(0, 0), (0, 2 - points.shape[1])])
    # An eigenvector's sign is arbitrary, so make each axis's largest coordinate positive.
    extremes = points[np.abs(points).argmax(axis=0), [0, 1]]
    return points * np.where(extremes < 0, -1, 1).astype(points.dtype)


def embedding_map(model: Model, words: Sequence[Word] | Array) -> Array:
    """Return the two-dimensional PCA projection of the normalised embeddings of `words`.  (N, 2)"""
    if isinstance(words, str) or len(words) == 0:
        raise MiniGPTError(f"words must be a non-empty list of words or token ids, not {words!r:.40}")
    return project_pca(l2_normalise(np.stack([embed_word(model, word) for word in words])))


def trajectory(model: Model, text: Prompt, top: int = 5, activations: Mapping[str, Array] | None = None) -> Trajectory:
    """Project the embeddings of the tokens of `text`, and of the `top` predictions at each position, onto one plane."""
    ids = model.encode_sequence(text)
    predictions = guesses(model, ids, top, activations)
    unique_ids, inverse_indices = np.unique(np.column_stack([ids, predictions.ids]), return_inverse=True)
    points = embedding_map(model, unique_ids)[inverse_indices.reshape(len(ids), -1)]
    return Trajectory(ids, points[:, 0], predictions.ids, predictions.probs, points[:, 1:], predictions.actual)
