"""Starts what a run's episodes call: the user's functions and environments, and built-in services."""

import asyncio
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from open_rl.environments.mcp_server import MCPServer, MCPSettings
from open_rl.environments.python_tool import PythonSettings, PythonTool
from open_rl.environments.results import EpisodeFailed, ToolResult
from open_rl.environments.retried_tool import RetriedTool
from open_rl.environments.schemas import Schema, name_of, schema_of
from open_rl.environments.settings import FUNCTIONS, GAMES, SERVICES, EpisodeSettings, ToolEntry
from open_rl.environments.tool_health import ToolHealth
from open_rl.environments.user_code import EnvironmentTraits, EpisodeRecipe
from open_rl.environments.workers import EpisodeWorkers
from open_rl.errors import InputError, suggest
from open_rl.processes.event_loop import EventLoop
from open_rl.processes.suspects import Suspect
from open_rl.settings import declared


class ToolService(Protocol):
    """A built-in tool that talks to another process. Its coroutines run on the toolbox's own loop."""

    timeout: float | None
    """Seconds for a call, in place of `tool_timeout`."""
    pauses: list[float]
    """Seconds before each further try of a call."""

    def start(self) -> None:
        """Gets ready for calls. A plan needs only the schemas, and may be made on another machine."""

    def close(self) -> None: ...

    async def schemas(self) -> list[Schema]: ...

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult: ...


class EnvironmentOffer(NamedTuple):
    """What one of the run's environments offers the model, and how it rewards."""

    schemas: list[Schema]
    is_text: bool
    rewards_steps: bool
    """Whether its steps give rewards. If so, an episode in which the model takes no step earns 0."""
    gives_rewards: bool


@dataclass
class Catalogue:
    """What a run's episodes can use. It is plain data, so that every rank can plan with it."""

    tools: list[Schema]
    """The tools that belong to no environment."""
    environments: dict[str, EnvironmentOffer]
    default: str | None
    """The environment of rows that name none: the only one that the settings give."""

    @property
    def all_schemas(self) -> list[Schema]:
        return [*self.tools, *(schema for each in self.environments.values() for schema in each.schemas)]


class Toolbox:
    """The running tools. Close it to end their processes."""

    catalogue: Catalogue

    def __init__(self, settings: EpisodeSettings, games: Collection[str] = (), most_calls: int = 1) -> None:
        """`games` are built-in ones that the data names. `most_calls` is how many calls may run at one time."""
        self._settings = settings
        self._calls: dict[str, RetriedTool] = {}
        self.health = ToolHealth()
        built_in = (entry for entry in settings.entries if _is_one_of(entry.tool, ("python", *FUNCTIONS)))
        self._known_to_work = {entry.call_name or entry.tool for entry in built_in}
        self._free_calls = asyncio.Semaphore(most_calls)
        services = [entry for entry in settings.entries if _is_one_of(entry.tool, SERVICES)]
        self._services = [_build_service(entry, settings.tool_timeout) for entry in services]
        self.workers = EpisodeWorkers(_recipe(settings, games, most_calls))
        self._loop = EventLoop("tools")
        try:
            self.catalogue = self._loop.run(self._describe()).result()
        except BaseException:
            self.close()
            raise

    def start_services(self) -> None:
        for service in self._services:
            service.start()

    def close(self) -> None:
        for service in self._services:
            if isinstance(service, MCPServer):
                self._loop.run(service.disconnect()).result()
        self._loop.close()
        for service in self._services:
            service.close()
        self.workers.close()

    async def call(self, name: str, arguments: dict[str, Any], seed: int) -> ToolResult:
        """Calls a tool that belongs to no environment. A failure is a result too, of the model or of the machinery."""
        async with self._free_calls:
            result = await self._calls[name](arguments, seed)
        return result.cut_to(self._settings.tool_max_result_length)

    def note_for_health(self, name: str, arguments: dict[str, Any], result: ToolResult) -> None:
        """Counts a call's outcome. A built-in tool that reports a wrong script or sum has worked."""
        if name in self._known_to_work and result.suspect is Suspect.MODEL:
            result = ToolResult("")
        self.health.note(name, arguments, result)

    async def _describe(self) -> Catalogue:
        description = self.workers.description
        tools = []
        for number, signature in enumerate(description.functions):
            tools.append(schema_of(signature))
            self._calls[signature.name] = RetriedTool(functools.partial(self._call_function, number))
        for service in self._services:
            for schema in await service.schemas():
                tools.append(schema)
                call = functools.partial(self._call_service, service, name_of(schema))
                self._calls[name_of(schema)] = RetriedTool(call, service.pauses)
        environments = {name: _offer_of(traits) for name, traits in description.environments.items()}
        _refuse_equal_names(tools)
        for offer in environments.values():  # A row has only one environment, so two of those may share a name.
            _refuse_equal_names(tools + offer.schemas)
        in_settings = [self._settings.environment_factory, *self._settings.tools]
        given = [name for name in environments if name not in GAMES or name in in_settings]
        return Catalogue(tools, environments, given[0] if len(given) == 1 else None)

    async def _call_function(self, number: int, arguments: dict[str, Any], seed: int) -> ToolResult:
        try:
            async with self.workers.lend() as worker:
                return await worker.ask("call_function", number, arguments, seed, seconds=self._settings.tool_timeout)
        except EpisodeFailed as error:
            return ToolResult.failed(error.cause, str(error).splitlines()[-1], error.suspect)

    async def _call_service(self, service: ToolService, name: str, arguments: dict[str, Any], seed: int) -> ToolResult:
        seconds = service.timeout or self._settings.tool_timeout
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._loop.run(service.call(name, arguments))), seconds)
        except TimeoutError:
            return ToolResult.failed("timeout", f"no result within {seconds:g} s", Suspect.PROBABLY_MODEL)


