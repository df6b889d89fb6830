"""The `Feed` of SFT and DPO: reads their data, and decides how its calls are written and whether an eval samples."""

import logging
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from open_rl.config import Config
from open_rl.config.objectives import OF_WRITTEN_CALLS, unused_without_sampling
from open_rl.data.chat import PromptEncoder
from open_rl.data.prompts import MixedPrompts
from open_rl.data.sources import distinct_short_names
from open_rl.demonstrations.encoding import DemonstrationEncoder
from open_rl.demonstrations.rows import (
    CODE_DIGEST,
    HAS_TOOLS,
    NEEDS_NAMED_ARGUMENTS,
    DemonstrationRows,
    read_sources,
)
from open_rl.demonstrations.scored import prompts_to_sample
from open_rl.demonstrations.sets import DemonstrationSet
from open_rl.environments.chat_format import ChatFormat, usual_parser
from open_rl.environments.plan import plan_episodes
from open_rl.errors import InputError
from open_rl.files import short_digest
from open_rl.model.source import ModelSource
from open_rl.run.feed import BUSY_ROW, DataFacts
from open_rl.run.task_feed import facts_of
from open_rl.run.task_plan import TaskPlan, plan_eval_task
from open_rl.tasks.stops import make_sampling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemonstrationFeed:
    rows: DemonstrationSet
    held_out: dict[str, DemonstrationSet]
    """By the name that its metrics have."""
    tasks: list[TaskPlan]
    """The one that is only evaluated, if an eval samples."""
    demonstration_encoder: DemonstrationEncoder
    batch_size: int
    reader: str = CODE_DIGEST

    @property
    def encoder(self) -> PromptEncoder:
        return self.demonstration_encoder.chat.encoder

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.demonstration_encoder.sampling.stop_ids

    @property
    def system_prompts(self) -> list[str | None]:
        return [self.encoder.system_prompt]

    @property
    def trained(self) -> DataFacts:
        names = ", ".join(part.name for part in self.rows.parts)
        return DataFacts(self.rows.fingerprint, f"{len(self.rows)} tokenised rows of {names}", [*self.rows.parts])

    @property
    def evaluated(self) -> DataFacts:
        sampled = facts_of(MixedPrompts(task.eval_prompts for task in self.tasks))
        sets = self.held_out.values()
        names = ", ".join(self.held_out) or "no source"
        return DataFacts(
            short_digest(" ".join([sampled.fingerprint, *(each.fingerprint for each in sets)])),
            f"{sum(map(len, sets))} tokenised rows of {names}, and {sampled.description}",
            [*(part for each in sets for part in each.parts), *sampled.parts],
        )

    @property
    def batches_per_pass(self) -> float:
        return math.ceil(len(self.rows) / self.batch_size)

    @property
    def longest(self) -> int:
        return int(self.rows.sizes.max(initial=0))

    def row_length(self, on_gpu: bool) -> int:
        # A few very long ones get rows of their own, and must not make every row need their memory.
        usual = int(np.quantile(self.rows.sizes, 0.9)) if len(self.rows) else 0
        return max(usual, BUSY_ROW["cuda" if on_gpu else "cpu"])


