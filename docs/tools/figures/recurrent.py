"""Chapter 5: the representations of recurrent networks, and their accuracy on long-range dependencies."""

LESSON_FIGURES = {"recurrent": ["cycle", "surprise", "clusters", "memory"]}
