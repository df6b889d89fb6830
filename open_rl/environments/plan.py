"""Decides at the start what a run's episodes are made of, and refuses rows that ask for anything else."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from open_rl.data.chat import PromptEncoder
from open_rl.data.columns import Example
from open_rl.data.tool_columns import ToolChoice
from open_rl.environments.chat_format import ChatFormat, usual_parser
from open_rl.environments.own_kind import load_kind
from open_rl.environments.schemas import Schema, name_of, required_of
from open_rl.environments.settings import GAMES, VERIFIERS, EpisodeSettings
from open_rl.environments.toolbox import Catalogue, Toolbox
from open_rl.environments.user_code import SOLE
from open_rl.errors import InputError, suggest
from open_rl.processes.ranks import from_first_rank
from open_rl.settings import Unused
from open_rl.terminal.display import Activity
from open_rl.types import Sampling

log = logging.getLogger(__name__)


@dataclass
class EpisodePlan:
    """A run's tools and environments, and the form in which the model meets them."""

    settings: EpisodeSettings
    """With the parser filled in."""
    catalogue: Catalogue
    games_in_data: list[str]
    chat: ChatFormat
    rewards_every_row: bool
    """Whether an environment or the agent gives each row a reward, so that none needs an answer."""

    @property
    def brings_prompts(self) -> bool:
        """Whether a first prompt may hold more than its row does."""
        return self.settings.brings_prompts

    @property
    def stop_strings(self) -> tuple[str, ...]:
        schemas = self.catalogue.all_schemas if self.chat.parser.is_inline else []
        return tuple(dict.fromkeys(f"</{name_of(schema)}>" for schema in schemas))

    def adapt(self, sampling: Sampling) -> Sampling:
        """Returns the sampling that stops at an inline call, and whose text keeps the tags of a call."""
        vocabulary = self.chat.encoder.tokenizer.get_added_vocab()
        markers = {vocabulary[marker] for marker in self.chat.parser.markers if marker in vocabulary}
        stop_strings = (*sampling.stop_strings, *self.stop_strings)
        return dataclasses.replace(sampling, stop_strings=stop_strings, hidden_ids=sampling.hidden_ids - markers)

    @functools.cached_property
    def header_tokens(self) -> int:
        """How many tokens the tools' schemas add to a prompt, at most."""
        example = Example([{"role": "user", "content": "Why?"}], None, None, None, is_chat=True, columns={})

        def length_with(schemas: list[Schema]) -> int:
            text = self.chat.render(example.messages, example, schemas)
            return len(self.chat.tokens_of(text, is_start=True, example=example))

        bare_length = length_with([])
        return max(0, length_with(self.catalogue.all_schemas) - bare_length)

    def unused(self) -> Iterator[Unused]:
        if not (self.catalogue.all_schemas or self.settings.has_own_loop):
            names = ["tool_parser_type", "pass_tools_to_chat_template"]
            yield from self.settings.without_effect(names, "while there is no tool to call")
        if self.settings.sole_environment_is_default and not _defaults_to_a_mappings_entry(self.catalogue):
            yield Unused("sole_environment_is_default", "without a mapping of one environment", may_be_stored=True)

    def environment_of(self, example: Example) -> str | None:
        return _environment_of(example.tool_choice or ToolChoice(), self.catalogue)

    def taken_from(self, example: Example) -> tuple | None:
        """Returns the tools, the environment and its arguments that the row chooses, or None if it gets none."""
        arguments = example.tool_choice.environments if example.tool_choice else {}
        taken = self.schemas_of(example), self.environment_of(example), arguments
        return taken if any(taken) else None

    def schemas_of(self, example: Example) -> list[Schema]:
        """Returns the tools that this row may call."""
        allowed = example.tool_choice.tools if example.tool_choice else None
        own = [schema for schema in self.catalogue.tools if allowed is None or name_of(schema) in allowed]
        name = self.environment_of(example)
        return own if name is None else own + self.catalogue.environments[name].schemas


