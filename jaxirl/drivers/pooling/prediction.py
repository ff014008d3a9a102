"""`routes` and `flows`: where agents with goals go."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.drivers import batches
from jaxirl.drivers.fitting import reuse
from jaxirl.drivers.fitting.draws import draws_of
from jaxirl.drivers.gathering import as_model
from jaxirl.drivers.pooling.fitting import checked
from jaxirl.drivers.pooling.results import has_goals, stored_models
from jaxirl.drivers.pooling.worlds import World
from jaxirl.errors import InputError, require, require_count
from jaxirl.files.agents import Agent
from jaxirl.inputs import labels
from jaxirl.inputs.mdp import MDP
from jaxirl.inputs.networks import place_codes, read_demand
from jaxirl.planning.timescale import Timescale
from jaxirl.routing import following
from jaxirl.routing.one_goal import DOOMED
from jaxirl.routing.shared import NoValues, Points
from jaxirl.runtime.executors import one_blas_thread
from jaxirl.runtime.options import Options, Runtime
from jaxirl.shapes import Floats, HostArray


def timescale_of(fit: xr.Dataset) -> Timescale:
    discount, horizon = reuse.timescale_of(fit)
    return Timescale(float(discount), None if horizon is None else int(horizon), Agent.of(fit).timescale)


def world_of(mdp: MDP, runtime: Runtime) -> World:
    return World(mdp, mdp.features.reshape(len(mdp.features), -1, mdp.features.shape[-1]), runtime)


@dataclass(frozen=True)
class _Traveller:
    world: World
    weights: Floats
    timescale: Timescale

    @classmethod
    def of(cls, fit: Any, model: Any, timescale: Timescale | None, runtime: Runtime) -> Self:
        if isinstance(fit, MDP):
            require(np.ndim(fit.reward) in (1, 2), "an MDP needs a stationary reward here; or pass a fit")
            mdp = replace(fit, features=fit.reward[..., None], feature_names=None)
            return cls(world_of(mdp, runtime), np.ones(1), checked(timescale or Timescale()))
        Agent.of(fit)
        require(has_goals(fit), "expected a fit to episodes with goals, or an MDP with a reward")
        extra = set(fit["reward"].dims) - {"state", "action"}
        require(not extra, f"this needs one fit; select along {', '.join(map(str, extra))} with .sel")
        require(np.isfinite(fit["weights"]).all(), "this fit failed, and has no weights")
        mdp = stored_models(fit)[None] if model is None else as_model(model)
        features = (
            reuse.features_for(fit, mdp, True) if mdp.features is not None and model is not None else mdp.features
        )
        require(features is not None, "the model needs the fit's features")
        world = world_of(replace(mdp, features=features, feature_names=None), runtime)
        return cls(world, fit["weights"].values, timescale_of(fit) if timescale is None else checked(timescale))

    def agents(self, points: Points) -> Any:
        try:
            for goal, policy, value in self.world.agents(self.weights, self.timescale, points):
                yield goal, np.array([self.world.moves.chances(step) for step in policy]), value
        except NoValues as error:
            raise InputError(f"these weights give no plan: {error.args[0].label}. {error.args[0].advice}") from None

    def reachable(self, points: Points) -> HostArray:
        found = np.zeros(len(points.goal), bool)
        for goal, at in pd.Series(points.state).groupby(points.goal):
            found[at.index] = self.world.safe(goal)[at]
        return found

    def assigned(self, points: Points, trips: Floats) -> tuple[Floats, Floats]:
        """Each move's flow, and each origin's value: NaN where it cannot reach its goal."""
        moves, at = self.world.moves, np.flatnonzero(self.reachable(points))
        flow, value, points = np.zeros(len(moves.pair)), np.full(len(trips), np.nan), Points(*(x[at] for x in points))
        if len(at) and self.world.shares_factors(self.timescale):
            keys = np.tile(points.goal, 2) * moves.n_states + np.append(points.state, points.goal)
            keys, place = np.unique(keys, return_inverse=True)
            counts = np.bincount(place, np.append(trips[at], -trips[at])).astype(float)
            summed = self.world.summed(self.weights, Points(*np.divmod(keys, moves.n_states)), counts, slopes=False)
            value[at] = np.subtract(*summed.value[place].reshape(2, -1))
            return summed.flow.clip(0), value
        for goal, chances, values in self.agents(points) if len(at) else ():
            own = (points.goal == goal) & (values[points.state] > DOOMED)
            flow += following.flow(
                moves, chances, np.bincount(points.state[own], trips[at[own]], moves.n_states).astype(float)
            )
            value[at[own]] = values[points.state[own]]
        return flow, value


def routes(
    fit: xr.Dataset | MDP,
    origin: Any,
    goal: Any,
    *,
    draws: int = 0,
    seed: int = 0,
    model: Any = None,
    timescale: Timescale | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """The likeliest route from each origin to its goal, or `draws` sampled ones, as a table that `read_trips` reads.

    Args:
        fit: a fit to episodes with goals, fresh or loaded; or an MDP with a reward.
        origin, goal: places, or lists of them.
        model: another network, with the same features.
        timescale: in place of the fit's. An MDP's is discount 1.
    """
    require_count("draws", draws, 0)
    require_count("seed", seed, 0)
    traveller, rng = _Traveller.of(fit, model, timescale, Runtime.of(options)), np.random.default_rng(seed)
    mdp, moves = traveller.world.mdp, traveller.world.moves
    ends = place_codes(mdp, goal, False), place_codes(mdp, origin, True)
    require(len({len(x) for x in ends} - {1}) < 2, "give as many origins as goals, or one of either")
    goals, origins = (x.repeat(draws or 1) for x in np.broadcast_arrays(*ends))
    order = np.argsort(goals, kind="stable")
    points, taken = Points(goals[order], origins[order]), []

    def require_routes(found: HostArray, among: HostArray) -> None:
        for at in among[~found][:1]:
            raise InputError(
                f"no route is sure to lead from {mdp.states[origins[at]].item()!r} to {mdp.states[goals[at]].item()!r}"
            )

    require_routes(traveller.reachable(points), order)
    for target, chances, value in traveller.agents(points):
        trips = order[points.goal == target]
        require_routes(value[origins[trips]] > DOOMED, trips)
        chances = chances if draws else following.likeliest(moves, chances, target)
        walk, move = following.walks(moves, chances, target, origins[trips], rng)
        taken.append((trips[walk], moves.source[move], moves.pair[move] % moves.n_actions))
    taken.append((np.arange(len(goals)), goals, np.full(len(goals), -1)))
    trip, state, action = (np.concatenate(column) for column in zip(*taken, strict=True))
    table = pd.DataFrame({"trip": trip, "place": mdp.states[state]})
    table["action"] = pd.Series(mdp.actions[action]).convert_dtypes().where(action >= 0)
    return table.sort_values("trip", kind="stable", ignore_index=True)


def _closed(mdp: MDP, world: World, closed: Any) -> MDP:
    moves, shut = world.moves, np.zeros(len(world.moves.pair), bool)
    for each in closed if isinstance(closed, list) else [closed]:
        if isinstance(each, tuple) and len(each) == 2 and labels.locate(labels.as_labels([each]), mdp.states)[0] < 0:
            hit = (moves.source == place_codes(mdp, each[0], True)) & (moves.target == place_codes(mdp, each[1], False))
            require(hit.any(), f"there is no move from {each[0]!r} to {each[1]!r} to close")
        else:
            place = place_codes(mdp, [each], False)
            hit = (moves.source == place) | (moves.target == place)
        shut |= hit
    allowed = mdp.dynamics.allowed.copy()
    allowed.flat[moves.pair[shut]] = False
    return replace(mdp, dynamics=replace(mdp.dynamics, permitted=np.ascontiguousarray(allowed.T)))


def flows(
    fit: xr.Dataset | MDP,
    demand: Any,
    *,
    closed: Any = None,
    draws: int | None = None,
    seed: int = 0,
    model: Any = None,
    timescale: Timescale | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """The expected `flow` on each move and `visits` to each place, and the trips' total `welfare`.

    Args:
        fit, model, timescale: as for `routes`.
        demand: a table with the columns origin, goal (or destination) and, unless each row is one, trips.
        closed: a place or a pair of places to close, or a list of those. Each result then also comes as its `_change`.
            Trips that can no longer arrive are `stranded`, and left out of the change in welfare.
        draws: of the weights, for 95% intervals. By default 64 where something is closed, and otherwise none.
    """
    runtime, draws = Runtime.of(options), 64 * (closed is not None) if draws is None else draws
    require_count("draws", draws, 0)
    traveller = _Traveller.of(fit, model, timescale, runtime)
    world, (origins, goals, trips) = traveller.world, read_demand(demand, traveller.world.mdp)
    order = np.argsort(goals, kind="stable")
    points, trips, mdp, moves = Points(goals[order], origins[order]), trips[order], world.mdp, world.moves
    worlds = [world] if closed is None else [world, World(_closed(mdp, world, closed), world.features, runtime)]

    def outcomes(weights: Floats, discount: float) -> dict[str, Any]:
        found = []
        for each in worlds:
            own, value = _Traveller(each, weights, replace(traveller.timescale, discount=discount)).assigned(
                points, trips
            )
            flow = np.zeros(len(moves.pair))
            flow[each.moves.offered.ravel()[moves.pair]] = own
            visits = np.bincount(moves.target, flow, moves.n_states) + np.bincount(
                points.state, trips * ~np.isnan(value), moves.n_states
            )
            found.append({"flow": flow, "visits": visits, "welfare": trips * value})
        changes = {f"{name}_change": x - found[0][name] for name, x in found[-1].items()} if closed is not None else {}
        result = {name: np.nansum(x) if "welfare" in name else x for name, x in (found[-1] | changes).items()}
        return result | {"stranded": trips[np.isnan(found[-1]["welfare"])].sum()}

    with one_blas_thread():
        try:
            result, drawn = outcomes(traveller.weights, traveller.timescale.discount), []
        except NoValues as error:
            raise InputError(f"these weights give no plan: {error.args[0].label}. {error.args[0].advice}") from None
        sets: Any = [] if isinstance(fit, MDP) else draws_of(fit, draws, seed)[1:]
        for some in sets:
            for weights, discount in zip(some.weights, some.discount, strict=True):
                with suppress(NoValues, InputError):
                    drawn.append(
                        outcomes(weights, float(discount) if timescale is None else traveller.timescale.discount)
                    )
    for name in list(result)[:-1] if drawn else ():
        result[f"{name}_low"], result[f"{name}_high"] = np.quantile(
            [x[name] for x in drawn], [0.025, 0.975], axis=0, method="hazen"
        )
    result |= {"failed_draws": sum(len(some.weights) for some in sets) - len(drawn)} if sets else {}
    dims = {"flow": ("move",), "visits": ("state",)}
    variables = {name: xr.Variable(dims.get(name.partition("_")[0], ()), x) for name, x in result.items()}
    if mdp.coordinates is not None:
        variables["coordinates"] = xr.Variable(("state", "axis"), mdp.coordinates)
    coords = {"from": ("move", mdp.states[moves.source]), "to": ("move", mdp.states[moves.target])}
    record = {"closed": None if closed is None else str(closed), "draws": draws, "seed": seed}
    return batches.dataset("flows", variables, coords, mdp, record, runtime)
