"""Chapter 4: LeNet's filters and embeddings, and its predictions on blurred images."""

LESSON_FIGURES = {"digits": ["features", "embedding", "blur"]}
