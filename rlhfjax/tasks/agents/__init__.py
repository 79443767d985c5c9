"""Agents that own their loop. They call the model through OpenAI's chat completions, whose very tokens are trained."""

from importlib.util import find_spec

from rlhfjax.errors import require

require(
    all(map(find_spec, ("openai", "starlette", "uvicorn"))),
    'The endpoint needs openai, starlette and uvicorn. Install rlhfjax with its "agents" extra.',
)
