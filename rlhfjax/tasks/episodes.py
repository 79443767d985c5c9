"""The other side of one episode: the tools that answer the model's calls, and an environment for its turns."""

import asyncio
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from traceback import FrameSummary
from typing import Any

from rlhfjax.data.reading.messages import Message, Messages
from rlhfjax.data.tokenizing.tool_calls import Turn
from rlhfjax.errors import UserError, error_and_place, require, users_line
from rlhfjax.tasks.arguments import ArgumentError, Parameters
from rlhfjax.tasks.environments import Instance, load_environment
from rlhfjax.tasks.options import EpisodeOptions
from rlhfjax.tasks.processes import CrashedError, ToolProcesses
from rlhfjax.tasks.tools import describe, load_tools
from rlhfjax.tasks.workers import CallError, TimedOutError
from rlhfjax.user_code import CODE_SUFFIX, code_digest, event_loop
from rlhfjax.user_code.credentials import quoted, redacted, safe_cause

Answer = str | Messages | None
COUNTS = (
    *("turns", "tool_calls", "tool_errors", "tool_timeouts"),
    *("observations_cut", "out_of_turns", "out_of_tokens", "failed"),
)
NOT_TOOLS = ("reset", "get_reward", "close")


class Toolbox:
    """What all episodes share. An environment has `step`, or else its public methods are tools, as in TRL."""

    def __init__(self, options: EpisodeOptions, tell: Callable[[str], None]) -> None:
        self.options, self._tell, self._told = options, tell, set[str]()
        functions, self.factory = load_tools(options.tools), load_environment(options.environment)
        code = {"tool": functions, "environment": self.factory}
        self.digests = {name + CODE_SUFFIX: code_digest(x) for name, x in code.items() if x}
        with _probe(self.factory, options.tool_timeout) as probe:
            self.name, methods = type(probe).__name__, dict(inspect.getmembers(type(probe), inspect.isfunction))
            self.has_step = "step" in methods and methods["step"].__annotations__.get("return") not in (str, "str")
            self.gives_rewards = self.has_step or "get_reward" in methods
            public = [name for name in methods if not name.startswith("_") and name not in NOT_TOOLS]
            self.methods = [] if self.has_step else public
            require(
                probe is None or self.has_step or self.methods or functions,
                f"--environment {self.name} has no method step(reply), and no other public method to serve as a tool.",
            )
            require(
                "close" not in methods or _needs_no_arguments(probe.close),
                f"--environment {self.name}: close() ends an episode and gets no arguments. Give a tool another name.",
            )
            tools = [*functions, *(getattr(probe, name) for name in self.methods)]
        self.schemas = describe(tools)
        names = [schema["function"]["name"] for schema in self.schemas]
        self.parameters = dict(zip(names, map(Parameters, tools), strict=True))
        self.functions = dict(zip(names, functions, strict=False))
        self.processes = ToolProcesses(self.functions, options.tool_timeout, lambda news: tell(redacted(news)))

    def tell_once(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self._tell(text)


@contextmanager
def _probe(factory: Callable[[], Any] | None, timeout: float | None) -> Iterator[Any]:
    """An instance to look at. It is never reset, so its `close` may well fail."""
    if factory is None:
        yield None
        return
    instance = Instance(factory, timeout)
    with chdir(Path.cwd()):
        try:
            event_loop.start(instance.worker.call(instance.make)).result()
            yield instance.environment
        except TimedOutError:
            raise UserError("--environment: making it passed --tool-timeout. Raise it, and run again.") from None
        except CallError as error:
            problem = redacted(error_and_place(error.cause))
            raise UserError(f"--environment, made with no arguments, raised {problem}") from safe_cause(error.cause)
        finally:
            event_loop.start(instance.close()).result()


def _needs_no_arguments(function: Callable[..., Any]) -> bool:
    with suppress(TypeError):
        inspect.signature(function).bind()
        return True
    return False


class _FailedError(Exception):
    """Ends the episode with no score."""


class Episode:
    """Its coroutines run on the event loop: `reset`, `answer` for each turn, `finish`, and in any case `close`."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._instance = Instance(toolbox.factory, toolbox.options.tool_timeout) if toolbox.factory else None
        self.rewards: list[float] = []
        """The environment's, one for each turn."""
        self.counts: Counter[str] = Counter()
        self.is_rewarded = False
        """Whether the environment ever gave a number, and not only None."""
        self.failure = ""
        """Why the episode has no score."""

    @property
    def environment(self) -> Any:
        return self._instance and self._instance.environment

    @property
    def earned(self) -> float:
        """The environment's part of the score. None from `step` is 0, but from `get_reward` it is no score."""
        return sum(self.rewards) if (self.is_rewarded or self._toolbox.has_step) and not self.failure else math.nan

    async def reset(self, prompt: Any, columns: dict[str, Any]) -> str | None:
        """Returns what the environment adds to the prompt."""
        with suppress(_FailedError):
            if self._instance:
                await self._required("making it", self._instance.make)
            if hasattr(self.environment, "reset"):
                return await self._opening(prompt, columns)
        return None

    async def answer(self, turn: Turn, may_go_on: bool) -> Answer:
        """What the model reads next. None ends the episode. A tool is not run if its result could not be read."""
        self.counts["turns"] += 1
        self.rewards.append(0.0)
        if self.failure:
            return None
        with suppress(_FailedError):
            if turn.calls or turn.fault:
                self.counts["tool_calls"] += len(turn.calls)
                return await self._results(turn) if may_go_on else []
            if self._toolbox.has_step:
                return await self._step(turn.text)
        return None

    async def finish(self) -> None:
        """The reward of TRL's `get_reward` falls on the last turn."""
        if hasattr(self.environment, "get_reward") and not self.failure:
            with suppress(_FailedError):
                reward = await self._required("get_reward", self.environment.get_reward)
                self._earn("get_reward", reward)

    async def close(self) -> None:
        """The score stands, whatever happens here."""
        if self._instance and (error := await self._instance.close()):
            self._toolbox.tell_once("close", f"--environment: close raised {redacted(error_and_place(error))[:300]}.")

    async def _opening(self, prompt: Any, columns: dict[str, Any]) -> str | None:
        signature = inspect.signature(self.environment.reset)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        wanted = {name: cell for name, cell in columns.items() if takes_all or name in signature.parameters}
        if "prompt" in signature.parameters or (takes_all and not self._toolbox.has_step):
            wanted["prompt"] = prompt
        opening = await self._required("reset", partial(self.environment.reset, **wanted))
        if not isinstance(opening, str | None):
            raise UserError(f"--environment: reset must return None, or text for the prompt, not {quoted(opening)}.")
        return opening and redacted(opening)

    async def _step(self, reply: str) -> Answer:
        result = await self._required("step", partial(self.environment.step, reply))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise UserError(f"--environment: step must return (observation, reward), not {quoted(result)}.")
        self._earn("step", result[1])
        return _observation(result[0])

    def _earn(self, method: str, value: Any) -> None:
        if value is not None:
            self.rewards[-1] += as_reward(f"--environment: {method}", value)
            self.is_rewarded = True

    async def _results(self, turn: Turn) -> Messages:
        if turn.fault:
            self.counts["tool_errors"] += 1
            return [{"role": "tool", "content": f"Error: {turn.fault}"}]
        if self.environment is None:
            return await asyncio.gather(*map(self._result, turn.calls))
        return [await self._result(call) for call in turn.calls]  # in order, since they share a state

    async def _result(self, call: dict[str, Any]) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return {"role": "tool", "name": name, "content": redacted(await self._content(name, arguments))}

    async def _content(self, name: str, arguments: dict[str, Any]) -> str:
        """What the model reads of one call."""
        toolbox = self._toolbox
        if name not in toolbox.parameters:
            self.counts["tool_errors"] += 1
            return f"Error: there is no tool {name!r}. The tools are: {', '.join(toolbox.parameters)}."
        try:
            arguments = toolbox.parameters[name].validated(arguments)
            if name in toolbox.functions:
                outcome = await toolbox.processes.call(name, arguments)
            else:
                outcome = await self._open().worker.outcome(getattr(self.environment, name), arguments)
        except ArgumentError as error:
            self.counts["tool_errors"] += 1
            return f"Error: {name}: {error}."
        except CrashedError as error:
            raise self._failed(f"{name} crashed", f"The tool {name} gave no result: {error}") from None
        except TimedOutError:
            self.counts["tool_timeouts"] += 1
            if self._instance and self._instance.worker.is_busy:
                raise self._failed(f"{name} stuck", f"{name} passed --tool-timeout, and could not be ended") from None
            toolbox.tell_once(f"{name} slow", f"{name} passed --tool-timeout. tool_timeouts counts such calls.")
            return f"Error: {name} timed out."
        if isinstance(outcome, str):
            return outcome
        kind, text, frames = outcome
        text, place = redacted(text).strip().partition("\n")[0] or kind, users_line(FrameSummary(*x) for x in frames)
        self.counts["tool_errors"] += 1
        news = f"{name} raised {kind}{place}: {text[:300]}. The model reads such errors; tool_errors counts them."
        toolbox.tell_once(f"{name} {kind}", news)
        return f"Error: {kind}: {text}"

    async def _required(self, what: str, call: Callable[[], Any]) -> Any:
        try:
            return await self._open().worker.call(call)
        except TimedOutError:
            raise self._failed(f"{what} slow", f"--environment: {what} passed --tool-timeout") from None
        except CallError as error:
            kind, problem = type(error.cause).__name__, error_and_place(error.cause)
            raise self._failed(f"{what} {kind}", f"--environment: {what} raised {problem}") from None

    def _open(self) -> Instance:
        """A run that is being stopped closes its environments in the middle of their episodes."""
        if self._instance is None or self._instance.is_closing:
            raise _FailedError
        return self._instance

    def _failed(self, kind: str, reason: str) -> _FailedError:
        self.failure, self.counts["failed"] = redacted(reason)[:400].removesuffix("."), 1
        if not (self._instance and self._instance.is_closing):
            self._toolbox.tell_once(kind, f"{self.failure}. Such an episode has no score; failed counts them.")
        return _FailedError()


def as_reward(giver: str, value: Any) -> float:
    try:
        reward = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        reward = math.nan
    if not abs(reward) < 3e38:
        raise UserError(f"{giver} gave the reward {quoted(value)}, not a finite number.")
    return reward


def _observation(value: Any) -> Answer:
    if value is None or isinstance(value, str):
        return value and redacted(value)
    messages = [value] if isinstance(value, dict) else value
    require(
        isinstance(messages, list)
        and messages
        and all(isinstance(m, dict) and isinstance(m.get("content"), str) for m in messages)
        and all(m.get("role") in ("user", "tool", "system") for m in messages),
        "--environment: an observation must be None, text, or messages with text and the role user, tool or system; "
        f"not {quoted(value)}.",
    )
    return [{key: redacted(str(m[key])) for key in ("role", "content", "name") if key in m} for m in messages]
