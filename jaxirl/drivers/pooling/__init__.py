"""One set of weights for many goals and contexts, and what it predicts."""
