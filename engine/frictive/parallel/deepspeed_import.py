"""DeepSpeed, imported for the right device and without its chatter. The other modules take it from here."""

import logging
import os
import warnings

import torch

# Otherwise DeepSpeed guesses from the packages that it finds, and warns on a CPU.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
import deepspeed

warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # addressed to DeepSpeed
deepspeed.utils.logger.setLevel(logging.ERROR)