def _offer_of(traits: EnvironmentTraits) -> EnvironmentOffer:
    return EnvironmentOffer(
        schemas=[*map(schema_of, traits.methods), *traits.served_tools],
        is_text=traits.is_text,
        rewards_steps=traits.rewards_steps,
        gives_rewards=traits.rewards_steps or traits.has_get_reward,
    )


def _refuse_equal_names(schemas: list[Schema]) -> None:
    names = [name_of(schema) for schema in schemas]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two tools are called {name}. Give them other names with tool_call_names.")


def _is_one_of(given: Any, names: Collection[str]) -> bool:
    return isinstance(given, str) and given in names


def _recipe(settings: EpisodeSettings, games_in_data: Collection[str], most_episodes: int) -> EpisodeRecipe:
    factory = settings.environment_factory
    names = [*games_in_data, *([factory] if _is_one_of(factory, GAMES) else [])]
    games = {name: ToolEntry(name, None, {}) for name in names}
    for entry in settings.entries:
        if _is_one_of(entry.tool, GAMES):
            if entry.call_name not in (None, entry.tool):
                raise InputError(f"tool_call_names cannot rename the game {entry.tool}. Give that name for it.")
            games[entry.tool] = entry
    return EpisodeRecipe(
        functions=[entry for entry in settings.entries if not _is_one_of(entry.tool, (*GAMES, *SERVICES))],
        games=list(games.values()),
        factory=None if _is_one_of(factory, GAMES) else factory,
        agent=settings.agent_fn,
        result_length=settings.tool_max_result_length,
        reset_arguments=settings.environment_kwargs,
        most_episodes=most_episodes,
    )


def check_services(settings: EpisodeSettings) -> None:
    """Checks the built-in tools' `tool_configs`, and starts nothing."""
    for entry in settings.entries:
        if _is_one_of(entry.tool, SERVICES):
            _settings_of(entry, PythonSettings if entry.tool == "python" else MCPSettings)


def _build_service(entry: ToolEntry, tool_timeout: float) -> ToolService:
    if entry.tool == "python":
        return PythonTool(_settings_of(entry, PythonSettings), entry.call_name)
    return MCPServer(_settings_of(entry, MCPSettings), entry.call_name, tool_timeout)


def _settings_of(entry: ToolEntry, kind: Any) -> Any:
    known = [field.name for field in declared(kind)]
    for name in entry.config.keys() - known:
        raise InputError(
            f"tool_configs: {entry.tool} has no setting {name}.{suggest(name, known)} It has: {', '.join(known)}."
        )
    return kind(**entry.config)
