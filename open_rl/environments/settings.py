from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from open_rl.errors import InputError, suggest
from open_rl.settings import Settings, Unused, as_mapping, setting

PARSERS = ("legacy", "vllm_hermes", "vllm_qwen3_xml", "vllm_llama3_json", "vllm_olmo3", "vllm_mistral")
GAMES = {"counter": "open_rl.environments.games:Counter", "guess_number": "open_rl.environments.games:GuessNumber"}
FUNCTIONS = {"calculator": "open_rl.environments.calculator:calculator"}
SERVICES = ("python", "generic_mcp")
"""Built-in tools that the trainer calls itself, since they only talk to another process."""
TEXTARENA = "textarena:"
OPENENV = "openenv:"
VERIFIERS = "verifiers:"
TASK_INDEX = "task_index"
"""The column that numbers the tasks of those two libraries."""


class ToolEntry(NamedTuple):
    """One entry of `tools`, with its name and its settings."""

    tool: Any
    call_name: str | None
    config: dict[str, Any]


@dataclass(frozen=True)
class EpisodeSettings(Settings):
    """Tools, environments and agents"""

    tools: list[Any] = setting(
        [], f"Functions as file.py:function, and the built-in {', '.join([*FUNCTIONS, *SERVICES, *GAMES])}."
    )
    tool_call_names: list[str] = setting([], "What the model calls each tool. Unset, it is the function's name.")
    tool_configs: list[Any] = setting(
        [], "For each tool a mapping or JSON: a built-in one's settings, or fixed arguments of a function."
    )
    tool_parser_type: str | None = setting(
        None, "How the model writes a call. Unset, it follows the chat template.", choices=PARSERS
    )
    pass_tools_to_chat_template: bool = setting(
        True, "Show the model the tools' schemas. Off, your own prompt must describe the tools."
    )
    environment_factory: Any = setting(
        None,
        f"An environment, as file.py:Class, {OPENENV}URL, {VERIFIERS}ID, {TEXTARENA}GAME, {' or '.join(GAMES)}.",
    )
    environment_python: str | None = setting(
        None,
        f"For {VERIFIERS}ID, the Python interpreter in which verifiers and that environment are installed.",
        is_path=True,
    )
    environment_kwargs: dict[str, Any] = setting(
        {}, f"As a mapping or JSON: the config of {VERIFIERS}ID, or further arguments for the reset of {OPENENV}URL."
    )
    sole_environment_is_default: bool = setting(
        False,
        "If environment_factory is a mapping with one entry, rows that name no environment play it. "
        "Off, they are refused, as in TRL.",
    )
    agent_fn: Any = setting(None, "Your own agent, as file.py:function. It gets (row, base_url, api_key).")
    environment_kind: Any = setting(
        None, "Your own kind of episode, as file.py:Class, with `async def play(self, prompt, policy)`."
    )
    max_steps: int | None = setting(
        None,
        "The most tool calls and environment steps in one episode, or turns with agent_fn or environment_kind. "
        "Unset, only response_length ends it.",
        minimum=1,
    )
    per_turn_max_tokens: int | None = setting(
        None, "The most new tokens in one turn. response_length counts all turns and results.", minimum=1
    )
    reward_aggregator: str | None = setting(
        None,
        "Which of an episode's step rewards count. Unset, it is sum, and last for the built-in games.",
        choices=("last", "sum"),
    )
    tool_timeout: float = setting(
        60.0,
        "Seconds for one call of a tool or an environment, and between two turns with agent_fn or environment_kind.",
        above=0,
        maximum=1e6,
    )
    tool_max_result_length: int = setting(4096, "The most characters of a tool's result. The rest is cut.", minimum=1)
    pool_size: int | None = setting(
        None,
        "The most environments, agents or tool calls at one time. "
        "Unset, it is the number of samples under way, and at least 64.",
        minimum=1,
    )

    @property
    def is_used(self) -> bool:
        return bool(self.tools or self.environment_factory or self.has_own_loop)

    @property
    def runs_users_code(self) -> bool:
        """Whether there is more than the built-in tools and games, which return only text."""
        has_own_tools = any(tool not in ("python", *FUNCTIONS, *GAMES) for tool in self.tools)
        return bool(has_own_tools or self.environment_factory or self.has_own_loop)

    @property
    def library(self) -> str | None:
        """`OPENENV` or `VERIFIERS`, if the environment is one of theirs."""
        factory = self.environment_factory
        return next((name for name in (OPENENV, VERIFIERS) if str(factory).startswith(name)), None)

    @property
    def has_agent(self) -> bool:
        """Whether the turns are asked for at our endpoint."""
        return self.agent_fn is not None or self.library == VERIFIERS

    @property
    def has_own_loop(self) -> bool:
        """Whether the user's code asks for each turn itself, and gives the reward."""
        return self.has_agent or self.environment_kind is not None

    @property
    def brings_prompts(self) -> bool:
        """Whether a first prompt may hold more than its row does."""
        return bool(self.environment_factory) or self.has_own_loop

    @property
    def entries(self) -> list[ToolEntry]:
        names: list[Any] = self.tool_call_names or [None] * len(self.tools)
        configs = [as_mapping("tool_configs", config) for config in self.tool_configs or [None] * len(self.tools)]
        return list(map(ToolEntry, self.tools, names, configs))

    def check(self) -> None:
        for name in ("tool_call_names", "tool_configs"):
            if (count := len(getattr(self, name))) not in (0, len(self.tools)):
                raise InputError(f"{name} has {count} entries for {len(self.tools)} tools. Give one each.")
        for entry in self.entries:
            _check_name("tools", entry.tool, [*FUNCTIONS, *SERVICES, *GAMES])
        if self.environment_factory is not None and not isinstance(self.environment_factory, dict):
            _check_name("environment_factory", self.environment_factory, list(GAMES))
        if self.agent_fn is not None:
            _check_name("agent_fn", self.agent_fn, [])
        if self.environment_kind is not None and not hasattr(self.environment_kind, "play"):
            _check_name("environment_kind", self.environment_kind, [])

    def unused(self) -> Iterator[Unused]:
        own = ["tools", "environment_factory", "reward_aggregator", "tool_max_result_length"]
        if self.environment_kind is not None:
            yield from self.without_effect([*own, "agent_fn"], "with environment_kind, which plays the whole episode")
        elif self.agent_fn is not None:
            yield from self.without_effect(own, "with agent_fn, which brings its own tools and gives the reward")
        elif self.library == VERIFIERS:
            own.remove("environment_factory")
            yield from self.without_effect(own, f"with {VERIFIERS}ID, which brings its own tools and gives the reward")
        if self.library is None:
            reason = f"unless environment_factory is {OPENENV}URL or {VERIFIERS}ID"
            yield from self.without_effect(["environment_python", "environment_kwargs"], reason)

    def unused_without_episodes(self) -> Iterator[Unused]:
        for name in self.changed():
            if name == "max_steps":
                reason = "without tools, since it counts an episode's calls"
                yield Unused(name, reason, "The length of a run is num_training_steps.")
            else:
                may_be_stored = name == "sole_environment_is_default"
                yield Unused(name, "without tools, environment_factory or agent_fn", may_be_stored=may_be_stored)


def _check_name(setting_name: str, value: Any, built_in: list[str]) -> None:
    is_named = isinstance(value, str) and (":" in value or value in built_in)
    if not (is_named or callable(value)):
        others = f", or one of {', '.join(built_in)}" if built_in else ""
        raise InputError(
            f"{setting_name} takes file.py:name or a Python object{others}, but got {value!r:.80}."
            f"{suggest(str(value), built_in)}"
        )
