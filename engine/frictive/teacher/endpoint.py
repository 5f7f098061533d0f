"""A model behind an OpenAI-compatible server."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from threading import Event
from typing import Any
from urllib.parse import SplitResult, urlsplit

import openai

from frictive.errors import UserError
from frictive.teacher.choices import chosen
from frictive.teacher.requests import REFUSED, THINKING, TOO_LONG, Answer, Choose, Keep, Request, Write, written

RETRIES = 5  # the client's own, with its back-off
CHOICE_TOKENS = 24
OVER_CONTEXT = re.compile(r"context[ _](length|size|window)|maximum (model|context) length|prompt is too long", re.I)
FILTERED = re.compile(r"content_(filter|policy)|invalid_prompt")


class Endpoint:
    def __init__(
        self,
        url: str,
        model: str | None,
        key_variable: str,
        *,
        concurrency: int,
        timeout: float,
        thinking_tokens: int,
        extra: dict[str, Any],
    ) -> None:
        """`extra` is added to each request, and a null in it takes one of our fields out."""
        parts = _checked(url, key_variable)
        self._url = parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()
        # The client's default would send OpenAI's key to whichever server is named.
        is_openai = (parts.scheme, parts.hostname) == ("https", "api.openai.com")
        self._key = (os.environ.get(key_variable) or os.environ.get("OPENAI_API_KEY", "") * is_openai).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"The key in {key_variable} has a character that no key has. Copy it again.")
        self._client = openai.OpenAI(
            base_url=self._url, api_key=self._key or "none", timeout=timeout, max_retries=RETRIES
        )
        if not is_openai:
            self._client.organization = self._client.project = None
        self._concurrency, self._thinking_tokens, self._extra = concurrency, thinking_tokens, extra
        self._key_variable = key_variable
        self.model = model or self._only_model()
        self.identity = json.dumps([self._url, self.model, thinking_tokens, extra], sort_keys=True)

    def load(self) -> None:
        pass

    def answer(self, requests: list[Request], keep: Keep) -> None:
        """After a failure or an interrupt, calls under way are still finished and kept."""
        ending = Event()

        def call(index: int) -> None:
            try:
                if not ending.is_set():
                    keep({index: self._call(requests[index])})
            except BaseException:
                ending.set()
                raise

        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                for future in as_completed([pool.submit(call, index) for index in range(len(requests))]):
                    future.result()
            finally:
                ending.set()

    def _call(self, request: Request) -> Answer:
        body: dict[str, Any] = {"max_completion_tokens": CHOICE_TOKENS, "temperature": 0}
        if isinstance(request, Write):
            body = {"max_completion_tokens": request.max_tokens, "temperature": request.temperature}
            body |= {"seed": request.seed % 2**31} if request.temperature else {}
        body["max_completion_tokens"] += self._thinking_tokens
        body = {name: value for name, value in (body | self._extra).items() if value is not None}
        messages: Any = request.chat.messages
        try:
            reply = self._client.chat.completions.create(model=self.model, messages=messages, extra_body=body)
            [choice, *_] = reply.choices
            text, refusal = choice.message.content or "", choice.message.refusal
        except openai.BadRequestError as error:
            said = f"{error} {error.body}"
            if fault := TOO_LONG if OVER_CONTEXT.search(said) else REFUSED if FILTERED.search(said) else "":
                return Answer(fault=fault)
            raise self._failure(error) from None
        except openai.OpenAIError as error:
            raise self._failure(error) from None
        except (AttributeError, TypeError, ValueError):
            raise self._failure("its reply is not a chat completion") from None
        if refusal or choice.finish_reason == "content_filter":
            return Answer(fault=REFUSED)
        ended = choice.finish_reason != "length"
        if isinstance(request, Choose):
            return chosen(THINKING.sub("", text), request.options, ended=ended)
        return written(text, ended=ended)

    def _only_model(self) -> str:
        try:
            names = [model.id for model in self._client.models.list()]
        except (openai.OpenAIError, AttributeError, TypeError) as error:
            raise self._failure(error) from None
        if len(names) != 1:
            raise UserError(f"Name one of the {len(names)} models that {self._url} serves: {', '.join(names):.300}")
        return names[0]

    def _failure(self, cause: Exception | str) -> UserError:
        said = str(cause).replace(self._key, "[key]") if self._key else str(cause)
        advice = f" The key is read from {self._key_variable}." if isinstance(cause, openai.AuthenticationError) else ""
        return UserError(
            f"{self._url} failed: {said.rstrip('.'):.300}.{advice} "
            "The answers so far are kept, so the same command goes on."
        )


def _checked(url: str, key_variable: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        has_secret = "@" in parts.netloc or parts.query
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not has_secret:
            return parts
    raise UserError(f"An endpoint is a URL such as http://localhost:8000/v1. A key goes in {key_variable}.")
