"""The device memory that a model's blocks take in each storage, beside their size in bfloat16.

python scripts/benchmark/weight_bytes.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import sys

import jax

from rlhfjax.hub import load_policy
from rlhfjax.models.lora import in_blocks


def main() -> None:
    in_bfloat16 = None
    for storage in ("float32", "int8", "nf4"):
        _, params = load_policy(sys.argv[1], storage=storage)
        arrays = jax.tree.leaves([module for name, module in params.items() if in_blocks((name,))])
        in_bfloat16 = in_bfloat16 or sum(2 * array.size for array in arrays)
        taken = sum(array.on_device_size_in_bytes() for array in arrays)
        print(json.dumps({"storage": storage, "mb": round(taken / 1e6, 1), "share": round(taken / in_bfloat16, 3)}))


if __name__ == "__main__":
    main()
