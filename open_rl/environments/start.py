"""Starts the environment that a task's settings describe."""

import logging
import os
from contextlib import ExitStack, closing

from open_rl.environments.agent import Agent
from open_rl.environments.conversation import Conversation
from open_rl.environments.interface import Environment, RunningEnvironment
from open_rl.environments.own_kind import OwnKind, load_kind
from open_rl.environments.plain import PlainAnswer
from open_rl.environments.plan import EpisodePlan
from open_rl.environments.policy import Budget
from open_rl.environments.renderers import Renderers
from open_rl.environments.settings import OPENENV, VERIFIERS
from open_rl.environments.tool_loop import ToolLoop
from open_rl.environments.toolbox import Toolbox
from open_rl.environments.verifiers_agent import VerifiersAgent
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)

_SMALLEST_POOL = 64
_VERIFIERS_EPISODES_PER_CORE = 4


def start_environment(
    plan: EpisodePlan | None,
    context: int,
    samples_under_way: int,
    copies_environments: bool,
    stack: ExitStack,
    samples_in_rounds: bool = True,
) -> RunningEnvironment:
    """Starts a task's environment, which `stack` ends. Close the producer first.

    `context` is the most tokens in a prompt and its turn, and `samples_under_way` the most that training asks for at
    one time. `copies_environments` says whether a reward function may ask for the user's environments.
    `samples_in_rounds` is for the embedded engine, with which a run repeats exactly.
    """
    if plan is None:
        return RunningEnvironment(PlainAnswer())
    settings = plan.settings
    pool_size = settings.pool_size or max(_SMALLEST_POOL, samples_under_way)
    budget = Budget(context, settings.per_turn_max_tokens, settings.max_steps)
    most_episodes: int | None = pool_size
    environment: Environment
    health = None
    if settings.environment_kind is not None:
        environment = OwnKind(load_kind(settings.environment_kind), settings.tool_timeout)
    elif settings.library == VERIFIERS:
        with Activity("Starting the environment", None):
            environment = VerifiersAgent(settings, samples_in_rounds, stack)
        # Each of its episodes starts processes, whose waiting for a core would count against tool_timeout.
        most_episodes = settings.pool_size or min(pool_size, _VERIFIERS_EPISODES_PER_CORE * (os.cpu_count() or 1))
    elif settings.agent_fn:
        environment = Agent(_start_toolbox(plan, pool_size, stack).workers, settings.tool_timeout, samples_in_rounds)
    else:
        toolbox = _start_toolbox(plan, pool_size, stack)
        environment = ToolLoop(plan, toolbox, copies_environments)
        health = toolbox.health
        most_episodes = min(pool_size, toolbox.workers.most_episodes or pool_size)
        if settings.library == OPENENV and most_episodes < min(pool_size, samples_under_way):
            log.info(
                "Only %d episodes are played at one time, since that is all that the OpenEnv servers take. For more, "
                "raise their max_concurrent_envs, or give several, as in openenv:URL,URL.",
                most_episodes,
            )
        budget = budget._replace(turns=None)  # Here `max_steps` counts calls.
        if not plan.catalogue.environments:
            most_episodes = None  # Only a call takes a place in the pool.
    renderers = stack.enter_context(closing(Renderers(plan.chat, samples_under_way)))
    conversation = Conversation(environment, renderers, budget)
    return RunningEnvironment(conversation, has_turns=True, most_episodes=most_episodes, health=health)


def _start_toolbox(plan: EpisodePlan, pool_size: int, stack: ExitStack) -> Toolbox:
    with Activity("Starting the tools", None):
        toolbox = stack.enter_context(closing(Toolbox(plan.settings, plan.games_in_data, pool_size)))
    toolbox.start_services()
    return toolbox
