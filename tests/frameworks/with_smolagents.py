"""smolagents' two agents. They send no traces unless they are instrumented."""

from smolagents import CodeAgent, LogLevel, OpenAIModel, ToolCallingAgent, tool


@tool
def price(fruit: str) -> str:
    """Looks up what a fruit costs.

    Args:
        fruit: Its name.
    """
    return {"apple": "3 coins", "pear": "5 coins"}[fruit]


def play(kind, row, base_url, api_key):
    model = OpenAIModel("policy", api_base=base_url, api_key=api_key)
    answer = kind([price], model, max_steps=3, verbosity_level=LogLevel.OFF).run(row["question"])
    return float(row["answer"] == str(answer))


def run(row, base_url, api_key):
    return play(ToolCallingAgent, row, base_url, api_key)


def run_code(row, base_url, api_key):
    return play(CodeAgent, row, base_url, api_key)
