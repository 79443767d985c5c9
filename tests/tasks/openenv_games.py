"""Environments on the real OpenEnv."""

import random
from typing import ClassVar

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    closed: ClassVar[list[int]] = []
    state = State()
    secret = None

    def reset(self, seed=None, episode_id=None, secret=None):
        self.secret = secret or random.Random(seed).randrange(10**6)
        return Hint(text="Guess.", metadata={"secret": self.secret})

    def step(self, action: Guess) -> Hint:
        is_right = action.number == self.secret
        return Hint(text="Higher." if action.number < self.secret else "Lower.", done=is_right, reward=is_right - 0.25)

    def close(self):
        self.closed.append(self.secret)


class Move(Action):
    x: int
    y: int


class Place(Observation):
    x: int = 0
    y: int = 0


class Walking(Environment[Move, Place, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, **options):
        return Place()

    def step(self, action):
        return Place(x=action.x, y=action.y, done=action.x == action.y, reward=action.x)


class Adding(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("adding")

        @server.tool
        def add(a: int, b: int) -> int:
            return a + b

        super().__init__(server)

    def reset(self, **options):
        return Observation()

    def _step_impl(self, action, **options):
        raise NotImplementedError


class Lonely(Guessing):
    SUPPORTS_CONCURRENT_SESSIONS = False


class Vague(Guessing):
    def step(self, action):
        raise NotImplementedError
