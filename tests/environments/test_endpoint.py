"""The agents' endpoint, as the official clients see it. The model's turns are given, and all else is real.

The clients check each reply against their own types, and what the template renders is the expected prompt.
"""

import asyncio
import contextlib
import functools
import json
import re
from types import SimpleNamespace

import anthropic
import openai
import pytest

from open_rl.algorithms.to_data import to_data
from open_rl.data.sections import without_thinking
from open_rl.engines.interface import make_completion
from open_rl.environments.endpoint.episode import AgentEpisode
from open_rl.environments.endpoint.server import Endpoint
from open_rl.environments.parsers import PARSERS, Call
from open_rl.environments.policy import Budget
from tests.environments.test_templates import ARGUMENTS, QUESTION, SHOW, Talk, results, with_calls, without_dates

FUNCTION = SHOW["function"]
OTHER = {"type": "function", "function": {**FUNCTION, "name": "other"}}
SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"colour": {"type": "string"}}}


class ChatAgent:
    """Keeps a conversation in one API's form, and hands back whatever it is given."""

    def __init__(self, url, key, streams):
        self.client = openai.AsyncOpenAI(base_url=url, api_key=key, _strict_response_validation=True)
        self.streams = streams
        self.history = [SYSTEM, QUESTION]

    async def ask(self, tools=(), choice=None, one_call=False, schema=None, **options):
        options |= {"model": "policy", "messages": self.history, "tools": list(tools)}
        if choice:
            options["tool_choice"] = (
                choice if choice == "required" else {"type": "function", "function": {"name": choice}}
            )
        if one_call:
            options["parallel_tool_calls"] = False
        if schema:
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        if self.streams:
            async with self.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
                await stream.until_done()
                reply = stream.current_completion_snapshot
        else:
            reply = await self.client.chat.completions.create(**options)
        message = reply.choices[0].message
        self.history.append(message.model_dump())
        return SimpleNamespace(
            thinking=getattr(message, "reasoning_content", ""),
            text=message.content or "",
            calls={call.id: json.loads(call.function.arguments) for call in message.tool_calls or []},
            is_cut=reply.choices[0].finish_reason == "length",
            tokens=(reply.usage.prompt_tokens, reply.usage.completion_tokens),
        )

    def answer(self, by_id):
        self.history += [{"role": "tool", "tool_call_id": own, "content": text} for own, text in by_id]


class ResponsesAgent(ChatAgent):
    def __init__(self, *given):
        super().__init__(*given)
        self.history = [QUESTION]

    def request(self, tools):
        flat = [{"type": "function", "strict": None, **tool["function"]} for tool in tools]
        return {"model": "policy", "instructions": SYSTEM["content"], "input": self.history, "tools": flat}

    async def count(self, tools):
        return (await self.client.responses.input_tokens.count(**self.request(tools))).input_tokens

    async def ask(self, tools=(), choice=None, one_call=False, schema=None, max_tokens=None):
        options = self.request(tools) | {"parallel_tool_calls": not one_call, "max_output_tokens": max_tokens}
        if choice:
            options["tool_choice"] = choice if choice == "required" else {"type": "function", "name": choice}
        if schema:
            options["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
        if self.streams:
            events = [event async for event in await self.client.responses.create(**options, stream=True)]
            reply = events[-1].response
            assert [event.item for event in events if event.type == "response.output_item.done"] == reply.output
            assert (
                "".join(each.delta for each in events if each.type.endswith("output_text.delta")) == reply.output_text
            )
        else:
            reply = await self.client.responses.create(**options)
        self.history += [item.model_dump() for item in reply.output]
        return SimpleNamespace(
            thinking="".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            text=reply.output_text,
            calls={item.call_id: json.loads(item.arguments) for item in reply.output if item.type == "function_call"},
            is_cut=reply.status == "incomplete",
            tokens=(reply.usage.input_tokens, reply.usage.output_tokens),
        )

    def answer(self, by_id):
        self.history += [{"type": "function_call_output", "call_id": own, "output": text} for own, text in by_id]


class MessagesAgent:
    def __init__(self, url, key, streams):
        self.client = anthropic.AsyncAnthropic(base_url=url, api_key=key, _strict_response_validation=True)
        self.streams = streams
        self.history = [QUESTION]

    def request(self, tools):
        functions = [tool["function"] for tool in tools]
        own = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]
        return {"model": "policy", "system": SYSTEM["content"], "messages": self.history, "tools": own}

    async def count(self, tools):
        return (await self.client.messages.count_tokens(**self.request(tools))).input_tokens

    async def ask(self, tools=(), choice=None, one_call=False, schema=None, max_tokens=1000, **options):
        choices = {None: {"type": "auto"}, "required": {"type": "any"}}
        tool_choice = choices.get(choice, {"type": "tool", "name": choice}) | {"disable_parallel_tool_use": one_call}
        options |= self.request(tools) | {"max_tokens": max_tokens, "tool_choice": tool_choice}
        if schema:
            options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if self.streams:
            async with self.client.messages.stream(**options) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await self.client.messages.create(**options)
        self.history.append({"role": "assistant", "content": reply.content})
        self.last = reply
        return SimpleNamespace(
            thinking="".join(block.thinking for block in reply.content if block.type == "thinking" and block.signature),
            text="".join(block.text for block in reply.content if block.type == "text"),
            calls={block.id: block.input for block in reply.content if block.type == "tool_use"},
            is_cut=reply.stop_reason == "max_tokens",
            tokens=(reply.usage.input_tokens, reply.usage.output_tokens),
        )

    def answer(self, by_id):
        blocks = [{"type": "tool_result", "tool_use_id": own, "content": text} for own, text in by_id]
        self.history.append({"role": "user", "content": blocks})


