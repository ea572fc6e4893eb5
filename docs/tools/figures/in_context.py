"""Chapter 16: figures of in-context learning."""

LESSON_FIGURES = {"in-context": ["shots", "induction", "sums"]}
