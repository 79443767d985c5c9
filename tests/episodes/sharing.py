from rlhfjax.parallel.devices import Devices


def compile_once(monkeypatch):
    """Later runs of the test take the first one's programs, so they must have its settings."""

    def only_first(make):
        made = []

        def shared(*arguments, **keywords):
            if not made:
                made.append(make(*arguments, **keywords))
            return made[0]

        return shared

    for name in ("algorithm", "sampler"):
        monkeypatch.setattr(Devices, name, only_first(getattr(Devices, name)))
