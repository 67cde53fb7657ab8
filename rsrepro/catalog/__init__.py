"""Turn a model's name into a `ModelSpec`: a baseline, its edits, and the user's recorded code."""
