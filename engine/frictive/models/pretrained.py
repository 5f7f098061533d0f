"""Builds and loads `transformers` models with only the code that is installed.

Left to itself on a GPU, `transformers` downloads kernels from the Hub. That fails offline, and a model in evaluation
mode gets kernels that need not have a backward pass.
"""

import copy
import re
from typing import Any, NoReturn

import torch
import transformers

from frictive.errors import UserError
from frictive.models import lazy_weights, private_names

# Quantised formats whose kernels come from the Hub: those that can be read as plain weights instead, and the rest.
DEQUANTIZED = ("mxfp4", "fp8", "metal")
REFUSED = ("eetq", "fbgemm_fp8", "nvfp4")


def load(model_class: Any, name: str | None, config: Any, **options: Any) -> Any:
    """`model_class.from_pretrained`. The options are its own."""
    transformers.logging.disable_progress_bar()
    options |= {"use_kernels": False, "trust_remote_code": False, **_implementations(config)}
    with private_names.hub_kernels_from(_refuse_kernel), private_names.mxfp4_unpacking_wrapped(lazy_weights.lazily):
        return model_class.from_pretrained(name, config=_dequantizing(config), **options)


def on_meta(auto_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """The model with shapes and no weights."""
    options = {"dtype": dtype, "trust_remote_code": False, **_implementations(config)}
    with private_names.hub_kernels_from(_refuse_kernel), torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), **options)


def kept_in_fp32(model: Any, dtype: torch.dtype) -> int:
    """How many weights of a model from `on_meta` stay in fp32 when it is loaded in `dtype`."""
    patterns = [pattern.replace("*", ".*") for pattern in private_names.fp32_patterns(model, dtype)]
    return sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if parameter.dtype != dtype or any(re.search(pattern, name) for pattern in patterns)
    )


def stored_quantization(config: Any) -> dict[str, Any]:
    """How a checkpoint is quantised. It is empty for a plain one."""
    return getattr(config, "quantization_config", None) or {}


def is_dequantized(config: Any) -> bool:
    return stored_quantization(config).get("quant_method") in DEQUANTIZED


def _implementations(config: Any) -> dict[str, str | None]:
    """None is the built-in default. It overrides a config that names a kernel on the Hub."""
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # SDPA would leave the cap out
    return {"attn_implementation": "eager" if capped else None, "experts_implementation": None}


def _dequantizing(config: Any) -> Any:
    quantization = stored_quantization(config)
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


def _refuse_kernel(name: str, **_: Any) -> NoReturn:
    """A few architectures, such as RWKV, ask for a kernel whatever `use_kernels` says, and then do without."""
    raise FileNotFoundError(f"it needs the kernel {name} from the Hub, and Frictive downloads no code")
