"""Python imports this at start-up when its folder is on PYTHONPATH."""

import os
import traceback

import simulated_gpu

try:
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":  # that hides a real GPU too
        simulated_gpu.install()
except Exception:  # Python would report it and carry on, on the CPU
    traceback.print_exc()
    os._exit(1)
