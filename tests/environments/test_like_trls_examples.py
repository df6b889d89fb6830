"""Environment classes with the habits of TRL's examples, and reward functions that name only `environments`."""

import asyncio
import contextlib
import socket
import socketserver
import threading

import pytest
from PIL import Image

from open_rl import InputError
from open_rl.data.columns import read_example
from open_rl.data.settings import DataSettings
from open_rl.rewards.scorer import EpisodeRewards, Scorer
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import RewardSettings
from tests.environments.test_conversations import hermes, results_of
from tests.support import wait_until


@contextlib.contextmanager
def adding_server():
    """Keeps a sum for each connection. Yields its port, and the list of its open sessions."""
    sessions = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            sessions.append(self)
            total = 0
            for line in self.rfile:
                total += int(line)
                self.wfile.write(b"%d\n" % total)
            sessions.remove(self)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_address[1], sessions
        server.shutdown()


class Client:
    """A thread of its own keeps it alive, as with OpenEnv's."""

    def __init__(self, port):
        self._file = socket.create_connection(("127.0.0.1", port)).makefile("rwb", buffering=0)
        threading.Thread(target=self._stay, daemon=True).start()

    def _stay(self):
        threading.Event().wait()

    def add(self, number):
        self._file.write(b"%d\n" % number)
        return int(self._file.readline())

    def close(self):
        self._file.close()


class Adder:
    _ports = None

    def __init__(self):
        self.port = next(type(self)._ports)
        self.client = Client(self.port)

    def reset(self, **row):
        return [{"type": "text", "text": f"At {self.port}."}]

    def add(self, number: int) -> list:
        """Adds to the sum.

        Args:
            number: What to add.
        """
        picture = [{"type": "image", "image": Image.new("RGB", (4, 4))}] if number < 0 else []
        return [*picture, {"type": "text", "text": str(self.client.add(number))}]

    @property
    def reward(self):
        return self.client.add(0)

    @property
    def never_read(self):
        raise KeyError


@pytest.mark.slow
def test_each_episode_has_a_server_to_itself_frees_it_and_is_rewarded_by_a_property(stage):
    async def play(*numbers):
        episodes = [asyncio.create_task(own.episode([hermes("add", number=each), "done"])) for each in numbers]
        example = read_example(own.row, "row", DataSettings())
        scores = await scorer.score(example, episodes)
        return [episode.result() for episode in episodes], [score.reward for score in scores]

    settings = RewardSettings(reward_fn=[lambda environments, **_: [each.reward for each in environments]])
    with (
        adding_server() as (first, first_sessions),
        adding_server() as (second, second_sessions),
        contextlib.closing(Scorer(settings, VerifierChoice(settings), None, True, EpisodeRewards(True))) as scorer,
    ):

        class OnTwoServers(Adder):
            _ports = iter([first, second])

        own = stage(environment_factory=OnTwoServers)
        assert own.most_episodes == 2
        for numbers in ((3, 4), (5, 6)):
            samples, rewards = asyncio.run(play(*numbers))
            assert rewards == list(numbers) and results_of(samples[0]) == [str(numbers[0])]
            assert {sample.interaction.opening for sample in samples} == {f"At {first}.", f"At {second}."}
            wait_until(lambda: not first_sessions and not second_sessions, seconds=20)
        with pytest.raises(InputError, match=r"picture.*ignore_images"):
            own.play(hermes("add", number=-1), "done")
