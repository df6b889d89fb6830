"""An agent on the tool runner of Anthropic's SDK."""

from anthropic import Anthropic, beta_tool


@beta_tool
def price(fruit: str) -> str:
    """Looks up what a fruit costs."""
    return {"apple": "3 coins", "pear": "5 coins"}[fruit]


def run(row, base_url, api_key):
    runner = Anthropic(base_url=base_url, api_key=api_key).beta.messages.tool_runner(
        model="policy",
        max_tokens=2000,
        thinking={"type": "enabled", "budget_tokens": 1024},
        tools=[price],
        messages=[{"role": "user", "content": row["question"]}],
        max_iterations=4,
    )
    last = runner.until_done()
    return float(any(row["answer"] in block.text for block in last.content if block.type == "text"))
