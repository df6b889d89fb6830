"""Episodes with several roles."""

import random

import openai


class Nim:
    """The players take one or two stones in turn, and the last stone wins. A token's parity is the move."""

    async def play(self, prompt, policy):
        row = prompt.example.row
        chance = random.Random(policy.seed)
        seats = ["first", "second"]
        if row["opponent"] == "random":
            seats = chance.sample(["model", "random"], 2)
        stones = row["stones"]
        while stones > 0:
            if seats[0] == "random":
                stones -= chance.choice([1, 2])
            else:
                move = await policy.complete(policy.encode(str(stones)), max_tokens=1, role=seats[0])
                stones -= 1 + move.tokens[0] % 2
            seats.reverse()
        loser, winner = seats
        return policy.finish({"roles": {winner: 1, loser: -1}})


def _rewards(said):
    """They add up to 0, and the first role is far ahead, so a baseline that both shared would be plainly wrong."""
    lead = 5 + sum(map(ord, said["odd"])) % 3 - len(said["even"]) % 2
    return {"odd": lead, "even": -lead}


class Debate:
    """Each role has a conversation of its own, in which it is told what the other said. A judge is not trained."""

    async def play(self, prompt, policy):
        chats = {role: [{"role": "user", "content": f"You are {role}."}] for role in ("odd", "even")}
        said = {}
        for role in ["odd", "even", "odd", "even"][: 3 + policy.seed % 2]:
            reply = await policy.reply(chats[role], role=role)
            said[role] = reply["content"]
            chats[role] += [reply, {"role": "user", "content": "Go on."}]
        await policy.reply([{"role": "user", "content": "Who won?"}], role="judge")
        return policy.finish({"roles": {**_rewards(said), "judge": None}, "moves": len(policy.turns)})


async def debate(row, base_url, api_key):
    """The same as an agent, without a judge."""
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    chats = {role: [{"role": "user", "content": f"You are {role}. {row['question']}"}] for role in ("odd", "even")}
    said = {}
    for role in ["odd", "even", "odd"]:
        reply = await client.chat.completions.create(model=role, messages=chats[role])
        said[role] = reply.choices[0].message.content or ""
        chats[role] += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
    return {"roles": _rewards(said)}


class Scripted:
    """The row lists the roles of the turns, what each role is first told, and what the episode returns."""

    async def play(self, prompt, policy):
        row = prompt.example.row
        chats = {text: [{"role": "user", "content": text}] for text in row["openings"].values()}
        if not row.get("is_shared"):
            chats = {role: list(chats[text]) for role, text in row["openings"].items()}
        for role in row["order"]:
            chat = chats[row["openings"][role] if row.get("is_shared") else role]
            if reply := await policy.reply(chat, role=role):
                chat += [reply, {"role": "user", "content": "They said: ab"}]
        return policy.finish(row["result"])
