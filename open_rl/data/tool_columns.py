"""Reads the columns with which a row chooses its tools and its environment: open-instruct's, and TRL's."""

from dataclasses import dataclass, field
from typing import Any

from open_rl.data.cells import is_blank, structured, with_plain_floats


@dataclass
class ToolChoice:
    """What a row asks of a run with tools or environments."""

    tools: list[str] | None = None
    """The names that it may call. None is all."""
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    """From `env_config`: each name with its arguments for `reset`."""
    routed_to: str | None = None
    """Its `environment` column."""
    max_steps: int | None = None

    @property
    def traits(self) -> list[str]:
        """What `Examples.count_traits` counts, so that every row's choice is checked at the start."""
        return [
            *(f"tool: {name}" for name in self.tools or ()),
            f"env_config: {' and '.join(self.environments)}",
            f"environment: {self.routed_to or ''}",
        ]


def read_tool_choice(tools: Any, env_config: Any, environment: Any) -> ToolChoice:
    """Takes the three cells. One that has another form belongs to something else, and is left alone."""
    choice = ToolChoice(routed_to=environment if isinstance(environment, str) and not is_blank(environment) else None)
    names = structured(tools)
    if isinstance(names, list) and all(isinstance(structured(name), str) for name in names):
        choice.tools = [name for name in names if name]
    config = with_plain_floats(structured(env_config))
    entries = config
    if isinstance(config, dict):
        entries = config.get("env_configs") or [config]
        steps = config.get("max_steps")
        choice.max_steps = int(steps) if isinstance(steps, int | float) and steps >= 1 else None
    for entry in entries if isinstance(entries, list) else []:
        if isinstance(entry, dict) and entry.get("env_name"):
            # Arrow gives every entry every key that any has, as None.
            given = {name: value for name, value in entry.items() if value is not None}
            not_arguments = ("env_name", "is_text_env", "max_steps", "env_configs")
            choice.environments[str(entry["env_name"])] = {
                name: value for name, value in given.items() if name not in not_arguments
            }
    return choice
