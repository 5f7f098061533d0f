"""A model behind an OpenAI-compatible server."""

import json
import re
from typing import Any

from frictive.data.chat.messages import Chat
from frictive.errors import UserError
from frictive.inference.choices import chosen, decided, weighed
from frictive.inference.replies import AT_LIMIT, ENDED, ChatCompletion, Choice
from frictive.inference.requests import (
    CUT_OFF,
    EMPTY,
    NO_OPTION,
    NOT_CONTINUED,
    REFUSED,
    THINKING,
    TOO_LONG,
    Answer,
    Choose,
    Continue,
    Decide,
    Keep,
    ModelRequest,
    Write,
    written,
)
from frictive.rollout.rewards.reasoning import CLOSE, reopened
from frictive.servers.addresses import Address
from frictive.servers.client import Server, ServerError

ABORTED = "aborted by the server"
GARBLED = "not valid text"
HOLDS_KEY = "repeats the key"
SURROGATE = re.compile("[\ud800-\udfff]")  # half a pair, which no file can hold
CHOICE_TOKENS = 24
DECISION_TOKENS = 10  # enough for an empty block of reasoning and the word after it
BYTES_PER_TOKEN = 3  # fewer than most text has
OVER_CONTEXT = re.compile(r"context[ _](length|size|window)|maximum (model|context) length|prompt is too long", re.I)
FILTERED = re.compile(r"content_(filter|policy)|invalid_prompt")


class Endpoint:
    max_length = 2**31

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
        """The fields of `extra` are added to each request. One that is None is removed from the request instead."""
        address = Address.parse(url, key_variable)
        self._server = Server(address, key_variable, timeout, private=extra)
        self._concurrency = concurrency
        self._thinking_tokens = thinking_tokens
        self._extra = extra
        self._refuses_logprobs = False
        # OpenAI's reasoning models refuse the older name, and Ollama and others ignore the newer.
        self._limit = "max_completion_tokens" if address.is_openai else "max_tokens"
        self.model = model or self._only_model()
        self._identity = json.dumps([address.url, self.model, thinking_tokens, extra], sort_keys=True)

    def identity(self, request: ModelRequest) -> str:
        return self._identity

    def is_lasting(self, answer: Answer) -> bool:
        """An empty answer may be a passing fault of the server. A refusal or a cut-off text would come again."""
        is_sound = not (SURROGATE.search(answer.text) or self._server.quotes_credentials(answer.text))
        return answer.fault == REFUSED or (bool(answer.text) and is_sound and CLOSE not in answer.text)

    def load(self) -> None:
        pass

    def length(self, chat: Chat) -> int:
        return sum(len(turn["content"].encode()) for turn in chat.messages) // BYTES_PER_TOKEN

    def answer(self, requests: list[ModelRequest], keep: Keep) -> None:
        """After a failure or an interrupt, calls under way are still finished and kept."""
        self._server.each(lambda index: keep({index: self._answer(requests[index])}), len(requests), self._concurrency)

    def _answer(self, request: ModelRequest) -> Answer:
        """If the model was to choose and names no option, it is asked once more."""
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

    def _call(self, request: ModelRequest) -> Answer:
        body = self._body(request)
        try:
            asked = {"model": self.model, "messages": request.chat.messages}
            reply = self._server.ask("/chat/completions", asked | body, ChatCompletion)
        except ServerError as error:
            if OVER_CONTEXT.search(error.rejection):
                return Answer(fault=TOO_LONG)
            if FILTERED.search(error.rejection):
                return Answer(fault=REFUSED)
            if isinstance(request, Continue) and error.rejection:
                return Answer(fault=NOT_CONTINUED)
            if isinstance(request, Decide) and "logprobs" in error.rejection and "logprobs" in body:
                self._refuses_logprobs = True
                return self._call(request)
            raise self._failure(error) from None
        return self._read(reply.choices[0], request)

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        body: dict[str, Any]
        if isinstance(request, Write):
            body = {self._limit: request.max_tokens, "temperature": request.temperature}
            body |= {"seed": request.seed % 2**31} if request.temperature else {}
        else:
            body = {self._limit: DECISION_TOKENS if isinstance(request, Decide) else CHOICE_TOKENS, "temperature": 0}
            if not (self._thinking_tokens or self._refuses_logprobs):  # reasoning models refuse it
                body |= {"logprobs": True, "top_logprobs": 10}
        if isinstance(request, Continue):  # the two switches are those of vLLM and SGLang
            body["messages"] = [*request.chat.messages, {"role": "assistant", "content": request.start}]
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        body[self._limit] += self._thinking_tokens
        return {name: value for name, value in (body | self._extra).items() if value is not None}

    def _read(self, choice: Choice, request: ModelRequest) -> Answer:
        text = reopened(choice.message.text)
        reason = (choice.finish_reason or "").lower()
        if choice.message.is_refusal or reason == "content_filter":
            return Answer(fault=REFUSED)
        if reason not in (*ENDED, *AT_LIMIT):
            return Answer(fault=ABORTED)
        if SURROGATE.search(text):
            return Answer(fault=GARBLED)
        if self._server.quotes_credentials(text):
            return Answer(fault=HOLDS_KEY)
        ended = reason in ENDED
        if isinstance(request, Decide):
            return decided(THINKING.sub("", text), choice.logprobs.content if choice.logprobs else [])
        if not isinstance(request, Choose):
            return written(text, ended=ended)
        answer = chosen(THINKING.sub("", text), request.options, ended=ended)
        if ended and not answer.text:
            return Answer(fault=EMPTY)
        if answer.fault or self._thinking_tokens or THINKING.match(text) or not choice.logprobs:
            return answer
        return weighed(answer, request.options, choice.logprobs.content)

    def _only_model(self) -> str:
        try:
            names = self._server.models()
        except ServerError as error:
            raise self._failure(error) from None
        if len(names) != 1:
            listed = ", ".join(names)
            raise UserError(f"Name one of the {len(names)} models that {self._server.url} serves: {listed:.300}")
        return names[0]

    def _failure(self, error: ServerError) -> UserError:
        return UserError(f"{self._server.url} failed: {error} Run the same command again to resume.")
