"""How an environment's form is told from its methods."""

import asyncio

import pytest

from open_rl.environments import Step
from open_rl.environments.results import ToolResult
from open_rl.environments.schemas import _cast
from open_rl.environments.user_code import SOLE, EpisodeRecipe, UserCode, _traits_of


class RecipeStep: ...


class Maze:
    def reset(self, **row): ...

    def step(self, direction: str) -> str: ...

    def close(self) -> str: ...

    def recipe(self) -> list[RecipeStep]: ...


class Rewarding(Maze):
    def finish(self) -> Step | str: ...


class OpensInReset:
    def reset(self, **row):
        self.file = open(__file__)  # noqa: SIM115

    def close(self):
        self.file.close()


def test_a_step_or_close_that_returns_text_is_a_tool_and_only_our_step_rewards():
    kind = _traits_of(Maze())
    assert [method.name for method in kind.methods] == ["close", "recipe", "step"]
    assert (kind.is_text, kind.rewards_steps, _traits_of(Rewarding()).rewards_steps) == (False, False, True)


def test_an_environment_may_open_its_resources_in_reset():
    assert asyncio.run(UserCode(EpisodeRecipe(factory=OpensInReset)).describe())


def test_verls_result_may_have_no_reward():
    assert ToolResult.of_tool(("text", None, {})) == ToolResult("text")


def test_whole_floats_and_the_items_of_lists_are_cast():
    assert repr(_cast(["1", 2.0], {"type": "array", "items": {"type": "integer"}})) == "[1, 2]"


def test_a_move_inside_thinking_is_not_played():
    pytest.importorskip("textarena")

    async def play(text):
        code = UserCode(EpisodeRecipe(factory="textarena:GuessTheNumber-v0"))
        await code.reset(SOLE, {"seed": 1}, {}, seed=0)
        return await code.step(text)

    def reply(text):
        return asyncio.run(play(text))

    assert reply("<think>maybe [1]? no</think>[20]") == reply("[20]") != reply("[1]")
