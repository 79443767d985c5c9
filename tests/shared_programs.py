"""Runs with the same algorithm, optimiser and architectures share their traced and compiled steps."""

import dataclasses

import jax
import pytest

from rlhfjax.core.sections import section

_algorithms, _samplers = {}, {}


def forget_programs():
    _algorithms.clear()
    _samplers.clear()
    jax.clear_caches()


def _program_key(job, s):
    from rlhfjax.recipes.loading import ModelOptions

    config = next(
        kind for kind in type(s).__mro__ if kind.__module__.startswith(("rlhfjax.algorithms", "rlhfjax.learning"))
    )
    networks = [(role, x.config.to_json_string(), x.eos_tokens, type(x.network)) for role, (x, _) in job.models.items()]
    schedule = s.optimizer_options, s.updates_per_step, (s.schedule != "constant" or s.warmup_ratio) and job.steps
    layout = s.mesh, s.debug, job.devices.count, job.devices.mesh and job.devices.mesh.devices
    return repr(
        (
            [getattr(s, field.name) for field in dataclasses.fields(config)],
            section(s, ModelOptions),
            vars(s).get("dynamic_sampling"),
            getattr(s, "correction", None),
            networks,
            schedule,
            layout,
        )
    )


@pytest.fixture(scope="session", autouse=True)
def shared_programs():
    from rlhfjax.runs.job import Job  # late, or the process that only starts the workers would import it all too
    from rlhfjax.sampling.programs import SlotPrograms

    make = Job.make_algorithm

    def make_once(job, s):
        make(job, s)
        job.algorithm = _algorithms.setdefault(_program_key(job, s), job.algorithm)

    def programs_once(functions, mesh):
        """One of our policies is known by its config."""
        config = getattr(functions.policy.for_decoding, "args", functions.policy)
        return _samplers.setdefault(
            (config, functions.policy.eos_tokens, functions.sampling, functions.top_tokens, mesh),
            SlotPrograms(functions, mesh),
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlhfjax.sampling.sampler.SlotPrograms", programs_once)
        patch.setattr(Job, "make_algorithm", make_once)
        yield make


@pytest.fixture
def own_programs(shared_programs, monkeypatch):
    """For a test that patches what is traced, or counts what is compiled."""
    from rlhfjax.sampling.programs import SlotPrograms

    monkeypatch.setattr("rlhfjax.runs.job.Job.make_algorithm", shared_programs)
    monkeypatch.setattr("rlhfjax.sampling.sampler.SlotPrograms", SlotPrograms)