AGENTS = [ChatAgent, ResponsesAgent, MessagesAgent]


class Scripted(Talk):
    """Says the texts of `script` in turn. Like an engine, it stops at a stop string and at the limit."""

    async def _draw(self, prompt, sampling, seed):
        text = self.script.pop(0)
        stop = next((stop for stop in sampling.stop_strings if stop in text), None)
        tokens = self.tokenizer.encode(text.partition(stop)[0] + stop if stop else text + self.end)
        self.turns.append(SimpleNamespace(prompt=self.tokenizer.decode(prompt), tokens=[*prompt], sampled=tokens))
        reason = "length" if len(tokens) > sampling.max_tokens else "stop"
        tokens = tokens[: sampling.max_tokens]
        return make_completion(tokens, [-1.0] * len(tokens), reason, sampling, self.tokenizer)

    @contextlib.asynccontextmanager
    async def agent(self, kind, *script, streams=False):
        self.script = list(script)
        async with Endpoint().serving(AgentEpisode(self.policy)) as (url, key):
            agent = kind(url, key, streams)
            async with agent.client:
                yield agent

    def trained_text(self):
        """Returns the targets of each datum."""
        return [self.tokenizer.decode(datum.targets) for datum in to_data(self.policy.finish(0).turns)]


def in_a_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


def turn_of(talk, before, message, tools):
    """Returns what the model writes for this message, if it writes as its template does."""
    whole = talk.served([*before, message], tools, add_generation_prompt=False)
    return whole.removeprefix(talk.served(before, tools)).rstrip().removesuffix(talk.end)


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize(
    ("template", "streams"), [("qwen3", False), ("qwen3_5_think", True), ("mistral_medium_3_5", True)]
)
@in_a_loop
async def test_thinking_and_calls_that_are_handed_back_give_the_templates_prompts_without_a_fork(
    kind, template, streams
):
    talk = Scripted(template)
    last = {"role": "assistant", "content": "Done.", "reasoning_content": "Thought 2."}
    turns = [
        with_calls(ARGUMENTS[:2], "Thought 0.") | {"content": "Wait."},
        with_calls(ARGUMENTS[2:], "Thought 1."),
        last,
    ]
    expected = [SYSTEM, QUESTION]
    async with talk.agent(kind, streams=streams) as agent:
        for number, message in enumerate(turns):
            talk.script.append(turn_of(talk, expected, message, [SHOW]))
            counted = await agent.count([SHOW]) if kind is not ChatAgent else None
            reply = await agent.ask([SHOW])
            assert talk.turns[-1].prompt == talk.served(expected, [SHOW])
            assert (reply.thinking, reply.text) == (message["reasoning_content"], message["content"])
            assert [*reply.calls.values()] == [call["function"]["arguments"] for call in message.get("tool_calls", [])]
            assert reply.tokens == (len(talk.turns[-1].tokens), len(talk.turns[-1].sampled))
            assert counted in (None, reply.tokens[0])
            texts = [f"Result {number}.{index}" for index in range(len(reply.calls))]
            agent.answer(reversed([*zip(reply.calls, texts, strict=True)]))
            expected += [message, *results(*texts)]
    assert len(talk.trained_text()) == 1


