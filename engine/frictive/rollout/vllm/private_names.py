"""The private names of vLLM and `transformers` that sampling in this process uses, for want of a public way.

Each fails loudly if its library moves it. pyproject.toml bounds the libraries' versions.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import Tensor
from transformers import CONFIG_MAPPING

from frictive.overrides import replaced


def config_classes_kept() -> AbstractContextManager[Any]:
    """vLLM registers its own config classes with `transformers`, and a later run could not load a model with them."""
    return patch.dict(CONFIG_MAPPING._extra_content)


def repack_for_cpu(engine: Any) -> None:
    """Its CPU kernels take packed weights. A reload packs neither the experts nor a tied head again."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    [model] = engine.apply_model(lambda model: model)
    for module in model.modules():
        if isinstance(module, ParallelLMHead):
            module.quant_method.process_weights_after_loading(module)
        elif isinstance(module, RoutedExperts):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


def add_adapter(engine: Any, request: Any, tensors: dict[str, Tensor], rank: int) -> list[str]:
    """`add_lora` from memory, where it would read a folder. Returns the names of the layers that vLLM leaves out."""
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper

    [manager] = engine.collective_rpc(lambda worker: worker.model_runner.lora_manager)
    layers = manager._adapter_manager
    mapper = getattr(layers.model, "hf_to_vllm_mapper", None)
    adapter = LoRAModel.from_lora_tensors(
        request.lora_int_id,
        tensors,
        PEFTHelper(r=rank, lora_alpha=rank, target_modules=[]),  # a scale of 1
        device=str(manager.device),
        dtype=manager.lora_config.lora_dtype,
        weights_mapper=mapper and mapper.get_rename_mapper(),
    )
    adapter.is_3d_lora_weight = True  # any experts are fused
    with replaced(manager, "_load_adapter", lambda _: adapter):
        engine.add_lora(request)
    return sorted(name for name in adapter.loras if name.removesuffix(".base_layer") not in layers.modules)


def shut_down(engine: Any) -> None:
    """Frees the engine. Left to itself, it would also destroy the run's process group."""
    with patch("vllm.distributed.parallel_state.destroy_distributed_environment"):
        engine.engine_core.shutdown()
