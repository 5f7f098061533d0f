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

from frictive.data.messages import Chat
from frictive.errors import UserError
from frictive.rollout.reasoning import reopened
from frictive.teacher.choices import chosen, weighed
from frictive.teacher.requests import (
    CUT_OFF,
    NO_OPTION,
    REFUSED,
    THINKING,
    TOO_LONG,
    Answer,
    Choose,
    Keep,
    Request,
    Write,
    written,
)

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
        # OpenAI's reasoning models refuse the older name, and Ollama and others ignore the newer.
        self._limit = "max_completion_tokens" if is_openai else "max_tokens"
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
                    keep({index: self._answer(requests[index])})
            except BaseException:
                ending.set()
                raise

        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                for future in as_completed([pool.submit(call, index) for index in range(len(requests))]):
                    future.result()
            finally:
                ending.set()

    def _answer(self, request: Request) -> Answer:
        """A model that talks where it should choose is asked once more."""
        answer = self._call(request)
        if not (isinstance(request, Choose) and answer.fault in (CUT_OFF, NO_OPTION) and answer.text):
            return answer
        again = f"Which one of {', '.join(request.options)} do you pick? Reply in the form `Answer: X`."
        turns = [
            *request.chat.messages,
            {"role": "assistant", "content": answer.text},
            {"role": "user", "content": again},
        ]
        return self._call(Choose(Chat(turns), request.options))

    def _call(self, request: Request) -> Answer:
        body: dict[str, Any] = {self._limit: CHOICE_TOKENS, "temperature": 0}
        body |= {} if self._thinking_tokens else {"logprobs": True, "top_logprobs": 10}  # reasoning models refuse it
        if isinstance(request, Write):
            body = {self._limit: request.max_tokens, "temperature": request.temperature}
            body |= {"seed": request.seed % 2**31} if request.temperature else {}
        body[self._limit] += self._thinking_tokens
        body = {name: value for name, value in (body | self._extra).items() if value is not None}
        messages: Any = request.chat.messages
        try:
            reply = self._client.chat.completions.create(model=self.model, messages=messages, extra_body=body)
            [choice, *_] = reply.choices
            text, refusal = reopened(choice.message.content or ""), choice.message.refusal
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
            answer = chosen(THINKING.sub("", text), request.options, ended=ended)
            is_bare = choice.logprobs and not (answer.fault or self._thinking_tokens or THINKING.match(text))
            return weighed(answer, request.options, choice.logprobs.content or []) if is_bare else answer  # type: ignore[union-attr]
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