@pytest.mark.parametrize("kind", AGENTS)
@in_a_loop
async def test_a_turn_that_was_cut_off_says_so_and_its_thinking_is_no_answer(kind):
    talk = Scripted("qwen3")
    call = PARSERS["vllm_hermes"].write(Call("show", {}))
    async with talk.agent(kind, "<think>It is 42, or else", call + call, streams=True) as agent:
        reply = await agent.ask(max_tokens=9)
        assert (reply.is_cut, reply.thinking, reply.text) == (True, "It is 42", "")
        agent.history.append(QUESTION)
        reply = await agent.ask([SHOW], max_tokens=len(call) + 5)
        assert reply.is_cut and len(reply.calls) == 1


@in_a_loop
async def test_thinking_stays_in_the_text_under_a_template_that_knows_none():
    async with Scripted("qwen2_5").agent(ChatAgent, "<think>Hm.</think>So.") as agent:
        assert (await agent.ask()).text == "<think>Hm.</think>So."


@pytest.mark.parametrize("template", ["qwen3", "olmo3_think"])
@in_a_loop
async def test_an_agent_that_drops_the_thinking_gets_a_prompt_without_it_as_from_a_server(template):
    talk = Scripted(template)
    call = talk.chat.parser.write(Call("show", {"text": "<|im_end|>"}))
    escaped = call.replace("|", r"\u007c")
    async with talk.agent(ChatAgent, f"<think>Secret.</think>{escaped}", "So.") as agent:
        reply = await agent.ask([SHOW])
        agent.history[-1] = {name: agent.history[-1][name] for name in ("role", "content", "tool_calls")}
        agent.answer(zip(reply.calls, ["Shown."], strict=True))
        await agent.ask([SHOW])
    first, second = talk.turns
    assert "Secret" not in second.prompt and call in second.prompt
    assert second.tokens.count(0) == first.tokens.count(0) + 2  # An argument cannot end a turn.


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize(
    ("template", "choice", "script"),
    [
        ("qwen2_5", "required", [' "show", "arguments": {"text": "7"}}\n</tool_call>']),
        ("qwen3", "show", ["\nHm.\n</think>", ' {"text": "7"}}\n</tool_call>']),
    ],
)
@in_a_loop
async def test_a_forced_call_is_made_after_the_thinking_and_only_what_was_sampled_is_trained(
    kind, template, choice, script
):
    talk = Scripted(template)
    talk.policy._budget = Budget(turns=2)
    async with talk.agent(kind, *script, "So.") as agent:
        reply = await agent.ask([SHOW, OTHER], choice)
        assert [*reply.calls.values()] == [{"text": "7"}] and not reply.text
        agent.answer(zip(reply.calls, ["Shown."], strict=True))
        await agent.ask([SHOW, OTHER])
    message = with_calls([{"text": "7"}], reply.thinking)
    assert reply.thinking == ("Hm." if template == "qwen3" else "")
    assert talk.turns[-1].prompt == talk.served([SYSTEM, QUESTION, message, *results("Shown.")], [SHOW, OTHER])
    assert talk.trained_text() == ["".join(script) + f"{talk.end}So.{talk.end}"]


