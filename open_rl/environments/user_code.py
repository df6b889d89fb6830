"""Calls the user's tools, environments and agent. This runs in the workers."""

import contextlib
import functools
import inspect
import random
import re
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from open_rl.data.sections import with_its_opening, without_thinking
from open_rl.environments.copies import packed_copy
from open_rl.environments.instances import Builder, ConnectionWatch, holds_a_client
from open_rl.environments.openenv import OpenEnv, OpenEnvServers
from open_rl.environments.results import EpisodeResult, ToolResult, as_reward
from open_rl.environments.settings import FUNCTIONS, GAMES, OPENENV, TEXTARENA, VERIFIERS, ToolEntry
from open_rl.environments.textarena import TextArena
from open_rl.environments.warm_up import warm_up_clients
from open_rl.errors import InputError
from open_rl.files.lookup import load_object, refuse_clashing_neighbours
from open_rl.processes.outside_state import survey
from open_rl.processes.packing import pack
from open_rl.processes.suspects import Suspect, cause_of, retry_after, suspect_of
from open_rl.processes.worker import close, result_of

SOLE = ""
"""The name of an `environment_factory` that is no mapping."""
_ADDRESS = re.compile(r"\w+://.+|([\w-]+\.)+[a-z]{2,}(:\d+)?(/.*)?|(localhost|\d+(\.\d+){3})(:\d+)?(/.*)?", re.I)
_ERRORS_OVER_ARGUMENTS = (ValueError, TypeError, IndexError, ArithmeticError, SyntaxError, AssertionError)


@dataclass
class EpisodeRecipe:
    """The user's code as the settings give it: by name, or as objects."""

    functions: list[ToolEntry] = field(default_factory=list)
    games: list[ToolEntry] = field(default_factory=list)
    factory: Any = None
    agent: Any = None
    result_length: int = 0
    reset_arguments: dict[str, Any] = field(default_factory=dict)
    """For an OpenEnv server."""
    most_episodes: int = 1
    """How many sessions such a server is asked for."""

    @property
    def code(self) -> list[Any]:
        factories = self.factory.values() if isinstance(self.factory, dict) else [self.factory]
        return [*(entry.tool for entry in self.functions), *factories, self.agent]

    @property
    def objects(self) -> list[Callable]:
        """The code that is given as objects."""
        return list(filter(callable, self.code))

    def load(self) -> "UserCode":
        refuse_clashing_neighbours(self.code)
        return UserCode(self)


class Signature(NamedTuple):
    """What a tool's schema is made from."""

    name: str
    doc: str | None
    parameters: list[inspect.Parameter]
    returns: Any
    """None where it is not given, or is no part of what the model sees."""


class EnvironmentTraits(NamedTuple):
    """What a worker finds out about one of the run's environments, by looking at an instance."""

    methods: list[Signature]
    is_text: bool
    rewards_steps: bool
    has_get_reward: bool
    is_async: bool
    """Whether all that the model's turns call is `async`, without which its episodes cannot share a worker."""
    most_places: int | None = None
    """How many of its episodes can be under way at one time, if it has only so many servers."""
    served_tools: Sequence[dict[str, Any]] = ()
    """The schemas of the tools that its server offers."""


class Ending(NamedTuple):
    """What is left of an environment after its episode."""

    reward: float | None
    """What `get_reward` gives."""
    packed_copy: bytes | None
    has_left_a_connection: bool


class Description(NamedTuple):
    """What the trainer knows of the user's code."""

    functions: list[Signature]
    environments: dict[str, EnvironmentTraits]
    has_async_agent: bool
    obstacles: dict[str | None, str | None]
    """By environment, and under None for the agent, what would keep its episodes from sharing a worker."""
    has_left_a_connection: bool
    """Whether an environment that was built for this description has left a connection open."""


