"""A LangGraph graph, on each of LangChain's clients."""

import langsmith
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

langsmith.configure(enabled=False)  # With LANGSMITH_TRACING set, it would send traces to LangSmith.


def price(fruit: str) -> str:
    """Looks up what a fruit costs."""
    return {"apple": "3 coins", "pear": "5 coins"}[fruit]


def play(model, row):
    with_tools = model.bind_tools([price])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [with_tools.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([price]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    state = graph.compile().invoke({"messages": [("user", row["question"])]})
    return float(row["answer"] in state["messages"][-1].text)


def run(row, base_url, api_key):
    return play(ChatOpenAI(model="policy", base_url=base_url, api_key=api_key), row)


def run_on_responses(row, base_url, api_key):
    options = {"use_responses_api": True, "streaming": True}
    return play(ChatOpenAI(model="policy", base_url=base_url, api_key=api_key, **options), row)


def run_on_messages(row, base_url, api_key):
    return play(ChatAnthropic(model="policy", base_url=base_url, api_key=api_key, streaming=True), row)
