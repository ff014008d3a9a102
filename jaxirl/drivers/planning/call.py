"""The inputs of one call of `solve`, `evaluate` or `occupancy`, as they are matched, checked and batched."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from jaxirl.drivers import batches, padding
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.gathering import as_models
from jaxirl.drivers.planning import sharing
from jaxirl.errors import distribution, require
from jaxirl.inputs.arrays import Arranged, Matcher, arranged_policy
from jaxirl.inputs.mdp import in_one_order
from jaxirl.inputs.rewards import arranged_reward, depends_on_arrival, refuse_dropped
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.planning.timescale import DEADLINE, Timescale
from jaxirl.runtime.jobs import Indices, Job, Outputs
from jaxirl.runtime.options import Options, Runtime
from jaxirl.shapes import ByPair, ByState, HostArray, Numbers

_NEGLIGIBLE = 0.01  # of the weight that the discount leaves past a time limit
_BACKUPS = 20  # about what a discounted cell takes


def _padded(name: str, item: Batched, n_states: int) -> Batched:
    return Batched(item.dims, padding.padded(item.values, n_states, zeros=name == "start")) if item.cell_shape else item


class Call:
    def __init__(self, models: Any, options: Options) -> None:
        self.runtime, self.batch = Runtime.of(options), Batch()
        self.inputs: dict[str, Batched] = {}
        self.timescale = Timescale()
        self.listed = isinstance(models, list | tuple)
        self.mdps = in_one_order(as_models(models if self.listed else [models]))
        if self.listed:
            self.batch.add_axis("environment", len(self.mdps))
        self.distinct = list({id(mdp.dynamics): mdp for mdp in self.mdps}.values())
        self.matcher = self.mdps[0].matcher()
        self.covered: dict[str, Sequence[float]] = {}  # the steps that each environment's tables cover

    def _matchers(self) -> list[Matcher]:
        matchers = [mdp.matcher() for mdp in self.mdps]
        for matcher in matchers:
            matcher.labels = self.matcher.labels
        return matchers

    def _own(self, name: str) -> list[Arranged]:
        owned = [getattr(mdp, name) for mdp in self.mdps]
        require(all(item is not None for item in owned), f"give a {name}")
        return [Arranged(item, {}) for item in owned]

    def _add(self, name: str, tables: list[Arranged]) -> None:
        """One table for all environments, or one for each. Tables get the state axis last."""
        table = tables[0]
        steps = [each.cell_shape[0] if len(each.cell_shape) == 3 else math.inf for each in tables]
        self.covered[name] = steps * (len(self.mdps) // len(tables))
        if len(tables) > 1:
            table = self._stacked(tables)
        values = table.values.swapaxes(-1, -2) if len(table.cell_shape) > 1 else table.values
        self.inputs[name] = self.batch.add(table._replace(values=values))

    def _stacked(self, tables: list[Arranged]) -> Arranged:
        batch = dict(tables[0].batch)
        require(
            all(list(each.batch) == list(batch) for each in tables), "the environments' tables differ in dimensions"
        )
        values: list[Any] = [each.values for each in tables]
        if "environment" in batch:
            axis = list(batch).index("environment")
            self.batch.add_axis("environment", values[0].shape[axis], batch.pop("environment"))
            values = [each.take(at, axis) for at, each in enumerate(values)]
        shape = max((each.shape for each in values), key=lambda shape: (len(shape), shape))
        stacked = np.zeros((len(values), *shape))
        for place, each in zip(stacked, values, strict=True):
            if each.ndim == len(shape):
                place[tuple(map(slice, each.shape))] = each
            else:
                require(not batch, "the environments' tables differ in dimensions")
                place[:] = each if each.ndim == 2 else each[:, None]
        return Arranged(stacked, {"environment": None} | batch)

    def _in_environment(self, name: str, at: int) -> HostArray:
        """An input's cells for one environment, as `[S, A]` tables."""
        item = self.inputs[name]
        own = self.listed and "environment" in item.dims
        values = item.values[(slice(None),) * item.dims.index("environment") + (at,)] if own else item.values
        return values.swapaxes(-1, -2) if len(item.cell_shape) > 1 else values[..., None]

    def add_reward(self, reward: ByPair, order: str | None, final_value: ByState) -> None:
        if reward is None:
            require(order is None, "reward_order describes the reward argument; an MDP takes its own")
            tables = self._own("reward")
        elif self._one_each(reward):
            tables = [arranged_reward(*pair, order) for pair in zip(self._matchers(), reward, strict=True)]
        elif len(self.distinct) > 1 and depends_on_arrival(reward, order):
            tables = [arranged_reward(matcher, reward, order) for matcher in self._matchers()]
        else:
            tables = [arranged_reward(self._strictest(), reward, order)]
        self._add("reward", tables)
        finals = [mdp.final_value for mdp in self.mdps]
        if final_value is not None:
            self._add("final_value", [self.matcher.final_value(final_value)])
            return
        if any(final is not None for final in finals):
            zeros = np.zeros(self.matcher.dynamics.n_states)
            self._add("final_value", [Arranged(zeros if final is None else final, {}) for final in finals])
        for at, mdp in enumerate(self.mdps):
            if finals[at] is None and mdp.dynamics.ended is not None:
                refuse_dropped(mdp.dynamics, self.matcher.labels["state"], self._in_environment("reward", at))

    def _one_each(self, reward: ByPair) -> bool:
        """Whether this is a list with a reward for each environment, as opposed to the rows of one reward."""
        if not (self.listed and isinstance(reward, list | tuple) and len(reward) == len(self.mdps)):
            return False
        shapes, pairs = {np.shape(item) for item in reward}, self.matcher.dynamics.allowed.shape
        one = len(shapes) == 1 and (len(reward), *shapes.pop())[-2:] in (pairs, pairs[:1])
        return not one or any(hasattr(item, "index") and not isinstance(item, list | tuple) for item in reward)

    def _strictest(self) -> Matcher:
        """An input for all environments must cover every action that any of them allows."""
        if len(self.distinct) == 1:
            return self.matcher
        allowed = np.any([mdp.dynamics.allowed for mdp in self.distinct], axis=0)
        terminal = np.all([mdp.dynamics.terminal for mdp in self.distinct], axis=0)
        matcher = self._matchers()[0]
        matcher.dynamics = Dynamics(matcher.dynamics.storage, (), terminal, allowed.T)
        return matcher

    def add_start(self, start: ByState) -> None:
        tables = self._own("start") if start is None else [self.matcher.by_state("start", start)]
        self._add("start", [table._replace(values=distribution("start", table.values)) for table in tables])

    def add_policy(self, policy: ByPair, discount: Numbers, horizon: Numbers) -> None:
        self._add("policy", [arranged_policy(self._strictest(), policy)])
        self.add_timescales(discount, horizon)
        for at, mdp in enumerate(self.mdps):
            dynamics, taken = mdp.dynamics, self._in_environment("policy", at)
            if dynamics.permitted is not None:
                require(not taken[..., ~dynamics.allowed].any(), "the policy takes an action that is not allowed")
            if "reward" in self.inputs:
                self._refuse_forbidden(at, taken)
            if not self.timescale.steps and self.inputs["discount"].values.min() == 1:
                earning = None
                if "reward" in self.inputs:
                    rewards = self._in_environment("reward", at)
                    earning = (rewards != 0).reshape(-1, *rewards.shape[-2:]).any(0)
                for table in taken.reshape(-1, *taken.shape[-2:]):
                    batches.require_endings(mdp, table > 0, earning)

    def _refuse_forbidden(self, at: int, taken: HostArray) -> None:
        rewards = self._in_environment("reward", at)
        if rewards.min() == -np.inf:
            always = (rewards == -np.inf).reshape(-1, *rewards.shape[-2:]).all(0)  # otherwise a cell is not-finite
            require(not (taken * always).any(), "the policy takes an action that is not allowed: its reward is -inf")

    def add_timescales(self, discount: Numbers, horizon: Numbers) -> None:
        limits = [mdp.horizon for mdp in self.mdps]
        unasked = horizon is None
        if discount is None and unasked and any(limits):
            require(all(limits), "only some of the MDPs have a horizon; give a discount, a horizon, or both")
            horizon = limits[0] if len(set(limits)) == 1 else xr.DataArray(limits, dims="environment")
        elif np.ndim(horizon) == 0 and horizon == math.inf:
            horizon = None
        self.inputs |= batches.timescales(self.batch, discount, horizon)
        self.timescale = batches.static_timescale(self.inputs, DEADLINE)
        discounts, horizons = self.inputs["discount"], self.inputs.get("horizon")
        if (
            horizons is None
            and unasked
            and any(limits)
            and discounts.values.max() ** (limit := min(filter(None, limits))) > _NEGLIGIBLE
        ):
            warnings.warn(
                f"the MDP's episodes stop after {limit} steps, and these results are for episodes with no such limit."
                f" Pass horizon={limit} to keep it, or horizon=math.inf to drop it",
                stacklevel=3,
            )
        by_environment = horizons is not None and self.listed and "environment" in horizons.dims
        longest = [
            int(self._in_environment("horizon", at).max()) if by_environment else self.timescale.steps
            for at in range(len(self.mdps))
        ]
        for mdp, steps in {(id(m.dynamics), n): (m, n) for m, n in zip(self.mdps, longest, strict=True)}.values():
            batches.check_timescales(mdp, discounts, steps)
        for name, each in self.covered.items():
            for covered, steps in zip(each, longest, strict=True):
                require(
                    steps or covered == math.inf,
                    f"a {name} with three axes is read as [steps, S, A], and so needs a horizon"
                    + ". If it depends on the next state, give its reward_order" * (name == "reward"),
                )
                require(covered >= (steps or 0), f"the {name} covers {covered} steps, not {steps}")

    def run(self, kernel: Any, *settings: Any, keeps_policy: bool = False, shares: bool = True) -> Outputs:
        first, steps = self.mdps[0].dynamics, self.timescale.steps or 1
        table_bytes = 8 * first.n_states * (first.n_actions + 1)
        require_memory("the result", self.batch.size * table_bytes * (steps if keeps_policy else 1))
        stationary = all(mdp.dynamics.n_steps is None for mdp in self.distinct)
        stationary &= all(len(item.cell_shape) < 3 for item in self.inputs.values())

        def compute(batch: Batch, inputs: dict[str, Batched]) -> Outputs:
            backups = batch.size * (self.timescale.steps or _BACKUPS)
            dynamics = padding.for_batch([mdp.dynamics for mdp in self.mdps], backups)
            inputs = {name: _padded(name, item, dynamics[0].n_states) for name, item in inputs.items()}
            job = self._job(kernel, [(each, *settings) for each in dynamics], batch, inputs)
            job.together = sharing.together(job, batch, inputs, self.timescale) if shares else None
            return sharing.run_to_the_end(job, self.runtime)

        backward = stationary and "reward" in self.inputs
        return (backward and sharing.all_horizons(compute, self.batch, self.inputs)) or compute(self.batch, self.inputs)

    def _job(self, kernel: Any, shared: list[Any], batch: Batch, inputs: dict[str, Batched]) -> Job:
        first, steps, n_states = self.mdps[0].dynamics, self.timescale.steps, shared[0][0].n_states
        table_bytes = 8 * n_states * (first.n_actions + 1) * (steps or 1)
        io_bytes = table_bytes + sum(8 * math.prod(item.cell_shape) for item in inputs.values())
        work_bytes = 12 * shared[0][0].layout.entries // first.n_actions + 6 * table_bytes

        def cost(indices: Indices) -> Any:
            return batch.take({"discount": inputs["discount"]}, indices)["discount"]

        cells = partial(batch.take, inputs)
        keep = None if n_states == first.n_states else partial(padding.trimmed, first.n_states)
        return Job(kernel, shared, batch.size, cells, io_bytes, work_bytes, cost, 1 + 2**22 // io_bytes, keep)

    def dataset(self, kind: str, outputs: Outputs, settings: dict[str, Any]) -> xr.Dataset:
        coords = self.batch.coords | batches.scalar_coords(self.inputs)
        if "horizon" in self.inputs and self.inputs["horizon"].dims == ("environment",):
            coords["horizon"] = ("environment", self.inputs["horizon"].values)
        return batches.dataset(kind, self.batch.variables(outputs), coords, self.mdps[0], settings, self.runtime)