@in_a_loop
async def test_a_reply_in_two_pieces_is_one_message_of_its_role():
    talk = Scripted("qwen3")
    async with talk.agent(ChatAgent, "Hm.</think>", "}", "So.") as agent:
        ask = functools.partial(agent.client.chat.completions.create, messages=[QUESTION])
        await ask(model="writer", response_format={"type": "json_object"})
        await ask(model="critic")
    record = talk.policy.record
    assert [message["sampled"] for message in record.messages] == ["<think>Hm.</think>\n\n{}", "So."]
    assert (record.turn_roles, record.roles_of_messages()) == (["writer", "writer", "critic"], ["writer", "critic"])


@pytest.mark.parametrize("choice", ["required", "show"])
@pytest.mark.parametrize(
    "template", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "llama3_2", "olmo3_instruct", "mistral_medium_3_5"]
)
@in_a_loop
async def test_what_is_forced_is_how_the_template_itself_begins_a_call(template, choice):
    talk = Scripted(template)
    thinks = template == "qwen3_5_think"
    start = [SYSTEM, QUESTION]
    turn = turn_of(talk, start, with_calls([{"text": "7"}], "Hm." * thinks), [SHOW, OTHER])
    async with talk.agent(ChatAgent, *["Hm.\n</think>"] * thinks, "") as agent:
        await agent.ask([SHOW, OTHER], choice)
    forced = without_dates(talk.turns[-1].prompt).removeprefix(without_dates(talk.served(start, [SHOW, OTHER])))
    assert turn.startswith(forced) and ("show" in forced) == (choice == "show")
    assert talk.chat.parser.example[:5] in forced

    needs_text = {"function": {**FUNCTION, "parameters": {**FUNCTION["parameters"], "required": ["text"]}}}
    start = talk.chat.start_of_a_call(needs_text)
    assert turn.partition(start)[2].startswith((' "7"', '="7"', "7\n"))


@pytest.mark.parametrize("kind", AGENTS)
@in_a_loop
async def test_without_parallel_calls_the_agent_and_later_prompts_get_only_the_first(kind):
    talk = Scripted("qwen3")
    start = [SYSTEM, QUESTION]
    async with talk.agent(kind, turn_of(talk, start, with_calls(ARGUMENTS[:2], "Hm."), [SHOW]), "So.") as agent:
        reply = await agent.ask([SHOW], one_call=True)
        assert [*reply.calls.values()] == ARGUMENTS[:1]
        agent.answer(zip(reply.calls, ["Shown."], strict=True))
        await agent.ask([SHOW], one_call=True)
    assert talk.turns[1].prompt == talk.served([*start, with_calls(ARGUMENTS[:1], "Hm."), *results("Shown.")], [SHOW])


@pytest.mark.parametrize("kind", AGENTS)
@in_a_loop
async def test_a_json_answer_is_shown_its_schema_and_is_begun_for_the_model_unless_it_may_call(kind):
    talk = Scripted("qwen3_5_think")
    async with talk.agent(kind, "Hm.\n</think>", '"colour": "red"}') as agent:
        reply = await agent.ask(schema=SCHEMA)
    assert (reply.thinking, json.loads(reply.text)) == ("Hm.", {"colour": "red"})
    assert json.dumps(SCHEMA) in talk.turns[0].prompt.partition("user\n")[0]
    assert talk.trained_text() == [f'Hm.\n</think>"colour": "red"}}{talk.end}']
    assert without_thinking(talk.policy.finish(0).last_reply).strip() == reply.text

    talk = Scripted("qwen2_5")
    async with talk.agent(kind, "So.", ' "red"}') as agent:
        await agent.ask([SHOW], schema=SCHEMA)
        agent.history.append(QUESTION)
        assert (await agent.ask(schema=SCHEMA | {"required": ["colour"]})).text == '{"colour": "red"}'
    assert talk.turns[0].prompt.endswith("assistant\n") and json.dumps(SCHEMA) in talk.turns[0].prompt


