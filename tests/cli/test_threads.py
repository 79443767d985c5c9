import os
import subprocess
import sys

import pytest

COUNT_THREADS = """
from pathlib import Path
import jax
from rlhfjax.cli import main
main(["report", "no-such-run"])
jax.numpy.ones(2).sum().block_until_ready()
print(sum("XLAEigen" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
@pytest.mark.parametrize(("given", "expected"), [({}, max(16, os.cpu_count())), ({"PJRT_NPROC": "5"}, 5)])
def test_a_command_gives_cpu_devices_spare_threads_unless_the_user_chose_a_number(given, expected, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    environment |= given | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    assert (
        int(subprocess.check_output([sys.executable, "-c", COUNT_THREADS], env=environment, cwd=tmp_path)) == expected
    )
