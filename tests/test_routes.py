"""Goals, networks and contexts."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import random_transitions

import jaxirl as ji
from benchmarks.routes import BORLANGE, borlange, scipy_fit, simulated
from jaxirl import baseline
from jaxirl.drivers.fit_report import describe
from jaxirl.experiments.example import city_tables

WEIGHTS = [-2.0, -0.8, -0.5]


@pytest.fixture(scope="module")
def city():
    network, trips = simulated(5, 12, 600)
    return network, trips, ji.fit(network, trips)


def small_network(seed):
    """A ring with chords, a dead end, and moves out of every goal."""
    rng = np.random.default_rng(seed)
    moves = {(at, (at + 1) % 5) for at in range(5)} | {(1, 5), *map(tuple, rng.integers(5, size=(4, 2)).tolist())}
    return pd.DataFrame(sorted(moves), columns=["from", "to"]).assign(cost=rng.uniform(1, 2, len(moves)))


def paths(edges, origin, goal, longest):
    """Every path that first meets the goal at its end, with its cost."""
    out, found = {at: rows[["to", "cost"]].values for at, rows in edges.groupby("from")}, {}
    stack = [((origin,), 0.0)]
    while stack:
        path, cost = stack.pop()
        if path[-1] == goal:
            found[path] = cost
        elif len(path) <= longest:
            stack += [((*path, int(to)), cost + more) for to, more in out.get(path[-1], ())]
    return found


def enumerated(edges, trips, weight, longest):
    total = 0
    for trip in trips:
        costs = paths(edges, trip[0], trip[-1], longest)
        total += weight * costs[tuple(trip)] - np.logaddexp.reduce(weight * np.array(list(costs.values())))
    return total


def some_trips(edges):
    """Mostly the cheapest, and one detour for each pair."""
    ranked = [sorted(costs, key=costs.get) for costs in (paths(edges, *ends, 6) for ends in ((0, 3), (2, 1), (4, 5)))]
    return [trip for each in ranked for trip in [each[0]] * 30 + each[1:2]]


@settings(max_examples=8)
@given(st.integers(0, 1_000))
def test_the_likelihood_is_that_of_enumerated_paths(seed):
    edges = small_network(seed)
    network, trips = ji.read_network(edges), some_trips(edges)
    fit = ji.fit(network, demos := ji.read_trips(trips, network), initial=[-3.0])
    distinct = pd.Series(trips).value_counts()
    expected = sum(count * enumerated(edges, [trip], fit.weights.item(), 13) for trip, count in distinct.items())
    assert fit.log_likelihood == pytest.approx(expected, abs=2e-3)
    assert ji.score(fit, demos).log_likelihood == pytest.approx(float(fit.log_likelihood), abs=1e-5)


def test_a_deadline_lets_positive_weights_exist():
    edges = small_network(0)
    costs = paths(edges, 0, 3, 7)
    trips = sorted(costs, key=costs.get)[-3:]
    network = ji.read_network(edges)
    demos = ji.read_trips(trips, network)
    fit = ji.fit(network, demos, ji.MaxEnt(deadline=True), horizon=7)
    assert fit.weights > 0
    assert fit.log_likelihood == pytest.approx(enumerated(edges, trips, fit.weights.item(), 7))
    assert ji.routes(fit, 0, 3).place.tolist() == list(trips[-1])
    chances = np.exp(fit.weights.item() * np.array(list(costs.values())))
    lengths = np.array([len(path) - 1 for path in costs])
    assert ji.flows(fit, pd.DataFrame({"origin": [0], "goal": [3]})).flow.sum() == pytest.approx(
        chances @ lengths / chances.sum()
    )
    with pytest.raises(ji.InputError, match="more than the deadline"):
        ji.fit(network, demos, ji.MaxEnt(deadline=True), horizon=5)


def test_a_loop_that_earns_matters_only_where_a_trip_can_take_it():
    edges = pd.DataFrame({"from": list("aabcdd"), "to": list("bccdcd"), "gain": [1.0, 1, 1, 1, 1, 1]})
    network = ji.read_network(edges)
    fit = ji.fit(network, ji.read_trips([list("abc")] * 3 + [list("ac")], network), prior=None)
    assert fit.weights.item() == pytest.approx(np.log(3), abs=1e-4)


def test_values_of_minus_five_thousand_do_not_underflow():
    """A ladder with a choice at each rung, and goals all along it."""
    rungs = np.arange(60)
    edges = pd.concat([
        pd.DataFrame({"from": 2 * rungs, "to": 2 * rungs + 1, "length": 50.0}),
        pd.DataFrame({"from": 2 * rungs + 1, "to": 2 * rungs + 2, "length": 51.0}),
        pd.DataFrame({"from": 2 * rungs, "to": 2 * rungs + 2, "length": 100.0}),
    ])  # fmt: skip
    network = ji.read_network(edges)
    truth = replace(network, reward=-network.features[..., 0])
    table = ji.routes(truth, 0, [2, 20, 22, 60, 120], draws=40)
    fit, detours = ji.fit(network, trips := ji.read_trips(table, network), prior=None), (table.place % 2).sum()
    choices = 40 * (1 + 10 + 11 + 30 + 60)
    assert fit.weights.item() == pytest.approx(np.log(detours / (choices - detours)), abs=1e-4)
    assert ji.score(fit, trips).log_likelihood == pytest.approx(float(fit.log_likelihood))
    assert ji.flows(truth, pd.DataFrame({"origin": [0], "goal": [120]})).welfare == pytest.approx(
        60 * np.logaddexp(-100, -101)
    )


def test_the_fit_recovers_the_weights_and_matches_scipy_and_the_general_path(city):
    network, trips, fit = city
    assert (abs(fit.weights - WEIGHTS) < 3 * fit.weights_se).all()
    np.testing.assert_allclose(fit.weights, scipy_fit(network, trips)()[0], atol=5e-3)
    general = ji.fit(network, trips, discount=1 - 1e-6)
    np.testing.assert_allclose(general.weights, fit.weights, atol=1e-4)
    np.testing.assert_allclose(general.weights_se, fit.weights_se, rtol=0.1)
    np.testing.assert_allclose(ji.score(general, trips, "episode").overlap, ji.score(fit, trips, "episode").overlap)


@pytest.mark.skipif(not BORLANGE.exists(), reason="the trips in Borlänge are not distributed with jaxirl")
def test_borlange():
    network, trips = borlange()
    fit, plain = (ji.fit(network, trips, standard_errors=kind) for kind in (None, "information"))
    np.testing.assert_allclose(fit.weights, [-2.4941, -0.9331, -0.4111, -4.4588], rtol=2e-4)
    np.testing.assert_allclose(fit.weights_se, [0.0980, 0.0297, 0.0127, 0.1140], rtol=3e-3)
    np.testing.assert_allclose(plain.weights_se, [0.0644, 0.0263, 0.0103, 0.1128], rtol=3e-3)
    assert fit.log_likelihood == pytest.approx(-6302.929, abs=1e-3)


@pytest.mark.parametrize("discount", [0.8, 1.0])
def test_stochastic_dynamics_match_a_model_built_for_each_goal(discount):
    rng, moves = np.random.default_rng(0), np.zeros((6, 3, 6))
    moves[:5, :, :5] = random_transitions(0, 5, 3) * 0.5 + 0.1
    moves[0, 2], moves[5, :, 5] = [0.5, 0.4, 0, 0, 0, 0.1], 1  # an action that risks a trap
    mdp = ji.MDP(ji.Dynamics.from_dense(moves), features=rng.uniform(1, 2, (6, 3, 2)))
    table = ji.routes(
        replace(mdp, reward=mdp.features @ [-2.0, -1.0]), 0, [3, 4], draws=100, timescale=ji.Timescale(discount)
    )
    table = table.assign(goal=table.groupby("trip").place.transform("last")).dropna().rename(columns={"place": "state"})
    demos = ji.Demonstrations.from_arrays(table.state, table.action, table.trip, goal=np.repeat([3, 4], 100))
    fit, expected = ji.fit(mdp, demos, discount=discount), 0
    for goal, rows in table.groupby("goal"):
        value, reward = np.zeros(6), mdp.features @ fit.weights.values
        reward[0, 2] = -np.inf
        for _ in range(2_000):
            q = reward + discount * moves @ (value * ~np.isin(np.arange(6), [goal, 5]))
            value = np.logaddexp.reduce(q, 1)
        expected += (q - value[:, None])[rows.state, rows.action.astype(int)].sum()
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(expected)
    with pytest.raises(ji.InputError, match=r"row 0: .* goal 3 can no longer be reached"):
        ji.fit(mdp, ji.Demonstrations.from_arrays([0], [2], goal=[3]), discount=discount)


def test_cross_validation_finds_the_drivers_timescale():
    rng, network = np.random.default_rng(0), ji.envs.make("city", size=5)
    candidates = [ji.Timescale(1.0), ji.Timescale(0.9), ji.Timescale(1.0, 1, "lookahead")]
    goal = rng.choice([0, 4, 12, 24], 1_500)
    for truth in candidates:
        table = ji.routes(network, (goal + rng.integers(1, 25, 1_500)) % 25, goal, draws=1, timescale=truth)
        best = ji.cross_validate(network, ji.read_trips(table, network), timescales=candidates, folds=2)
        assert best.best_timescale == str(truth)
        assert (abs(best.weights - WEIGHTS) < 3.5 * best.weights_se).all()
    assert "Best: horizon 1." in describe(best)
    ji.plot.held_out(best)


def test_a_held_out_log_is_scored_and_counted_trips_equal_repeated_ones(city):
    network, trips, fit = city
    other = simulated(5, 5, 50)[1]
    best = ji.cross_validate(network, trips, held_out=other)
    assert best.score == pytest.approx(float(ji.score(fit, other).log_likelihood), abs=1e-3)
    twice = ji.fit(network, trips.followed_by(trips))
    counted = ji.fit(network, replace(trips, weight=np.full(len(trips), 2.0)))
    np.testing.assert_allclose(counted.weights_se, twice.weights_se, rtol=1e-6)


def test_flows_are_those_of_sampled_routes_and_a_closed_road_is_a_missing_one(city, tmp_path):
    network, _, fit = city
    ji.save(fit, tmp_path / "fit.nc")
    fit, demand = (
        ji.load(tmp_path / "fit.nc"),
        pd.DataFrame({"Origin": [0, 20], "Destination": [13, 4], "trips": 4_000}),
    )
    expected, drawn = ji.flows(fit, demand), ji.routes(fit, [0, 20], [13, 4], draws=4_000)
    np.testing.assert_allclose(np.bincount(drawn.place, minlength=25), expected.visits, atol=150)
    general = ji.flows(fit, demand, timescale=ji.Timescale(1 - 1e-6))
    np.testing.assert_allclose(general.flow, expected.flow, rtol=1e-3, atol=1e-3)
    graph = nx.DiGraph(
        [
            (a, b, {"cost": -fit.reward.values[a, k]})
            for a in range(25)
            for k, b in enumerate(expected.to[expected["from"] == a].values)
        ]
    )
    assert ji.routes(fit, 0, 24).place.tolist() == nx.shortest_path(graph, 0, 24, "cost")
    closed = ji.flows(fit, demand, closed=[(6, 7), 4])
    streets = pd.DataFrame(network.features[network.dynamics.allowed], columns=network.feature_names)
    streets = streets.assign(source=expected["from"], target=expected.to).query(
        "target != 4 and (source != 6 or target != 7)"
    )
    without = ji.flows(fit, demand[:1], model=ji.read_network(streets))
    np.testing.assert_allclose(closed.visits, without.visits, atol=1e-6)
    assert closed.stranded == 4_000
    assert closed.welfare_change_low < closed.welfare_change < closed.welfare_change_high < 0
    ji.plot.flows(closed).savefig(tmp_path / "map.png")


def test_every_form_of_network_and_trips_gives_one_fit(tmp_path):
    tables = city_tables()
    streets, trips = tables["streets"], tables["trips"]
    expected = ji.fit(network := ji.read_network(streets), ji.read_trips(trips, network)).weights.values
    shuffled = streets.sample(frac=1, random_state=0).assign(
        link_id=np.arange(len(streets)), minutes=lambda t: t.minutes * 60
    )
    shuffled.rename(columns={"from": "Source", "to": "Target"}).to_csv(
        tmp_path / "a.csv", sep=";", decimal=",", index=False
    )
    streets.to_parquet(tmp_path / "b.parquet")
    rows = "".join("\t" + "\t".join(map(str, row)) + "\t;\n" for row in streets.itertuples(index=False))
    (tmp_path / "c.tntp").write_text(
        f"<END OF METADATA>\n\n~\tinit_node\tterm_node\tlength\ttoll\tfree_flow_time\t;\n{rows}"
    )
    graph = nx.from_pandas_edgelist(streets, "from", "to", True, nx.DiGraph)
    mixed = trips.assign(step=np.arange(len(trips))).sample(frac=1, random_state=0)
    for source, log, order in (
        (tmp_path / "a.csv", mixed, lambda w: w * [60, 1, 1]),
        (tmp_path / "b.parquet", trips.groupby("trip").place.apply(list).to_dict(), lambda w: w),
        (tmp_path / "c.tntp", trips, lambda w: w[[0, 2, 1]]),
        (graph, trips, lambda w: w),
    ):
        network = ji.read_network(source)
        np.testing.assert_allclose(
            order(ji.fit(network, ji.read_trips(log, network)).weights.values), expected, rtol=1e-6
        )


def test_no_route_passes_through_a_tntp_zone(tmp_path):
    rows = "".join(f"{a} {b} {length} ;\n" for a, b, length in ((1, 3, 1), (3, 2, 1), (2, 4, 1), (3, 4, 9), (4, 1, 1)))
    (tmp_path / "net.tntp").write_text(
        f"<FIRST THRU NODE> 3\n<END OF METADATA>\n~ init_node term_node length ;\n{rows}"
    )
    network = ji.read_network(tmp_path / "net.tntp")
    table = ji.routes(replace(network, reward=-network.features[..., 0]), 1, 4)
    assert table.place.tolist() == ["from 1", "3", "4"]
    assert len(ji.read_trips([[1, 3, 2]], network)) == 2


def test_slips_are_named_by_their_row(city):
    network, trips, fit = city
    for places, cause in (
        ([0, 1, 3], "row 1: the trip has a gap"),
        ([0, 1, 99], "row 2: 99 is not a place"),
        ([0, 1, 2, 1], "row 1: its goal 1"),
    ):
        with pytest.raises(ji.InputError, match=cause):
            ji.fit(network, ji.read_trips([places], network))
    for call, cause in (
        (
            lambda: ji.read_network(pd.DataFrame({"u": [1, 1], "v": [2, 2], "km": [1, 2]})),
            "row 1: this move is listed twice",
        ),
        (lambda: ji.fit(network, trips, ji.LP()), "need MaxEnt"),
        (lambda: ji.fit(None, trips), "goals need a model"),
        (lambda: ji.transfer(fit, network), "use routes or flows"),
        (lambda: ji.flows(fit, pd.DataFrame({"origin": [0], "goal": [1], "cars": [5]})), "call it trips"),
    ):
        with pytest.raises(ji.InputError, match=cause):
            call()


def two_contexts():
    """Any reward of five states and two actions, under two dynamics whose states come in other orders."""
    rng, mdps, logs = np.random.default_rng(0), {}, []
    reward, features = rng.normal(size=10), np.eye(10).reshape(5, 2, 10)[..., 1:]
    for name, order in (("dry", np.arange(5)), ("wet", rng.permutation(5))):
        dynamics = ji.Dynamics.from_dense(rng.dirichlet(np.full(5, 0.3), (5, 2)))
        mdp = mdps[name] = ji.MDP(dynamics, features=features[order], states=np.array(list("abcde"))[order])
        policy = ji.solve(mdp, mdp.features @ reward[1:], discount=0.7, temperature=1.0).policy
        logs.append((policy * 1e6).to_dataframe("count").reset_index().assign(context=name))
    return mdps, pd.concat(logs, ignore_index=True)[["context", "state", "action", "count"]], reward[1:]


def test_two_contexts_recover_a_reward_and_a_discount_that_either_alone_cannot():
    mdps, table, weights = two_contexts()
    demos = ji.read_log(table, weight="count")
    fit = ji.fit(mdps, demos, ji.MaxEnt(prior=None, learn_discount=True), discount=0.6)
    assert fit.learned_discount == pytest.approx(0.7, abs=1e-3)
    np.testing.assert_allclose(fit.weights, weights, atol=1e-2)
    assert (fit.sizes["direction"], fit.discount_identified) == (0, True)
    assert fit.unidentified_alone.values.tolist() == [4, 4]
    assert not fit.discount_identified_alone.any()
    wet = mdps["wet"]
    policy = baseline.soft_values(wet.dynamics.to_dense(), wet.features @ weights, 0.7)[1]
    np.testing.assert_allclose(fit.policy.sel(context="wet", state=wet.states), policy, atol=1e-5)
    np.testing.assert_allclose(ji.transfer(fit.sel(context="wet"), wet).policy, policy, atol=1e-5)
    assert ji.score(fit, demos).log_likelihood == pytest.approx(float(fit.log_likelihood))
    with pytest.raises(ji.InputError, match="row 10: there is no model for the context 'wet'"):
        ji.fit({"dry": mdps["dry"]}, demos, discount=0.7)


def test_contexts_may_differ_in_size_and_features():
    machine = ji.envs.make("machine")
    fewer = replace(machine, features=machine.features[..., [2, 0]], feature_names=["replace", "wear"])
    demos = ji.envs.simulate(machine, ji.solve(machine, discount=0.8, temperature=1.0).policy, episodes=100, length=20)
    table = demos.to_table().assign(context="big")
    tiny = ji.MDP(
        ji.Dynamics.from_dense(random_transitions(0, 2, 2)), features=np.zeros((2, 1)), feature_names=["wear"]
    )
    extra = pd.DataFrame({"episode": 100, "state": [0, 1], "action": [0, 1], "context": "tiny"})
    log = pd.concat([table[["episode", "state", "action", "context"]], extra], ignore_index=True)
    best = ji.cross_validate({"unused": fewer, "big": machine, "tiny": tiny}, log, discount=[0.1, 0.8])
    alone = ji.fit(machine, demos, discount=0.8)
    np.testing.assert_allclose(best.weights.sel(feature=alone.feature), alone.weights, atol=1e-4)
    assert "Together the contexts identify the weights and the discount." in describe(best)


def test_one_command_goes_from_tables_to_flows(jaxirl, tmp_path):
    command = jaxirl("example --kind city")[1].removeprefix("Now try: jaxirl ")
    status, shown = jaxirl(f"{command} --horizon 1 --folds 2")
    assert status == 0
    assert "Best: discount 1." in shown
    assert (tmp_path / "results/fit/figures/map.png").exists()
    assert pd.read_csv(tmp_path / "results/fit/flows.csv").flow.sum() == pytest.approx(
        len(city_tables()["trips"]) - 500, rel=0.01
    )
    (tmp_path / "demand.csv").write_text("origin,destination,trips\n0,99,100\n")
    assert "welfare change: -" in jaxirl("flows results/fit demand.csv --close 11,12 --draws 8")[1]
