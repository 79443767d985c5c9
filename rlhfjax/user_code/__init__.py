"""Functions of the user's own: importing them, telling whether they have changed, and keeping their secrets."""

from rlhfjax.user_code.digests import CODE_SUFFIX, alike_on_all_hosts, code_digest
from rlhfjax.user_code.importing import import_file, import_function

__all__ = ["CODE_SUFFIX", "alike_on_all_hosts", "code_digest", "import_file", "import_function"]
