"""Chapter 3: a loss surface, optimisers, learning curves and extrapolation."""

LESSON_FIGURES = {"descent": ["surface", "race", "curves", "beyond"]}