class UserCode:
    """The user's code, loaded in a worker. The public methods are the requests that the worker serves."""

    def __init__(self, recipe: EpisodeRecipe) -> None:
        self._result_length = recipe.result_length
        self._functions = [(_load_function(entry), entry) for entry in recipe.functions]
        self._factories = _load_factories(recipe)
        self._agent = _load(recipe.agent, "agent_fn") if recipe.agent else None
        self._builders: dict[str, Builder | OpenEnvServers] = {}
        for name, factory in self._factories.items():
            self._builders[name] = factory if isinstance(factory, OpenEnvServers) else Builder(factory)
        self._environment: Any = None
        self._connections: ConnectionWatch
        if self._agent:
            warm_up_clients()
        players = [*self._factories.items(), (None, self._agent)]
        surveys = {name: survey(code) for name, code in players if code}
        self._obstacles = {name: each.obstacle for name, each in surveys.items()}
        self.containers = [container for each in surveys.values() for container in each.containers]

    async def describe(self) -> bytes:
        """Returns the `Description`, packed with the types that it names."""
        functions = [_signature(function, entry.call_name, entry.config) for function, entry in self._functions]
        environments = {}
        connections = ConnectionWatch()
        for name, builder in self._builders.items():
            if isinstance(builder, OpenEnvServers):
                tools, places = builder.describe()
                environments[name] = EnvironmentTraits(
                    methods=[],
                    is_text=not tools,
                    rewards_steps=True,
                    has_get_reward=False,
                    is_async=False,
                    most_places=places,
                    served_tools=tools,
                )
                continue
            self._environment = builder.build(place=None)
            environments[name] = _traits_of(self._environment)._replace(most_places=builder.most_places())
            with contextlib.suppress(AttributeError):  # It may close what only `reset` would have opened.
                await self.close()
        if self._agent:
            try:
                inspect.signature(self._agent).bind("row", "base_url", "api_key")
            except TypeError:
                raise InputError("agent_fn must take three arguments: (row, base_url, api_key).") from None
        description = Description(
            functions,
            environments,
            has_async_agent=_is_async(self._agent),
            obstacles=self._obstacles,
            has_left_a_connection=connections.has_leaked(),
        )
        signatures = list(functions)
        for traits in environments.values():
            signatures += traits.methods
        return pack(description, [each.annotation for own in signatures for each in own.parameters])

    async def call_function(self, number: int, arguments: dict[str, Any], seed: int) -> ToolResult:
        _seed(seed)
        function, entry = self._functions[number]
        # The model cannot override a fixed argument.
        own = {name: value for name, value in arguments.items() if name not in entry.config}
        return await self._call_tool(functools.partial(function, **entry.config), own)

    async def reset(
        self, name: str, row: dict[str, Any], by_name: dict[str, Any], seed: int, place: int | None = None
    ) -> ToolResult:
        """Builds a new environment, and returns its opening text. `by_name` is passed only where `reset` names it."""
        _seed(seed)
        self._connections = ConnectionWatch()
        self._environment = self._builders[name].build(place)
        arguments = _arguments_of_reset(self._environment.reset, row, by_name, seed)
        opening = await result_of(self._environment.reset(**arguments))
        if isinstance(opening, tuple):  # Gymnasium's (observation, info).
            opening = opening[0]
        return ToolResult.of_observation("" if opening is None else opening).cut_to(sys.maxsize)

    async def call_method(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if isinstance(self._environment, OpenEnv):
            return self._environment.call(name, arguments).cut_to(self._result_length)
        return await self._call_tool(getattr(self._environment, name), arguments)

    async def step(self, text: str, opens_thinking: bool = False) -> ToolResult:
        if isinstance(self._environment, OpenEnv | TextArena):
            # They take a move wherever they find one, and thinking often tries some out.
            text = without_thinking(with_its_opening(text, opens_thinking))
        return ToolResult.of_step(await result_of(self._environment.step(text))).cut_to(self._result_length)

    async def finish(self, wants_copy: bool) -> Ending:
        """Closes the environment. A copy is for the reward functions."""
        environment = self._environment
        reward = as_reward(await result_of(environment.get_reward())) if hasattr(environment, "get_reward") else None
        packed = packed_copy(environment) if wants_copy else None
        may_leak = holds_a_client(environment) and not _has_close(environment)
        del environment
        await close(self)  # An error in that is only shown, since the episode has its reward.
        return Ending(reward, packed, may_leak and self._connections.has_leaked())

    async def run_agent(self, row: dict[str, Any], base_url: str, api_key: str, seed: int) -> EpisodeResult:
        assert self._agent is not None
        _seed(seed)
        return EpisodeResult.of(await result_of(self._agent(row, base_url, api_key)))

    async def close(self) -> None:
        environment = self._environment
        self._environment = None
        if _has_close(environment):
            await result_of(environment.close())

    async def _call_tool(self, function: Callable, arguments: dict[str, Any]) -> ToolResult:
        try:
            result = ToolResult.of_tool(await result_of(function(**arguments)))
        except (Exception, SystemExit) as error:
            result = _failed_call(error, arguments)
        return result.cut_to(self._result_length)


def _arguments_of_reset(reset: Callable, row: dict[str, Any], by_name: dict[str, Any], seed: int) -> dict[str, Any]:
    """Returns the values that `reset` names, and the row's other columns too if it takes `**kwargs`."""
    parameters = inspect.signature(reset).parameters
    named = {key: value for key, value in {**by_name, **row}.items() if key in parameters}
    wants_a_seed = "seed" in parameters and parameters["seed"].default in (None, inspect.Parameter.empty)
    if wants_a_seed and named.get("seed") is None:
        named["seed"] = seed  # As in Gymnasium, for an environment with a generator of its own.
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return row | named if takes_any else named


def _failed_call(error: BaseException, arguments: dict[str, Any]) -> ToolResult:
    suspect = suspect_of(error)
    if suspect is Suspect.MACHINERY and any(_ADDRESS.fullmatch(str(value).strip()) for value in arguments.values()):
        suspect = Suspect.EITHER  # The model may have chosen a server that is down, or has never existed.
    result = ToolResult.failed(cause_of(suspect), f"{type(error).__name__}: {error}", suspect)
    result.retry_after = retry_after(error)
    result.is_over_arguments = suspect is Suspect.MODEL and isinstance(error, _ERRORS_OVER_ARGUMENTS)
    return result


def _load(given: Any, setting_name: str) -> Any:
    loaded = load_object(given, setting_name) if isinstance(given, str) else given
    if not (callable(loaded) or (setting_name == "environment_factory" and isinstance(loaded, dict))):
        raise InputError(f"{setting_name}: {given!r:.80} is no function and no class.")
    return loaded


def _load_function(entry: ToolEntry) -> Callable:
    function = _load(FUNCTIONS.get(entry.tool, entry.tool) if isinstance(entry.tool, str) else entry.tool, "tools")
    _check_config(function, entry)
    return function


def _check_config(function: Callable, entry: ToolEntry) -> None:
    try:
        inspect.signature(function).bind_partial(**entry.config)
    except TypeError as error:
        raise InputError(f"tool_configs does not fit {entry.tool!r:.80}: it {error}. Mend that entry.") from None


def _load_factories(recipe: EpisodeRecipe) -> dict[str, Any]:
    def load(given: Any) -> Any:
        if isinstance(given, str) and given.startswith(TEXTARENA):
            return functools.partial(TextArena, given.removeprefix(TEXTARENA))
        if isinstance(given, str) and given.startswith(OPENENV):
            return OpenEnvServers(given.removeprefix(OPENENV), recipe.reset_arguments, recipe.most_episodes)
        if isinstance(given, str) and given.startswith(VERIFIERS):
            raise InputError(f"{given} cannot be part of a mapping. Give it a task of its own, under tasks.")
        return _load(given, "environment_factory")

    factories: dict[str, Any] = {}
    for entry in recipe.games:
        game = load(GAMES[entry.tool])
        _check_config(game, entry)
        factories[entry.tool] = functools.partial(game, **entry.config)
    if recipe.factory is not None:
        loaded = load(recipe.factory)
        if isinstance(loaded, dict):
            factories |= {str(name): load(each) for name, each in loaded.items()}
        else:
            factories[SOLE] = loaded
    return factories


def _traits_of(environment: Any) -> EnvironmentTraits:
    name = type(environment).__name__
    if not callable(getattr(environment, "reset", None)):
        raise InputError(f"The environment {name} has no reset method. Add one that takes **row.")
    has_get_reward = hasattr(environment, "get_reward")
    if callable(getattr(environment, "step", None)) and _return_hint(environment.step) != "str":
        return EnvironmentTraits(
            [], is_text=True, rewards_steps=True, has_get_reward=has_get_reward, is_async=_is_async(environment.step)
        )
    not_tools = {"reset", "get_reward", *(["close"] if _has_close(environment) else [])}
    names = [own for own, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    methods = [getattr(environment, own) for own in names if not own.startswith("_") and own not in not_tools]
    returns_steps = any(re.search(r"\bStep\b", _return_hint(method)) for method in methods)
    return EnvironmentTraits(
        [_signature(method, None, {}) for method in methods],
        is_text=False,
        rewards_steps=returns_steps,
        has_get_reward=has_get_reward,
        is_async=bool(methods) and all(map(_is_async, methods)),
    )


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _return_hint(method: Callable) -> str:
    hint = getattr(method, "__annotations__", {}).get("return")
    return hint.__name__ if isinstance(hint, type) else str(hint)


def _has_close(environment: Any) -> bool:
    """Whether it has a `close` that cleans up. One that needs arguments or returns text, as a door's, is a tool."""
    try:
        inspect.signature(environment.close).bind()
    except (AttributeError, TypeError):
        return False
    return _return_hint(environment.close) != "str"


def _signature(function: Callable, call_name: str | None, fixed: dict[str, Any]) -> Signature:
    named = getattr(function, "func", function)  # Looks through `functools.partial`.
    hints = typing.get_type_hints(named if inspect.isroutine(named) else type(named).__call__)
    parameters = [
        # Whether there is a default is all that a schema says, and the value may be impossible to send.
        inspect.Parameter(
            each.name,
            each.KEYWORD_ONLY,
            default=each.empty if each.default is each.empty else None,
            annotation=hints.get(each.name, Any),
        )
        for each in inspect.signature(function).parameters.values()
        if each.name not in fixed and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    name = call_name or getattr(named, "__name__", type(named).__name__)
    returns = hints.get("return")
    return Signature(name, inspect.getdoc(named), parameters, returns if _is_plain_type(returns) else None)


def _is_plain_type(hint: Any) -> bool:
    kinds = (str, int, float, bool, list, dict, type(None))
    return hint in kinds or (
        bool(typing.get_args(hint))
        and typing.get_origin(hint) is not tuple
        and all(map(_is_plain_type, typing.get_args(hint)))
    )


def _seed(seed: int) -> None:
    """Seeds the global generators, so that code that draws from them repeats, whichever worker runs it."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
