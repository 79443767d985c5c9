"""Prints the table of docs/estimators.md."""

import rlhfjax as rl
from rlhfjax.testing import audit_kl_estimator

COLUMNS = ("bias", "variance", "minimum", "reward_gradient_bias", "loss_gradient_bias")


def table() -> str:
    rows = [["Estimator", *(f"`{name}`" for name in COLUMNS)], ["---"] * (1 + len(COLUMNS))]
    for name in ("k1", "k2", "k3", "abs", "exact"):
        audit = audit_kl_estimator(getattr(rl, f"kl_{name}"), on_logits=name == "exact")
        rows.append([name, *(f"{round(getattr(audit, column), 3) + 0:g}" for column in COLUMNS)])
    return f"The true KL is {audit.kl:.3f}.\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
