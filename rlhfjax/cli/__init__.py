"""The `rlhfjax` command."""

import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version

import jax

from rlhfjax.cli.allocator import restart_with_tunables, tune_allocator
from rlhfjax.cli.threads import add_threads_for_cpu_devices
from rlhfjax.errors import UserError

COMMANDS = {
    "demo": "watch distilgpt2 learn to write positive reviews",
    "sft": "fine-tune on completions, conversations or plain text",
    "reward": "train a reward model on preference pairs",
    "ppo": "train a policy against a reward",
    "grpo": "train a policy against a reward, comparing responses in groups",
    "kto": "train a policy on completions labelled good or bad",
    "dpo": "train a policy on preference pairs",
    "eval": "evaluate models, runs or checkpoints on held-out data, and compare them",
    "generate": "sample from a model or a run",
    "serve": "serve a model or a run through OpenAI's chat completions",
    "export": "write any of a run's checkpoints as a model that transformers loads",
    "plan": "see whether a run fits TPUs or H100s and how long it takes, without them",
    "check": "see whether the fast paths are right on this machine, and how fast they are",
    "report": "write the report of a run, or of several overlaid",
}
USAGE = "usage: rlhfjax COMMAND [--help]\n\n" + "\n".join(f"  {name:10}{text}" for name, text in COMMANDS.items())


def start() -> int:
    """As the program of a process of its own."""
    restart_with_tunables()
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 2 for a user's mistake, and 130 after an interrupt."""
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(version("rlhfjax") if name == "--version" else USAGE)
        return 0
    if name not in COMMANDS:
        print(f"rlhfjax: there is no command {name!r}.\n\n{USAGE}", file=sys.stderr)
        return 2

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold what the locale cannot show
    # transformers reads this on import, and would otherwise warn that torch is missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for library in ("absl", "asyncio"):  # orbax logs a traceback for each array of a save that we report once
        logging.getLogger(library).setLevel(logging.CRITICAL)
    tune_allocator()
    add_threads_for_cpu_devices()
    from rlhfjax.cli.commands import run_command
    from rlhfjax.reports.console import complain

    try:
        return run_command(name, flags)
    except UserError as error:
        complain(f"rlhfjax: {error}")
        if isinstance(error.__cause__, OSError):  # and its abandoned writes would each complain at exit
            sys.unraisablehook = lambda _: None
        return 2
    except KeyboardInterrupt:
        remedy = (
            ""
            if name in ("eval", "generate", "export", "check", "serve")
            else " The same command resumes a run from its last checkpoint."
        )
        complain(f"rlhfjax: stopped.{remedy}")
        return 130
    except BrokenPipeError:  # as under `| head`; the flush at exit would fail once more
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        if jax.distributed.is_initialized():  # an orderly exit would wait for hosts that may be gone
            traceback.print_exc()
            complain("rlhfjax: this host has left the run. If another failed first, its output has the cause.")
            os._exit(1)
        raise
