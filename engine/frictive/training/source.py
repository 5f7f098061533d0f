"""What `--model` names: its config, its tokenizer and its identity, all without loading a weight."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from frictive.data.encoder import Encoder
from frictive.data.stops import configured_stops
from frictive.errors import UserError
from frictive.training.settings import DEFAULT_MAX_LENGTH

CONTENT = ("config.json", "adapter_config.json", "*.safetensors", "*model*.bin")


@dataclass(frozen=True)
class Source:
    base: str  # a Hub id, or an absolute path
    adapter: str | None
    config: Any

    @classmethod
    def find(cls, name: str) -> "Source":
        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists()):
            raise UserError(f"{name}: no such model folder.")
        try:
            if adapter := _file(name, "adapter_config.json"):
                base = cls.find(json.loads(adapter.read_text())["base_model_name_or_path"])
                return cls(base.base, name, base.config)
            return cls(name, None, AutoConfig.from_pretrained(name))
        except (OSError, ValueError, KeyError, StrictDataclassError) as error:
            raise UserError(f"{name} is not a model folder or a Hub id that can be read: {_gist(error)}") from None

    @property
    def positions(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**31

    def encoder(self, max_length: int | None) -> Encoder:
        limit = self.positions
        if max_length and max_length > limit:
            raise UserError(f"--max-length {max_length} is more than the {limit} positions of {self.base}.")
        name = self._holder_of("tokenizer_config.json")
        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{name} has no tokenizer that can be read: {_gist(error)}") from None
        if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
            raise UserError(f"{name} needs a tokenizer.json. Save the model's tokenizer into it.")
        text_config = self.config.get_text_config()
        stops = configured_stops(self.generation_config() or text_config)
        return Encoder(tokenizer, max_length or min(limit, DEFAULT_MAX_LENGTH), text_config.vocab_size, stops)

    @property
    def is_reward_model(self) -> bool:
        if self.adapter and (path := _file(self.adapter, "adapter_config.json")):
            return json.loads(path.read_text()).get("task_type") == "SEQ_CLS"
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    def require_reward_model(self) -> None:
        if not self.is_reward_model:
            raise UserError(f"{self.adapter or self.base} is not a sequence classifier. recipes/reward.py trains one.")

    def weight_files(self) -> list[Path]:
        index = _file(self.base, "model.safetensors.index.json")
        names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else ["model.safetensors"]
        files = {name: _file(self.base, name) for name in names}
        if absent := [name for name, path in files.items() if not path]:
            raise UserError(f"{self.base} has no {absent[0]}. Sharding and exporting read safetensors only.")
        return [path for path in files.values() if path]

    def generation_config(self) -> Any:
        name = self._holder_of("generation_config.json")
        try:
            return GenerationConfig.from_pretrained(name) if _file(name, "generation_config.json") else None
        except (OSError, ValueError) as error:
            raise UserError(f"{name} has a generation_config.json that cannot be read: {_gist(error)}") from None

    def fingerprint(self) -> str:
        """Changes when the weights or the config do, and not when they move."""
        digest = xxhash.xxh3_128()
        for name in filter(None, (self.base, self.adapter)):
            if not Path(name).is_dir():  # a Hub snapshot's folder is named after its commit
                config = _file(name, "config.json" if name == self.base else "adapter_config.json")
                digest.update(f"{name}@{config and config.parent.name}".encode())
                continue
            for path in sorted(path for pattern in CONTENT for path in Path(name).glob(pattern)):
                with path.open("rb") as file:
                    while block := file.read(2**24):
                        digest.update(block)
        return digest.hexdigest()

    def _holder_of(self, file: str) -> str:
        """An adapter's own file comes before its base's."""
        return self.adapter if self.adapter and _file(self.adapter, file) else self.base


def _file(model: str, name: str) -> Path | None:
    found = cached_file(
        model, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
