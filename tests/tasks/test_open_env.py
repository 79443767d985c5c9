"""`--environment openenv:MODULE:CLASS`, with scripted replies."""

import pytest

from rlhfjax.errors import UserError
from tests.tasks import openenv_games
from tests.tasks.scripted import scripted

GAMES = f"openenv:{openenv_games.__name__}"


def played(environment, replies, **options):
    """The first episode's opening and observations, and all the scores."""
    task, play = scripted(replies, environment=environment, max_new_tokens=512, **options)
    collected = play()
    observations = [message["content"] for message in collected.episodes[0].messages if message["role"] == "user"]
    return collected.episodes[0].source.content[-1]["content"], observations, task.scores(collected).values.tolist()


def test_a_reply_is_the_value_of_an_actions_only_field_and_rewards_add_up_until_it_is_done():
    replies = [["3", "many", "<think>More.</think><answer>7</answer>"], ["7"]]
    opening, observations, scores = played(f"{GAMES}:Guessing", replies, rows=[{"prompt": "It", "secret": 7}])
    assert (opening, scores) == ("It\n\nGuess.", [0.5, 0.75])
    assert observations[0] == "Higher."
    assert observations[1].startswith("Error: that is no valid action. number: Input should be a valid integer")


def test_the_episodes_of_a_row_start_alike_and_are_closed():
    rows = [{"prompt": "It", "level": 1}, {"prompt": "It", "level": 2}]
    closed = openenv_games.Guessing.closed
    closed.clear()
    for _ in range(2):
        played(f"{GAMES}:Guessing", [["-1"]] * 4, rows=rows, max_turns=1)
    assert sorted(closed.count(secret) for secret in {*closed} - {None}) == [4, 4]


def test_an_action_of_several_fields_is_json_and_its_schema_is_shown():
    replies = [['I go {"x": 1, "y": 2} now', '{"x": 1}', "North", '{"x": 3, "y": 3}']]
    opening, observations, scores = played(f"openenv:{openenv_games.__file__}:Walking", replies)
    assert opening.startswith('It\n\n{"x": 0, "y": 0}\n\nReply with one JSON object') and "metadata" not in opening
    faults = (f"Error: that is no valid action. {x}" for x in ("y: Field required.", "It holds no JSON object."))
    assert (observations, scores) == (['{"x": 1, "y": 2}', *faults], [4])


def test_an_mcp_environment_lists_its_tools_and_runs_them():
    replies = [['{"tool_name": "add", "arguments": {"a": 2, "b": 3}}', '{"tool_name": "divide"}', "5"]]
    opening, observations, _ = played(f"{GAMES}:Adding", replies, max_turns=3)
    assert '"name": "add"' in opening
    assert observations[0] == "5" and observations[1].startswith("Error:")


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("openenv:Guessing", "write openenv:MODULE:CLASS"),
        ("openenv:no_such_games:Guessing", "raised ModuleNotFoundError"),
        ("openenv:openenv.core:GenericEnvClient", "and not its client"),
        (f"{GAMES}:Lonely", "SUPPORTS_CONCURRENT_SESSIONS = True"),
        (f"{GAMES}:Vague", "Annotate step's `action`"),
    ],
)
def test_what_cannot_be_played_is_refused_with_the_remedy(environment, message):
    with pytest.raises(UserError, match=message):
        scripted([["1"]], environment=environment)