def plan_episodes(
    settings: EpisodeSettings, traits: Counter[str], rows: int, encoder: PromptEncoder
) -> EpisodePlan | None:
    """Returns None for a run of plain answers. `traits` are those of all its `rows`. Every rank must call this."""
    named = _values(traits, "env_config")
    games = [] if settings.has_own_loop else sorted(named.keys() & GAMES.keys())
    if not (settings.is_used or games):
        return None
    if games:
        log.info("The data's env_config column names %s, so those rows play it.", " and ".join(games))

    def describe() -> Catalogue:
        if settings.environment_kind is not None:
            load_kind(settings.environment_kind)
        if settings.environment_kind is not None or settings.library == VERIFIERS:
            return Catalogue([], {}, None)
        with Activity("Loading the tools", None), closing(Toolbox(settings, games)) as toolbox:
            return toolbox.catalogue

    catalogue = from_first_rank(describe)
    if _defaults_to_a_mappings_entry(catalogue) and not settings.sole_environment_is_default:
        # A mapping says that rows choose. One that names nothing may be a plain question, with another reward.
        catalogue = dataclasses.replace(catalogue, default=None)
    schemas = catalogue.all_schemas
    has_own_loop = settings.has_own_loop  # Such code may bring any tools.
    has_calls = bool(schemas) or has_own_loop
    parser = settings.tool_parser_type if has_calls else None
    parser = parser or usual_parser(encoder, None if has_own_loop else schemas)
    chat = ChatFormat(encoder, parser, settings.pass_tools_to_chat_template)
    _check_parser(chat, schemas, settings)
    is_text = any(environment.is_text for environment in catalogue.environments.values())
    has_tools = bool(schemas or settings.has_agent)
    chat.check(has_tools, has_later_turns=is_text or has_own_loop)
    if has_calls:
        settings = dataclasses.replace(settings, tool_parser_type=parser)
    rewards_every_row = has_own_loop or _check_rows(traits, rows, catalogue, games)
    return EpisodePlan(settings, catalogue, games, chat, rewards_every_row)


def _defaults_to_a_mappings_entry(catalogue: Catalogue) -> bool:
    """Whether the default environment is the only entry of a mapping that `environment_factory` gives."""
    return catalogue.default not in (None, SOLE, *GAMES)


def _values(traits: Counter[str], kind: str) -> dict[str, int]:
    """Returns how many rows have each value of a kind of trait."""
    counts = {}
    for trait, count in traits.items():
        trait_kind, _, value = trait.partition(": ")  # Such as "tool: search".
        if trait_kind == kind and value:
            counts[value] = count
    return counts


def _check_parser(chat: ChatFormat, schemas: list[Schema], settings: EpisodeSettings) -> None:
    if not chat.parser.is_inline:
        return
    if settings.has_own_loop:
        needer = "an agent" if settings.has_agent else "environment_kind"
        raise InputError(f"tool_parser_type legacy has no tool messages, which {needer} needs. Choose another.")
    for schema in schemas:
        if len(required_of(schema)) > 1:
            raise InputError(
                f"tool_parser_type legacy passes one argument, and {name_of(schema)} needs {len(required_of(schema))}. "
                "Choose another, such as vllm_hermes."
            )


def _environment_of(choice: ToolChoice, catalogue: Catalogue) -> str | None:
    known = catalogue.environments
    named = next((name for name in (*choice.environments, choice.routed_to) if name in known), None)
    return catalogue.default if named is None else named


def _check_rows(traits: Counter[str], rows: int, catalogue: Catalogue, games_in_data: list[str]) -> bool:
    """Refuses rows that ask for what the run lacks. Returns whether every row's environment gives rewards."""
    known = catalogue.environments
    tools = {name_of(schema) for schema in catalogue.all_schemas} | known.keys()
    for name, count in _values(traits, "tool").items():
        if name not in tools:
            raise InputError(
                f"The tools column of {count} rows names {name}, which this run lacks.{suggest(name, tools)} "
                "Add it to tools, or name a tool so with tool_call_names."
            )
    by_config = _values(traits, "env_config")
    by_column = _values(traits, "environment") if known.keys() - {SOLE, *games_in_data} else {}
    for name, count in (by_column | by_config).items():
        if name not in known and name not in tools and SOLE not in known:
            raise InputError(
                f"{count} rows ask for the environment {name}. A row can have one of {', '.join(known) or 'none'}. "
                "Give yours as environment_factory, or as a mapping from names in a file."
            )
    routed = sum(count for name, count in [*by_column.items(), *by_config.items()] if name in known)
    if known.keys() - games_in_data and routed < rows and catalogue.default is None:
        all_play_it = " If all are to play it, set sole_environment_is_default." if len(known) == 1 else ""
        raise InputError(
            f"Each row chooses one of the run's environments, and {rows - routed} rows choose none. "
            f"Give each an environment column with one of {', '.join(known)}, or put plain rows in a task of "
            f"their own.{all_play_it}"
        )
    has_one = catalogue.default is not None or routed >= rows
    return bool(known) and has_one and all(environment.gives_rewards for environment in known.values())
