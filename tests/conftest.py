import gc
import os
import shutil
from functools import cache, partial
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from rlhfjax.cli import allocator
from rlhfjax.cli.threads import add_threads_for_cpu_devices
from tests.shared_programs import forget_programs, own_programs, shared_programs  # noqa: F401

LONGEST_FIRST = (
    "runs",
    "agents",
    "tests",
    "cli",
    "tasks",
    "recipes",
    "algorithms",
    "models",
    "formats",
    "rewards",
    "core",
)
MOST_CACHED_BYTES = 2**30
MEMORY_MAPS = Path("/proc/self/maps")
MOST_MEMORY_MAPS = 45_000  # Linux allows 65,530, and XLA crashes at the next one

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
add_threads_for_cpu_devices()
jax.config.update("jax_disable_most_optimizations", True)  # tiny models spend their time compiling
jax.config.update("jax_traceback_in_locations_limit", 0)  # and lowering
if jax.__version_info__ < (0, 11):  # its older code generator compiles a third faster; an unknown flag would be fatal
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(200_000, 50, 1000)  # tracing makes many objects and few cycles
# A run compiles once and then returns that memory. Here the next test would fault it all in again.
allocator.tune_allocator()
jax.monitoring.unregister_event_duration_listener(allocator._release_after_compiling)


def with_room_for_frames(function):
    """CPython maps and unmaps a 16 kB chunk of its stack each time a call crosses into one, as tracing often does.

    A frame this large gets a chunk of its own, whose other half then holds all the frames above it.
    """
    return function()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**16)


def pytest_itemcollected(item):
    item.setup, item.runtest = partial(with_room_for_frames, item.setup), partial(with_room_for_frames, item.runtest)


@pytest.fixture(scope="module", autouse=True)
def collect_garbage_once():
    """What outlives a file is in JAX's caches, which no later collection needs to walk again."""
    gc.freeze()
    yield
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > MOST_MEMORY_MAPS:
        forget_programs()  # each of their kernels has maps of its own
        gc.unfreeze()
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The folders with long files go first, so that no worker is left alone with one at the end."""
    ranks = {folder: rank for rank, folder in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


def pytest_sessionstart(session):
    if hasattr(session.config, "cache") and "PYTEST_XDIST_WORKER" not in os.environ:
        kept = session.config.cache.mkdir("xla")
        if sum(file.stat().st_size for file in kept.iterdir()) > MOST_CACHED_BYTES:
            shutil.rmtree(kept)


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(pytestconfig, tmp_path_factory):
    """It lasts in .pytest_cache until `--cache-clear`; or with `-p no:cacheprovider`, for this session alone."""
    folder = pytestconfig.cache.mkdir("xla") if hasattr(pytestconfig, "cache") else tmp_path_factory.mktemp("xla")
    folder.chmod(0o700)  # it holds machine code
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small random GPT-2 with a tokenizer of its own."""
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """A function from a `model_type` to the folder of a small random one."""
    from tests.tiny import save_tiny_family

    return cache(lambda family: save_tiny_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session", autouse=True)
def real_charts():
    """Drawing takes a second a run, so only the report's own tests ask for it."""
    from rlhfjax.reports import charts

    draw, charts.charts = charts.charts, lambda runs: {}
    return draw


@pytest.fixture
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
