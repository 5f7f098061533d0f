"""What `--model` names: its config, its tokenizer and its identity, all without loading a weight."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Literal

import xxhash
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from frictive.config import DEFAULT_MAX_LENGTH
from frictive.data.chat.stops import configured_stops
from frictive.data.encoder import Encoder
from frictive.errors import UserError
from frictive.models import agent_profile, lazy_weights, pretrained

CONTENT = ("config.json", "adapter_config.json", "*.safetensors", "*model*.bin")
BASE_RECORD = "base_fingerprint.txt"  # in an adapter's folder: the `base_hash` of the model that it was trained on
QUANTIZATION_RECORD = "base_quantization.json"  # there too, if that model was in 4 bits: its `BitsAndBytesConfig`
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)
# The name of an adapter's copy of the embeddings or the head.
EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|(word_|tok_)?embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)


@dataclass(frozen=True)
class Source:
    base: str  # a Hub id, or an absolute path
    adapter: str | None
    config: Any
    quantize: Literal["nf4"] | None = None  # the base is loaded in 4 bits, of this type

    @classmethod
    def find(cls, name: str) -> "Source":
        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists()):
            raise UserError(f"{name}: no such model folder.")
        if Path(name, "run.json").exists() and not any(Path(name).glob("*config.json")):
            raise UserError(f"{name} is a run's folder. A finished run has its model in {Path(name, 'model')}.")
        try:
            if adapter := _file(name, "adapter_config.json", is_first=True):
                base = cls.find(json.loads(adapter.read_text())["base_model_name_or_path"])
                if base.adapter:
                    raise UserError(f"{name} is an adapter on the adapter {base.adapter}. Export that one first.")
                source = cls(base.base, name, base.config)
            else:
                source = cls(name, None, AutoConfig.from_pretrained(name, trust_remote_code=False))
            is_quantized = source.is_stored_in_4_bits or source.recorded_quantization()
            return replace(source, quantize="nf4" if is_quantized else None)
        except (OSError, ValueError, KeyError, StrictDataclassError) as error:
            raise UserError(f"{name} is not a model folder or a Hub id that can be read: {_gist(error)}") from None

    @property
    def positions(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**31

    @property
    def vocab_size(self) -> int:
        """An adapter may have added tokens."""
        sizes = [len(tensor) for name, tensor in self.adapter_tensors().items() if EMBEDDINGS.search(name)]
        trained = self._adapter_config().get("trainable_token_indices") or []
        tokens = [token for group in trained.values() for token in group] if isinstance(trained, dict) else trained
        return max(sizes or [self.config.get_text_config().vocab_size, *(token + 1 for token in tokens)])

    def encoder(self, max_length: int | None) -> Encoder:
        limit = self.positions
        if max_length and max_length > limit:
            raise UserError(f"--max-length {max_length} is more than the {limit} positions of {self.base}.")
        name = self._holder_of("tokenizer_config.json")
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{name} has no tokenizer that can be read: {_gist(error)}") from None
        if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
            raise UserError(f"{name} needs a tokenizer.json. Save the model's tokenizer into it.")
        stops = configured_stops(self.generation_config() or self.config.get_text_config())
        return Encoder(tokenizer, max_length or min(limit, DEFAULT_MAX_LENGTH), self.vocab_size, stops)

    @property
    def is_reward_model(self) -> bool:
        return self._adapter_config().get("task_type") == "SEQ_CLS" if self.adapter else self.base_is_reward_model

    @property
    def base_is_reward_model(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @property
    def is_stored_in_4_bits(self) -> bool:
        stored = pretrained.stored_quantization(self.config)
        return bool(stored.get("load_in_4bit")) and stored.get("bnb_4bit_quant_type") == "nf4"

    def recorded_quantization(self) -> dict[str, Any]:
        """How the base was quantised while the adapter trained, if it was."""
        path = self.adapter and _file(self.adapter, QUANTIZATION_RECORD)
        return json.loads(path.read_text()) if path else {}

    def require_reward_model(self) -> None:
        if not self.is_reward_model:
            raise UserError(f"{self.adapter or self.base} is not a sequence classifier. recipes/reward.py trains one.")

    def weight_files(self) -> list[Path]:
        """The base model's."""
        for single in ("model.safetensors", "pytorch_model.bin"):
            if path := _file(self.base, single):
                return [path]
            if index := _file(self.base, f"{single}.index.json"):
                names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
                files = {name: _file(self.base, name) for name in names}
                if absent := [name for name, path in files.items() if not path]:
                    raise UserError(f"{self.base} has no {absent[0]}.")
                return [path for path in files.values() if path]
        raise UserError(f"{self.base} has no model.safetensors.")

    def adapter_tensors(self) -> dict[str, Tensor]:
        """Lazy tensors, by their names in the adapter's file."""
        if not self.adapter:
            return {}
        path = _file(self.adapter, "adapter_model.safetensors") or _file(self.adapter, "adapter_model.bin")
        if not path:
            raise UserError(f"{self.adapter} has no adapter_model.safetensors.")
        try:
            return lazy_weights.state_dict([path])
        except (OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
            raise UserError(f"{path} cannot be read: {_gist(error)}") from None

    def carried_files(self) -> dict[str, bytes]:
        """A friction agent's profile, and what a multimodal model needs to prepare images, video and sound."""
        paths = {name: _file(self._holder_of(name), name) for name in (*PROCESSOR_FILES, agent_profile.FILE_NAME)}
        return {name: path.read_bytes() for name, path in paths.items() if path}

    def profile(self) -> agent_profile.AgentProfile:
        """As a friction agent. Any other model has the default."""
        path = _file(self._holder_of(agent_profile.FILE_NAME), agent_profile.FILE_NAME)
        try:
            return agent_profile.AgentProfile.read(path.parent) if path else agent_profile.AgentProfile()
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read: {_gist(error)}") from None

    def generation_config(self) -> Any:
        name = self._holder_of("generation_config.json")
        try:
            return GenerationConfig.from_pretrained(name) if _file(name, "generation_config.json") else None
        except (OSError, ValueError) as error:
            raise UserError(f"{name} has a generation_config.json that cannot be read: {_gist(error)}") from None

    def fingerprint(self) -> str:
        """Changes when the weights or the config do, and not when they move.

        An adapter has none if its base is known to have changed since it was trained. That is refused.
        """
        digest = _extended(xxhash.xxh3_128(), self.base, "config.json")
        if self.adapter:
            self._check_base(Path(self.adapter), digest)
            digest = _extended(digest, self.adapter, "adapter_config.json")
        return digest.hexdigest()

    def base_hash(self) -> str:
        """Of the base's config and weights. Unlike a fingerprint, it is the same on the Hub and in a folder."""
        files = filter(None, [_file(self.base, "config.json"), *self.weight_files()])
        return _with_content(xxhash.xxh3_128(), files).hexdigest()

    @property
    def cache_suffix(self) -> str:
        """What else tells its cached results from those of another model with this fingerprint.

        Release 0.3.0 left out an adapter made on a multimodal class, and cached the bare base's results for it.
        """
        adapted = "-adapted" if self.adapter and "text_config" in self.config.sub_configs else ""
        return f"{adapted}-{self.quantize}" if self.quantize else adapted

    def _check_base(self, adapter: Path, base: xxhash.xxh3_128) -> None:
        run = adapter.parents[2] if adapter.parent.parent.name == "checkpoints" else adapter.parent
        if record := _file(str(adapter), BASE_RECORD):
            recorded = record.read_text().strip()
            # Most folders have their hash as their fingerprint, which saves reading them again.
            changed = recorded != base.hexdigest() and recorded != self.base_hash()
        else:
            record = run / "run.json"
            changed = adapter.name == "model" and record.exists() and self._contradicts(record, base)
        if changed:
            raise UserError(
                f"{self.base} has changed since the adapter {adapter} was trained on it, as {record} shows. Put the "
                "original back, or name a copy of it as base_model_name_or_path in the adapter's adapter_config.json."
            )

    def _contradicts(self, run_json: Path, base: xxhash.xxh3_128) -> bool:
        """A run has the fingerprint of what it started from: the base, or the base with an earlier adapter.

        That of a Hub model is its commit, which does not tell whether the weights have changed.
        """
        try:
            record = json.loads(run_json.read_text())
            expected = record["identity"]["model"]
            name = record["settings"]["model"]
            start = Path(record.get("working_directory", "."), name).resolve()
        except (ValueError, KeyError, TypeError):  # another program's
            return False
        if not Path(self.base).is_dir() or (not start.is_dir() and HUB_ID.fullmatch(name)):
            return False
        if (config := start / "adapter_config.json").exists():
            if HUB_ID.fullmatch(json.loads(config.read_text())["base_model_name_or_path"]):
                return False
            return _extended(base, str(start), "adapter_config.json").hexdigest() != expected
        return start.name == Path(self.base).name and base.hexdigest() != expected

    def _adapter_config(self) -> dict[str, Any]:
        path = self.adapter and _file(self.adapter, "adapter_config.json")
        return json.loads(path.read_text()) if path else {}

    def _holder_of(self, file: str) -> str:
        """An adapter's own file comes before its base's."""
        return self.adapter if self.adapter and _file(self.adapter, file) else self.base


def _extended(digest: xxhash.xxh3_128, model: str, config_name: str) -> xxhash.xxh3_128:
    digest = digest.copy()
    if not Path(model).is_dir():  # a Hub snapshot's folder is named after its commit
        config = _file(model, config_name)
        digest.update(f"{model}@{config and config.parent.name}".encode())
        return digest
    return _with_content(digest, sorted(path for pattern in CONTENT for path in Path(model).glob(pattern)))


def _with_content(digest: xxhash.xxh3_128, files: Iterable[Path]) -> xxhash.xxh3_128:
    for path in files:
        with path.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
    return digest


def _file(model: str, name: str, *, is_first: bool = False) -> Path | None:
    """A file of a model's folder or Hub repository, or None if it has no such file.

    `Source.find` asks the Hub for the latest commit. After that, the Hub's local cache answers where it can.
    """
    if Path(model).is_dir():
        path = Path(model, name)
        return path if path.is_file() else None
    if not is_first and (cached := try_to_load_from_cache(model, name)):
        return Path(cached) if isinstance(cached, str) else None  # the cache also records which files do not exist
    try:
        return Path(hf_hub_download(model, name))
    except EntryNotFoundError:  # offline, this also means that the cache does not have it
        return None


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
