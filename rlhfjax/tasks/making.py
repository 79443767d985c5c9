"""Which task the flags ask for."""

from typing import Any

from rlhfjax.hub import Pretrained
from rlhfjax.parallel.devices import Devices
from rlhfjax.tasks.options import TaskOptions
from rlhfjax.tasks.task import Task


def make_task(options: TaskOptions, model: Pretrained[Any], devices: Devices) -> Task:
    if not options.agent:
        return Task(options, model, devices)
    from rlhfjax.tasks.agents.task import AgentTask  # it needs an extra

    return AgentTask(options, model, devices)
