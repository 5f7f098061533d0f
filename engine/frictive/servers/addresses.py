"""Parses a server's address, and removes secrets from settings before they are saved or logged."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from frictive.errors import UserError


@dataclass(frozen=True)
class Address:
    url: str  # of the OpenAI-compatible interface, with no login
    login: str = field(default="", repr=False)  # USER:PASSWORD, if the URL that was given has them

    @classmethod
    def parse(cls, text: str, key_variable: str) -> "Address":
        """The error for a bad address does not quote it, because it may contain a secret."""
        with suppress(ValueError):
            parts = urlsplit(text)
            is_plain = not (parts.query or parts.fragment or ("@" in parts.path and ":" in parts.netloc))
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
                login, _, host = parts.netloc.rpartition("@")
                path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
                return cls(parts._replace(netloc=host, path=path).geturl(), unquote(login))
        raise UserError(f"A server's address is a URL such as http://localhost:8000/v1. A key goes in {key_variable}.")

    @property
    def is_openai(self) -> bool:
        parts = urlsplit(self.url)
        return (parts.scheme, parts.hostname) == ("https", "api.openai.com")


def without_login(text: str) -> str:
    return re.sub(r"\A(\s*https?://)[^/?#]*@", r"\1", text, flags=re.IGNORECASE)


def concealed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings without logins in URLs. Each value of `--request` is hashed, so that a change still shows."""
    public = {name: without_login(value) if isinstance(value, str) else value for name, value in settings.items()}
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # there is none, or a user's method has its own
        public["request"] = {name: _hashed(value) for name, value in json.loads(settings["request"]).items()}
    return public


def _hashed(value: Any) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
