"""From a step's order to its scored batch: sampling, scoring, and the further rounds of dynamic sampling."""

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.errors import UserError
from rlhfjax.learning.state import Frozen, OnlineState, sampling_weights
from rlhfjax.parallel.hosts import all_gather_hosts
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.rewards.responses import mean_where_scored
from rlhfjax.runs.in_flight import InFlight
from rlhfjax.runs.job import Record
from rlhfjax.runs.overlap import Order, Overlap
from rlhfjax.runs.scored_rows import Scored
from rlhfjax.sampling import Sampler
from rlhfjax.sampling.waiting import Steps
from rlhfjax.tasks.attempts import Collected
from rlhfjax.tasks.task import Task


class Orders:
    def __init__(
        self, settings: OnlineSettings, task: Task, sampler: Sampler, in_flight: InFlight, own: np.ndarray, steps: int
    ) -> None:
        """`own` are this host's places in a batch, and `steps` those of the whole run."""
        self._settings, self._task, self._sampler, self._own, self._steps = settings, task, sampler, own, steps
        self.in_flight, self.overlap = in_flight, Overlap(self._fill)
        self._by_step: dict[int, Order] = {}
        self._stops_for_failures = False

    def place(self, step: int, state: OnlineState, frozen: Frozen) -> Order:
        """Step n is sampled by the weights of step n - --max-staleness, or of the first step. Returns this step's."""
        weights = self._sampler.prepared(sampling_weights(state, frozen))
        if self._settings.samples_across_updates:  # which take over the memory of the trained weights
            trained = set(map(id, jax.tree.leaves(state.params)))
            weights = jax.tree.map(lambda x: jnp.copy(x) if id(x) in trained else x, weights)
        for later in range(step, step + self._settings.max_staleness + 1):
            if later not in self._by_step:
                self._by_step[later] = Order(later, step, weights)
                self.overlap.add(self._by_step[later])
        return self._by_step[step]

    def check_failures(self, order: Order) -> None:
        """Here, and not as scores come in, so that the clock does not decide at which step a run stops."""
        self._stops_for_failures = True
        for scores, collected in zip(order.scores, order.collected, strict=True):
            self._task.check_failures(scores, collected)
        self._stops_for_failures = False

    def release(self, step: int) -> None:
        """That step has been trained."""
        self.in_flight.release(step)
        del self._by_step[step]

    def saved(self) -> bytes:
        """For a checkpoint. If failures stop the run, those episodes are left to be played again."""
        self.overlap.finish_sampling()
        return self.in_flight.saved(with_failed=not self._stops_for_failures)

    def _fill(self, order: Order) -> Steps[tuple[Scored, Record] | None]:
        """Samples and scores a step's batch. With dynamic sampling, further rounds replace groups of equal scores."""
        s, rewards, counts, scored = self._settings, self._task.rewards, Record(), None

        def collect(round: int) -> Steps[Collected]:
            assert order.weights is not None
            order.phase = "sampling"
            return self.in_flight.collect(order.step, round, order.weights, order.version)

        for round in range(s.rollouts_per_step):
            order.collected.append(collected := (yield from collect(round)))
            if s.rollouts_per_step == 1:
                order.weights = None
                if order.step >= self._steps:  # it was sampled only so that a longer run can go on from the checkpoint
                    return None
            order.phase = "scoring"
            if not s.max_staleness:
                yield None  # the rewards will hold this thread
            try:
                scores = yield from self._task.scoring(collected, in_background=s.max_staleness > 0)
            except UserError:  # a resumed run may need the later rounds, and would not have these weights
                for later in range(round + 1, s.rollouts_per_step if s.max_staleness else 0):
                    yield from collect(later)
                raise
            order.scores.append(scores)
            found = Scored.of(collected, scores, self._own, rewards.answer_columns if rewards else (), s.loss_columns)
            if scored is None:
                truncated = rewards.truncated if rewards else 0
                counts |= {"reward_truncated": all_gather_hosts(np.array([truncated])).sum()}
                counts |= {"bucket": np.int32(found.width)}
            if s.rollouts_per_step > 1:
                counts = {"unfiltered_reward": mean_where_scored(scores.values)} | counts
                counts["sampling_rounds"] = np.int32(round + 1)
            scored = found if scored is None else scored.refilled(found, self._own, s.responses_per_prompt)
            if scored.has_signal(s.responses_per_prompt).all():
                break
        assert scored is not None
        return scored, counts
