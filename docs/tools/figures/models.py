"""Chapter 2: least-squares fits to free-fall data, a single neuron, and MLPs of increasing size."""

LESSON_FIGURES = {"models": ["fits"], "neurons": ["one", "basins"]}
