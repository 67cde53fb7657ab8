"""Train a fork of Ultralytics by its own code."""
