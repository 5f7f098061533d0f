"""The flags that say how models are reached."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from frictive.data.reading.files import unique_keys
from frictive.errors import UserError
from frictive.inference.cache import AnswerCache
from frictive.inference.teacher import Teacher
from frictive.options import Checked, NonNegativeInt, PositiveFloat, PositiveInt, default_cache
from frictive.servers.addresses import Address

KEY_VARIABLE = "FRICTIVE_API_KEY"
REACHING = ("endpoint", "concurrency", "timeout")  # these settings do not change a model's answers


@dataclass(frozen=True)
class Serving(Checked):
    endpoint: str | None = None
    """The URL of an OpenAI-compatible server that hosts the teacher, judge or opponent. The API key is read from
    FRICTIVE_API_KEY."""
    concurrency: PositiveInt = 8
    """The most requests to send to a server at once."""
    timeout: PositiveFloat = 120.0
    """Seconds to wait for a server's reply before trying again."""
    thinking_tokens: NonNegativeInt = 0
    """Extra tokens to allow in each reply from --endpoint, for a model that reasons before it answers."""
    request: str = "{}"
    """A JSON object of extra fields for each request to --endpoint. Set a field to null to leave it out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.extra  # noqa: B018, to refuse it early
        if self.endpoint:
            Address.parse(self.endpoint, KEY_VARIABLE)

    @property
    def extra(self) -> dict[str, Any]:
        try:
            return {**json.loads(self.request, object_pairs_hook=unique_keys)}
        except (ValueError, TypeError):
            raise UserError("""--request takes a JSON object with each key once, such as '{"top_p": 0.9}'.""") from None

    def access(self, cache_dir: Path) -> "Access":
        return Access(cache_dir=cache_dir, **{field.name: getattr(self, field.name) for field in fields(Serving)})


@dataclass(frozen=True)
class Access(Serving):
    cache_dir: Path | None = None
    """Where models' answers are cached, so that a repeated command does not ask again. By default,
    ~/.cache/frictive."""
    precision: Literal["bf16", "fp16", "fp32"] | None = None
    """The floating-point type of local models. By default, bf16 on a GPU and fp32 on a CPU."""

    def teacher(self, name: str | None, flag: str = "--model", *, is_under_test: bool = False) -> Teacher:
        """The teacher, judge or opponent. It is served if there is an `--endpoint`, and local otherwise."""
        if not name and not self.endpoint:
            raise UserError(f"Name a local model with {flag}, or a server with --endpoint.")
        return self._served(name, self.endpoint, KEY_VARIABLE, is_under_test) if self.endpoint else self._local(name)

    def agent(
        self,
        name: str,
        endpoint: str | None = None,
        role: str = "MODEL",
        *,
        may_think: bool = False,
        follows: bool = False,
    ) -> Teacher:
        """A model under test. Its server may be another party's, so it has its own key and never gets `--request`.

        A local model that `follows` dialogues keeps their keys and values from one turn to the next.
        """
        if not endpoint:
            return self._local(name, may_think, follows)
        plain = replace(self, thinking_tokens=0, request="{}")
        return plain._served(name, endpoint, f"FRICTIVE_{role}_API_KEY", is_under_test=True)

    def rater(self, name: str) -> Teacher:
        from frictive.models.source import Source

        Source.find(name).require_reward_model()
        return self._local(name)

    def digests(self, name: str | None) -> dict[str, str]:
        """Hashes of a local teacher's tokenizer files, which affect its answers but may not be in its fingerprint."""
        from frictive.models.source import Source
        from frictive.trainer.storage.digests import tokenizer_digests

        return {} if self.endpoint else tokenizer_digests(Source.find(str(name)))

    def _local(self, name: str | None, may_think: bool = False, follows: bool = False) -> Teacher:
        from frictive.inference.following import Following
        from frictive.inference.local import Local

        cache = AnswerCache(self.cache_dir or default_cache())
        local = (Following if follows else Local)(str(name), self.precision, may_think=may_think)
        return Teacher(str(name), local.fingerprint, local, cache, is_local=True, profile=local.source.profile())

    def _served(self, name: str | None, url: str, key_variable: str, is_under_test: bool) -> Teacher:
        """A model under test often gets new weights under its old name, so no later command reuses its answers."""
        from frictive.inference.endpoint import Endpoint

        cache = AnswerCache(None if is_under_test else self.cache_dir or default_cache())
        limits: dict[str, Any] = {name: getattr(self, name) for name in ("concurrency", "timeout", "thinking_tokens")}
        server = Endpoint(url, name, key_variable, extra=self.extra, **limits)
        return Teacher(server.model, server.model, server, cache)
