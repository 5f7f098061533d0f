"""Builds and loads `transformers` models with only the code that is installed.

Left to itself on a GPU, `transformers` downloads kernels from the Hub. That fails offline, and a model in evaluation
mode gets kernels that need not have a backward pass.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import transformers
from transformers.integrations import hub_kernels

from frictive.errors import UserError
from frictive.tree.interface import replaced

# Quantised formats whose kernels come from the Hub: those that can be read as plain weights instead, and the rest.
DEQUANTIZED = ("mxfp4", "fp8", "metal")
REFUSED = ("eetq", "fbgemm_fp8", "nvfp4")


def load(kind: Any, name: str | None, config: Any, **options: Any) -> Any:
    """`kind.from_pretrained`. The options are its own."""
    transformers.logging.disable_progress_bar()
    with _without_hub_kernels():
        return kind.from_pretrained(
            name, config=_dequantizing(config), use_kernels=False, **_implementations(config), **options
        )


def on_meta(kind: Any, config: Any) -> Any:
    """The model with shapes and no weights."""
    with _without_hub_kernels(), torch.device("meta"):
        return kind._from_config(copy.deepcopy(config), **_implementations(config))


def _implementations(config: Any) -> dict[str, str | None]:
    """None is the built-in default. It overrides a config that names a kernel on the Hub."""
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # SDPA would leave the cap out
    return {"attn_implementation": "eager" if capped else None, "experts_implementation": None}


def _dequantizing(config: Any) -> Any:
    quantization = getattr(config, "quantization_config", None) or {}
    method = quantization.get("quant_method")
    if method in REFUSED:
        raise UserError(
            f"{config.name_or_path} is quantised with {method}, which runs only on kernels that are downloaded from "
            "the Hub. Use the model's unquantised checkpoint."
        )
    if method in DEQUANTIZED:
        config = copy.deepcopy(config)
        config.quantization_config = quantization | {"dequantize": True}
    return config


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """A few architectures, such as RWKV, ask for a kernel whatever `use_kernels` says, and then do without."""

    def refuse(name: str, **_: Any) -> NoReturn:
        raise FileNotFoundError(f"it needs the kernel {name} from the Hub, and Frictive downloads no code")

    with replaced(hub_kernels, "get_kernel_hub", refuse):
        yield
