"""A name to a network with its loss and decoder."""

import logging

logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # On import, it warns where Triton is missing.
