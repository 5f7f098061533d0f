"""Translates a request into vLLM's sampling parameters."""

from typing import Any

import numpy as np

from frictive.rollout.sampling import Request, Sampling


def sampling_parameters(request: Request, sampling: Sampling) -> dict[str, Any]:
    """The parameters have the same names in vLLM's engine and in its server."""
    return {
        "seed": int(np.random.SeedSequence([request.seed, request.index]).generate_state(1)[0]),
        "max_tokens": request.max_new_tokens,
        "min_tokens": sampling.min_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "stop_token_ids": sorted(sampling.stop_token_ids),
        "logprobs": 0,  # of the drawn token alone
        # A server would otherwise take these from the model's own files.
        "ignore_eos": True,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
    }
