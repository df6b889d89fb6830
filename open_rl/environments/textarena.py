"""TextArena's games for one player, as text environments."""

import zlib
from typing import Any

from open_rl.errors import InputError, first_line


class TextArena:
    """One game. The row's `seed` column picks it, or else the row's content, so a group always plays the same."""

    def __init__(self, game: str) -> None:
        try:
            import textarena
        except ImportError:
            raise InputError("A TextArena game needs that library. Install open-rl's textarena extra.") from None
        try:
            self._game = textarena.make(game)
            self._game.reset(num_players=1, seed=0)
        except (ValueError, AssertionError) as error:
            raise InputError(f"TextArena has no game {game} for one player: {first_line(error)}") from None
        # Its wrappers make each observation a whole prompt, for a model that has no conversation. Some also hide
        # what the game says to a bad move.
        self._bare_game = self._game
        while isinstance(self._bare_game, textarena.Wrapper):
            self._bare_game = self._bare_game.env

    def reset(self, **row: Any) -> str:
        seed = row.get("seed")
        # This seeds the global `random`, which is safe since an episode has its process to itself.
        self._game.reset(num_players=1, seed=zlib.crc32(repr(row).encode()) if seed is None else int(seed))
        return self._news()

    def step(self, text: str) -> tuple[str, float, bool]:
        is_done, _ = self._game.step(text)
        if not is_done:
            return self._news(), 0.0, False
        rewards, _ = self._game.close()
        return "", (rewards or {}).get(0, 0.0), True

    def _news(self) -> str:
        """Returns what the game has said since the last move."""
        from textarena import ObservationType

        _, messages = self._bare_game.get_observation()
        # The model's own move comes back too. A few games give its parts in another order.
        texts = [message[1] for message in messages if ObservationType.PLAYER_ACTION not in message]
        return "\n".join(f"[GAME] {text}" for text in texts or ["It is your move."]).strip()
