"""Runs a command on the real GPU if there is one, and otherwise on the simulated one."""

import os
import sys

import torch

import simulated_gpu

os.execvpe(sys.argv[1], sys.argv[1:], os.environ if torch.cuda.is_available() else simulated_gpu.environment())
