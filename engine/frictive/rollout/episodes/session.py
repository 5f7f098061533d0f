"""What an episode talks to: its tools, and its own instance of an environment."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from frictive.data.chat.dialects import Message
from frictive.data.chat.messages import messages
from frictive.data.row import Row
from frictive.errors import RolloutError, UserError
from frictive.rollout.episodes.worker import Raised, Worker

HOOKS = ("reset", "respond", "get_reward")  # an environment's methods that are not tools
# Text to add to the conversation, or the whole conversation that the model is to see in its place.
Observation = str | list[Message] | None


class EnvironmentFailure(RolloutError):
    """An environment's `reset`, `respond` or `get_reward` failed. This stops the run, unlike a tool's error."""


@dataclass(frozen=True)
class ToolResult:
    text: str
    problem: str = ""  # if the call failed, how

    @classmethod
    def error(cls, message: str, problem: str) -> "ToolResult":
        return cls(str({"error": message}), problem)  # as TRL words it


class Session:
    """An environment instance and its tools, reused for one episode after another.

    Its coroutines run on the background event loop.
    """

    def __init__(
        self, factory: Callable[[], Any] | None, functions: Sequence[Callable], *, on_main_thread: bool
    ) -> None:
        self.factory = factory
        self._worker = Worker(on_main_thread=on_main_thread)
        self.environment: Any = None
        self.tools = list(functions)
        self.is_reusable = True  # not once a call has been left running, which could yet change the environment

    async def open(self) -> None:
        """Makes the environment, once. Its public methods become tools."""
        if self.factory is None or self.environment is not None:
            return
        self.environment = await self._required("when it was made", self.factory)
        names = [name for name, _ in inspect.getmembers(type(self.environment), inspect.isfunction)]  # no property runs
        self.tools += [getattr(self.environment, name) for name in names if name[0] != "_" and name not in HOOKS]

    def has(self, hook: str) -> bool:
        return callable(getattr(self.environment, hook, None))

    async def reset(self, row: Mapping[str, Any], seed: int) -> Observation:
        """Calls `reset` with the columns that it names, or all if it takes `**kwargs`.

        It gets `seed` only if it names it.
        """
        await self.open()
        parameters = inspect.signature(self.environment.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        keywords = {name: value for name, value in row.items() if takes_all or name in parameters}
        if "seed" in parameters and keywords.get("seed") is None:
            keywords["seed"] = seed
        return await self._message("reset", **copy.deepcopy(keywords))

    async def respond(self, reply: str) -> Observation:
        return await self._message("respond", reply)

    async def reward(self) -> Any:
        return await self._required("in get_reward", self.environment.get_reward)

    async def call_tools(self, calls: list[dict[str, Any]], timeout: float) -> list[ToolResult]:
        """Runs the ordinary tools one by one, and then the `async` ones concurrently. Results keep the calls' order."""
        tools = {tool.__name__: tool for tool in self.tools}
        results: dict[int, ToolResult] = {}
        together = {}
        for index, call in enumerate(calls):
            if (tool := tools.get(call["name"])) is None:
                results[index] = ToolResult.error(
                    f"Tool {call['name']} not found.", "the model called a tool that does not exist"
                )
            elif inspect.iscoroutinefunction(tool):
                together[index] = self._call_tool(tool, call["arguments"], timeout)
            else:
                results[index] = await self._call_tool(tool, call["arguments"], timeout)
        awaited = await asyncio.gather(*together.values())
        results.update(zip(together, awaited, strict=True))
        return [replace(results[index], text=tokenizable(results[index].text)) for index in range(len(calls))]

    async def _call_tool(self, tool: Callable, arguments: dict[str, Any], timeout: float) -> ToolResult:
        call = asyncio.create_task(self._worker.call(partial(tool, **copy.deepcopy(arguments))))
        await asyncio.wait([call], timeout=timeout)  # `wait_for` would wait on for a tool that ignores cancellation
        if not call.done():
            call.cancel()
            self._worker = Worker(on_main_thread=self._worker.on_main_thread)
            self.is_reusable = False
            message = f"The tool did not answer within {timeout:g} seconds."
            return ToolResult.error(message, f"{tool.__name__} passed --tool-timeout")
        try:
            return _as_result(tool.__name__, call.result())
        except Exception as error:  # `str` refuses an integer of 5,000 digits, for one
            message = f"The result cannot be shown as text ({type(error).__name__})."
            return ToolResult.error(message, f"{tool.__name__} gave a result that is not text")

    async def _message(self, hook: str, /, *arguments: Any, **keywords: Any) -> Observation:
        value = await self._required(f"in {hook}", partial(getattr(self.environment, hook), *arguments, **keywords))
        value = tokenizable(value)
        if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
            return _conversation(value, hook)
        if (text := _as_text(value)) is None and value is not None:
            raise EnvironmentFailure(f"The environment's {hook} must return text, messages or None, not {value!r:.60}")
        return text

    async def _required(self, when: str, function: Callable[[], Any]) -> Any:
        value = await self._worker.call(function)
        if isinstance(value, Raised):
            error = f"{type(value.error).__name__}: {value.error!s:.300}"
            raise EnvironmentFailure(f"The environment raised {error}{thread_advice(error)}, {when}")
        return value


def thread_advice(error: str) -> str:
    """A hint for errors that mention a thread, as those of signals and SQLite do when used from the wrong one."""
    return " (--tools-on-main-thread may fix this)" if "thread" in error else ""


def tokenizable(value: Any) -> Any:
    """A copy of a text, or of nested lists and dictionaries, with "?" for each half of a surrogate pair.

    Python's strings can hold one, as in a file's name, and no tokenizer accepts it.
    """
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {tokenizable(key): tokenizable(item) for key, item in value.items()}
    return list(map(tokenizable, value)) if isinstance(value, list) else value


def _conversation(value: list[dict[str, Any]], hook: str) -> list[Message]:
    try:
        return messages(Row(f"The environment's {hook}", {"messages": copy.deepcopy(value)}), "messages", "user")
    except UserError as error:
        raise EnvironmentFailure(str(error).removesuffix(".")) from None


def _as_result(name: str, value: Any) -> ToolResult:
    if isinstance(value, Raised):
        kind = type(value.error).__name__
        return ToolResult.error(str(value.error) or kind, f"{name} raised {kind}")
    if isinstance(value, list) and any(_is_block(item, "image") for item in value):
        return ToolResult.error("The result has an image, and only text can be shown.", f"{name} gave an image")
    return ToolResult(text if (text := _as_text(value)) is not None else str(value))


def _as_text(value: Any) -> str | None:
    """The text of a string or of a list of text blocks, and None for anything else."""
    if isinstance(value, str):
        return value
    is_blocks = isinstance(value, list) and all(_is_block(item, "text") for item in value)
    return "".join(str(block["text"]) for block in value) if is_blocks and value else None


def _is_block(item: Any, kind: str) -> bool:
    """Whether this is a content block such as `{"type": "text", "text": "Yes."}`, and not other data with a `type`."""
    return isinstance(item, dict) and item.get("type") == kind and kind in item
