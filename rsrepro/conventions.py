"""Figures that several packages must agree on. It imports nothing, so that `--help` can use them too."""

SPLIT_RATIO = (7, 3)
SPLIT_SEED = 96
MAX_DETECTIONS = 300  # For each image.
GREY = 114  # What pads a picture.
