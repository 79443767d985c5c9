"""What to tell a user whom the Hugging Face hub refused. Its client's first line is only a request's number."""

import errno
import re

from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

from rlhfjax.errors import first_line

_LOG_IN = "set HF_TOKEN, or run `hf auth login`, on every host"


def hub_failure(error: BaseException, name: str) -> str:
    """The cause, and its remedy."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    if any(isinstance(x, GatedRepoError) for x in causes) or "is a gated dataset" in str(error):
        return f"It is gated. Accept its terms on its page at the hub, and then {_LOG_IN}."
    if any(isinstance(x, RepositoryNotFoundError) for x in causes) or "doesn't exist on the Hub" in str(error):
        return f"No public repository is called {name}. Check the spelling; for a private one, {_LOG_IN}."
    if any(getattr(x, "errno", None) == errno.ENOSPC or "No space left" in str(x) for x in causes):
        return "The disk of its cache is full. Set HF_HOME to a larger one, or name a copy in a bucket, as gs://."
    if found := re.search(r"(?:available configs|Available): \[(.*?)\]", str(error)):
        return f"Name one of its configurations with --subset: {found[1].replace(chr(39), '')}."
    if isinstance(error, LocalEntryNotFoundError):
        return f"The hub cannot be reached, and the cache has no copy: {first_line(causes[-1])}"
    return " ".join(str(error).split())[:400] or type(error).__name__