@in_a_loop
async def test_anthropics_prefill_stop_sequences_and_switch_for_thinking():
    talk = Scripted("qwen3")
    async with talk.agent(MessagesAgent, " red. END More", "So.") as agent:
        agent.history.append({"role": "assistant", "content": "It is"})
        assert (await agent.ask(stop_sequences=["END"])).text == " red. "
        assert (agent.last.stop_reason, agent.last.stop_sequence) == ("stop_sequence", "END")
        agent.history.append(QUESTION)
        assert (await agent.ask(thinking={"type": "disabled"})).text == "So."
    render = functools.partial(talk.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    assert talk.turns[0].prompt == render([SYSTEM, QUESTION], enable_thinking=False) + "It is"
    assert "It is red. " in talk.turns[1].prompt and talk.turns[1].prompt.endswith("<think>\n\n</think>\n\n")
    assert talk.trained_text() == [" red. END", f"So.{talk.end}"]


@in_a_loop
async def test_a_stop_string_is_in_no_later_prompt_and_is_not_looked_for_in_forced_text():
    talk = Scripted("qwen2_5")
    async with talk.agent(MessagesAgent, "Look.\nSeen: a cat", '\n{"a": 1}\n``` More') as agent:
        assert (await agent.ask(stop_sequences=["Seen:"])).text == "Look.\n"
        agent.history += [QUESTION, {"role": "assistant", "content": "```json"}]
        assert (await agent.ask(stop_sequences=["```"])).text == '\n{"a": 1}\n'
    as_the_agent_has_it = [SYSTEM, QUESTION, {"role": "assistant", "content": "Look.\n"}, QUESTION]
    assert talk.turns[1].prompt == talk.served(as_the_agent_has_it) + "```json"
    assert talk.trained_text() == ["Look.\nSeen:", '\n{"a": 1}\n```']


# Like SmolLM3's, it shows thinking as any other text, and only its switch tells that the model thinks.
WITH_A_SWITCH = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
    "{{ '<think>\n\n</think>\n' if enable_thinking is false }}{% endif %}"
)


@in_a_loop
async def test_only_a_model_whose_thinking_has_a_switch_is_taken_to_think_unasked():
    talk = Scripted(WITH_A_SWITCH)
    async with talk.agent(MessagesAgent, "So.", "Hm.</think>", "}") as agent:
        await agent.ask(thinking={"type": "disabled"})
        agent.history.append(QUESTION)
        reply = await agent.ask(schema=SCHEMA)
    assert talk.turns[0].prompt.endswith("assistant\n<think>\n\n</think>\n")
    assert (reply.thinking, reply.text) == ("Hm.", "{}")

    # This one writes empty thinking into the last answer, as Qwen3's does, but its model never thinks.
    talk = Scripted("qwen3_instruct_2507_v2")
    async with talk.agent(ChatAgent, " {}}\n</tool_call>") as agent:
        assert (await agent.ask([SHOW], "show")).calls
    assert "<think>" not in talk.turns[0].prompt


@in_a_loop
async def test_a_response_can_be_gone_on_from_by_its_id_with_new_instructions():
    talk = Scripted("qwen3")
    message = with_calls(ARGUMENTS[:1], "Hm.")
    async with talk.agent(ResponsesAgent, turn_of(talk, [SYSTEM, QUESTION], message, [SHOW]), "So.") as agent:
        first = await agent.client.responses.create(**agent.request([SHOW]) | {"input": QUESTION["content"]})
        agent.history = []
        agent.answer([(first.output[-1].call_id, "Shown.")])
        await agent.client.responses.create(**agent.request([SHOW]), previous_response_id=first.id)
    assert talk.turns[1].prompt == talk.served([SYSTEM, QUESTION, message, *results("Shown.")], [SHOW])
    assert first.usage.output_tokens_details.reasoning_tokens == len(talk.tokenizer.encode("<think>\nHm.\n</think>"))
    assert not talk.has_forked()


