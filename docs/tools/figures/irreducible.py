"""Chapter 17: figures of the rule 30 cellular automaton."""

LESSON_FIGURES = {"irreducible": ["rule", "learning"]}