def plan_demonstrations(config: Config, source: ModelSource, for_training: bool) -> tuple[Config, DemonstrationFeed]:
    """Returns the config with what the data has settled, and the data. Every rank must call this."""
    settings = config.supervised
    context = source.config.max_position_embeddings
    if (settings.max_seq_length or 0) > context:
        if "max_seq_length" not in config.defaults:
            raise InputError(
                f"max_seq_length is beyond the context of {source.name}, {context} tokens. Lower it, or go beyond "
                "that with max_position_embeddings."
            )
        config = config.with_values(max_seq_length=context)
    parts, eval_parts = read_sources(config.data, settings)
    config, encoder = _with_encoder(config, source, parts + eval_parts)

    def tokenised(own: list[DemonstrationRows]) -> DemonstrationSet:
        rows = DemonstrationSet(own, encoder, config.supervised, context)
        if rows.largest_token >= source.config.vocab_size:
            raise InputError(
                f"The data has token {rows.largest_token}, but {source.name} has only {source.config.vocab_size}. "
                "Set tokenizer_name_or_path to the model's own tokenizer."
            )
        return rows

    rows = tokenised(parts if for_training else [])
    names = _distinct_names(eval_parts)
    held_out = {name: tokenised([part]) for name, part in names.items() if part.has_answers and for_training}
    config, tasks = _with_sampled_eval(config, source, eval_parts)
    if not (tasks or for_training):
        raise InputError("No eval row has a verifier, so there is nothing to sample. Training logs the held-out loss.")
    batch_size = settings.train_batch_size
    if settings.train_batch_tokens and len(rows):
        batch_size = max(1, round(settings.train_batch_tokens / rows.sizes.mean()))
    return config, DemonstrationFeed(rows, held_out, tasks, encoder, batch_size)


def _distinct_names(parts: list[DemonstrationRows]) -> dict[str, DemonstrationRows]:
    names = [part.name for part in parts]
    names = [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
    return dict(zip(distinct_short_names(names).values(), parts, strict=True))


def _with_encoder(
    config: Config, source: ModelSource, parts: list[DemonstrationRows]
) -> tuple[Config, DemonstrationEncoder]:
    """Builds the encoder. It writes tool calls in the form that an RL run with the same tools would choose."""
    encoder = PromptEncoder(source.tokenizer, config.data, source.processor)
    episodes = config.episodes
    traits = sum((part.count_traits() for part in parts), Counter[str]())
    schemas = []
    parser = episodes.tool_parser_type
    if episodes.tools and (planned := plan_episodes(episodes, Counter(), 0, encoder)):
        schemas = planned.catalogue.all_schemas
        parser = planned.settings.tool_parser_type
    elif traits[HAS_TOOLS] and not parser:
        parser = usual_parser(encoder, None if traits[NEEDS_NAMED_ARGUMENTS] else [])
        log.info("The rows' calls are written as tool_parser_type %s. Give a later RL run the same.", parser)
    elif not (traits[HAS_TOOLS] or episodes.is_used):
        config = config.without(episodes.without_effect(OF_WRITTEN_CALLS, "while no row has tools or calls"))
    chat = ChatFormat(encoder, parser or usual_parser(encoder, None), episodes.pass_tools_to_chat_template)
    sampling = make_sampling(config.rollout, source.stop_ids, encoder)
    made_of = encoder.fingerprint, parser, episodes.pass_tools_to_chat_template, schemas, chat.endings(sampling)
    return config, DemonstrationEncoder(chat, sampling, schemas, short_digest(repr(made_of)))


def _with_sampled_eval(
    config: Config, source: ModelSource, eval_parts: list[DemonstrationRows]
) -> tuple[Config, list[TaskPlan]]:
    """Plans the task that samples the eval rows which can be scored, if there are any."""
    scores_any_row = bool(config.reward.reward_fn or config.reward.reward_model_path or config.episodes.brings_prompts)
    sampled = []
    for part in eval_parts:
        if prompts := prompts_to_sample(part, config.reward, scores_any_row):
            sampled.append(prompts)
        elif not part.has_answers:
            part.drop_unusable()  # With neither answers to measure nor a verifier, this says what it lacks.
    if not sampled:
        return config.without(unused_without_sampling(config, "and no eval row that has a verifier")), []
    if config.episodes.is_used:
        config, task = plan_eval_task(config, source, sampled)
        return config, [task]
    # Plain answers have no use for the settings of calls, but the demonstrations do.
    of_calls = {name: getattr(config.episodes, name) for name in OF_WRITTEN_CALLS}
    plain = config.with_values(tool_parser_type=None, pass_tools_to_chat_template=True)
    plain, task = plan_eval_task(plain, source, sampled)
    return plain.with_values(**of_calls), [task]
