"""A fit, from top to bottom: build a `Task`, `choose` its `Plan`, and `run` that to get a `Fit`."""
