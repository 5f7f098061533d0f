"""The client for OpenAI-compatible servers. It sends the key, retries, and keeps secrets out of errors."""

import base64
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any, TypeVar
from urllib.parse import quote

import openai
from pydantic import BaseModel, Field, ValidationError

from frictive.errors import UserError
from frictive.servers.addresses import Address

T = TypeVar("T")
Response = TypeVar("Response", bound=BaseModel)

RETRIES = 5  # by the OpenAI client, after a timeout, a 429 or a 5xx. They take about 15 seconds
# A rate limit lasts a minute or more. So a 429 that outlasts those retries is followed by a pause, and more of them.
RATE_LIMIT_PAUSE = 10.0
RATE_LIMIT_PAUSES = 12
RATE_LIMIT_SECONDS = 300.0


class ServerError(UserError):
    """A request failed, and retrying will not help. The message contains no secret."""

    def __init__(self, message: str, *, rejection: str = "") -> None:
        super().__init__(message)
        self.rejection = rejection  # the whole text of a status 400. It may contain secrets, so never show it


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


class Server:
    def __init__(self, address: Address, key_variable: str, timeout: float, private: Any = None) -> None:
        """`private` is a JSON value. Its strings are hidden in error messages, like the key."""
        self.url = address.url
        self._key_variable = key_variable
        openai_key = os.environ.get("OPENAI_API_KEY", "") if address.is_openai else ""
        key = (os.environ.get(key_variable) or openai_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"The key in {key_variable} has a character that no key has. Copy it again.")
        user, _, password = address.login.partition(":")
        basic = base64.b64encode(f"{user}:{password}".encode()).decode() if address.login else ""
        self._credentials = [secret for secret in (key, password or user, basic) if secret]
        self._private = [text for text in _strings(private) if len(text) > 3]
        headers = {} if address.is_openai else dict.fromkeys(_openai_headers(), openai.Omit())
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=key or "none",
            timeout=timeout,
            max_retries=RETRIES,
            default_headers=headers | {"Authorization": f"Basic {basic}" if basic else f"Bearer {key or 'none'}"},  # type: ignore[arg-type]
        )
        self._ending = Event()

    def models(self) -> list[str]:
        listed = _parsed(self._retried(lambda: self._client.get("/models", cast_to=str)), _Models)
        return [model.id for model in listed.data]

    def ask(self, path: str, body: Mapping[str, Any], form: type[Response]) -> Response:
        return _parsed(self.post(path, body), form)

    def post(self, path: str, body: Mapping[str, Any]) -> str:
        """`path` is relative to the server's address, or is a whole URL."""
        return self._retried(lambda: self._client.post(path, body=body, cast_to=str))

    def each(self, call: Callable[[int], T], count: int, concurrency: int) -> list[T]:
        """Runs `call` for each index on threads. After a failure or an interrupt, only calls under way finish."""

        def guarded(index: int) -> Any:
            try:
                return None if self._ending.is_set() else call(index)
            except BaseException:
                self._ending.set()
                raise

        try:
            with ThreadPoolExecutor(concurrency) as pool:
                try:
                    futures = [pool.submit(guarded, index) for index in range(count)]
                    for future in as_completed(futures):
                        future.result()
                finally:
                    self._ending.set()
        finally:
            self._ending = Event()
        return [future.result() for future in futures]

    def quotes_credentials(self, text: str) -> bool:
        """Whether the text contains the key or login. A short or plain key, such as vLLM's EMPTY, does not count."""
        return any(secret in text for secret in self._credentials if len(secret) >= 8 and not secret.isalpha())

    def _retried(self, send: Callable[[], str]) -> str:
        deadline = time.monotonic() + RATE_LIMIT_SECONDS
        pauses = 0
        while True:
            try:
                return send()
            except openai.OpenAIError as error:
                may_pass = isinstance(error, openai.RateLimitError) and error.code != "insufficient_quota"
                has_time = pauses < RATE_LIMIT_PAUSES and time.monotonic() < deadline
                if not (may_pass and has_time) or self._ending.is_set():
                    raise self._failure(error) from None
            time.sleep(RATE_LIMIT_PAUSE)
            pauses += 1

    def _failure(self, error: openai.OpenAIError) -> ServerError:
        said = _hidden(_hidden(str(error), self._credentials, "[key]"), self._private, "[private]").rstrip(".")
        advice = f" The key is read from {self._key_variable}." if isinstance(error, openai.AuthenticationError) else ""
        rejection = f"{error} {error.body}" if isinstance(error, openai.BadRequestError) else ""
        return ServerError(f"{said:.300}.{advice}", rejection=rejection)


def _parsed(text: str, form: type[Response]) -> Response:
    """The message names the field and quotes nothing, since a reply may repeat a secret."""
    try:
        return form.model_validate(json.loads(text))
    except ValidationError as error:
        first = error.errors()[0]
        raise ServerError(f"its reply has no valid {'.'.join(map(str, first['loc'])) or 'JSON object'}.") from None
    except ValueError:
        raise ServerError("its reply is not JSON.") from None


def _openai_headers() -> list[str]:
    """The headers that the client fills from environment variables. They must reach no server but OpenAI's."""
    custom = re.findall(r"^\s*([^:\n]+?)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", ""), re.MULTILINE)
    return ["OpenAI-Organization", "OpenAI-Project", *(name for name in custom if name.lower() != "authorization")]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)


def _hidden(text: str, secrets: Sequence[str], mark: str) -> str:
    """Replaces each secret with `mark`, even if it is escaped as in a URL, JSON or Python's `repr`."""
    escaped = {form for secret in secrets for form in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1])}
    for form in sorted(escaped | {repr(form)[1:-1] for form in escaped}, key=len, reverse=True):
        text = text.replace(form, mark)
    return text