@pytest.mark.parametrize(("max_tokens", "most_at_once"), [(100, 3), (9000, 2), (None, 1)])
@in_a_loop
async def test_requests_are_sampled_at_once_as_far_as_the_budget_allows_and_keep_their_own_tokens(
    max_tokens, most_at_once
):
    talk = Scripted("qwen3")  # Its response_length is 20,000.
    under_way = []
    counts = []
    is_full = asyncio.Event()

    async def draw(prompt, sampling, seed):
        name = re.search(r"I am (\w+)", talk.tokenizer.decode(prompt))[1]
        under_way.append(name)
        counts.append(len(under_way))
        if len(under_way) == most_at_once:
            is_full.set()
        await asyncio.wait_for(is_full.wait(), 60)
        await asyncio.sleep(0.02 * len(name))  # They end in another order than they began.
        under_way.remove(name)
        # Letter by letter, which is not how the tokenizer would.
        tokens = [*(talk.tokenizer.encode(letter)[0] for letter in f"ab {name}"), 0]
        return make_completion(tokens, [-1.0] * len(tokens), "stop", sampling, talk.tokenizer)

    async def consult(name):
        messages = [{"role": "user", "content": f"I am {name}"}]
        for _ in range(2):
            reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=max_tokens)
            assert reply.choices[0].message.content == f"ab {name}"
            messages += [reply.choices[0].message, QUESTION]

    talk.policy._draw = draw
    names = ["Cyril", "Bo", "Ada"]
    async with (
        Endpoint().serving(AgentEpisode(talk.policy, turns_may_overlap=True)) as (url, key),
        openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client,
    ):
        await asyncio.gather(*map(consult, names))
    assert max(counts) == most_at_once
    turns = talk.policy.finish(0).turns
    for name in names:
        first, second = (turn for turn in turns if turn.completion.text == f"ab {name}")
        assert second.extends(first)


PICTURE = {"role": "user", "content": [{"type": "image", "source": {}}]}


@in_a_loop
async def test_what_cannot_be_served_is_refused_with_its_place_and_samples_nothing():
    talk = Scripted("qwen3")
    cases = [
        ("/chat/completions", {"tool_choice": "required"}, "there are no tools"),
        ("/chat/completions", {"tools": [SHOW], "tool_choice": OTHER}, "names other"),
        ("/chat/completions", {"response_format": {"type": "yaml"}}, r"response_format\.type"),
        ("/responses", {"input": "Why?", "tools": [{"type": "web_search"}]}, r"tools\.0\.type.*'function'"),
        ("/responses", {"input": [PICTURE]}, r"input\.0\.content\.0: Input tag 'image'"),
        ("/responses", {"input": "Why?", "previous_response_id": "resp_1"}, "names no reply"),
        ("/responses", {"input": "Why?", "conversation": "one"}, "conversation is not supported"),
        ("/messages", {"messages": [PICTURE]}, r"messages\.0\.content\.0"),
        ("/messages", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "names no reply"),
        ("/chat/completions", {"messages": [SYSTEM, *results("A")]}, "begins with a tool's result"),
        ("/chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, "Give the run the setting"),
        ("/messages", {"top_k": 5}, "top_k is not supported"),
        ("/messages", {"messages": [QUESTION, {"role": "assistant", "content": "<|im_end|>"}]}, "special token"),
        ("/messages/count_tokens", {"messages": []}, "at least 1"),
    ]
    async with talk.agent(ChatAgent) as agent:
        for path, fields, message in cases:
            with pytest.raises(openai.BadRequestError, match=message):
                await agent.client.post(path, cast_to=object, body={"messages": [QUESTION], **fields})
        with pytest.raises(openai.BadRequestError, match="must be a JSON object"):
            await agent.client.post("/responses", cast_to=object, body=[1])
    async with talk.agent(MessagesAgent) as agent:
        with pytest.raises(anthropic.AuthenticationError, match="no running episode"):
            await agent.client.with_options(api_key="other").messages.count_tokens(**agent.request([]))
    assert not talk.turns


@pytest.mark.parametrize("name", [name for name, parser in PARSERS.items() if not parser.is_inline])
def test_a_call_that_is_written_is_read_back(name):
    talk = Talk("qwen2_5", name)
    call = Call("show", {"text": 'é "x"\ny', "tags": ["a"], "loud": True, "limit": None})
    assert talk.chat.read_calls(PARSERS[name].write(call), [SHOW]).calls == [call]
