"""The tokens at which every sampler ends a turn."""

from typing import Any

from torch import nn

from frictive.data.chat.stops import stop_tokens
from frictive.tree.scoring import language_model


def end_tokens(model: nn.Module, tokenizer: Any) -> frozenset[int]:
    """The generation config's end tokens, and the tokens with which the chat template ends a turn."""
    return frozenset(stop_tokens(tokenizer, language_model(model).generation_config))
