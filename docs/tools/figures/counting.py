"""Chapter 1: the letter bigram matrix, and the sparsity of n-gram counts."""

LESSON_FIGURES = {"ngrams": ["pairs", "limit"]}
