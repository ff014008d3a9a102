"""Networks, the trips on them and the demand for them, as transport modellers hold those."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
from scipy import sparse

from jaxirl.errors import InputError, require
from jaxirl.inputs import labels
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.inputs.features import is_feature
from jaxirl.inputs.mdp import MDP
from jaxirl.inputs.sheets import Format, name_key
from jaxirl.inputs.tables import Names, Table, as_list, is_table
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import Floats, HostArray

_ENDS = (("from", "to"), ("source", "target"), ("from_node", "to_node"), ("init_node", "term_node"), ("u", "v"))
_IDENTIFIERS = re.compile(r"(\w*_)?id|osmid|key")
_TNTP_FEATURES = ("length", "free_flow_time", "toll")
_LEAVING = "from "  # before a zone's name: where its trips begin, as no route may pass through it


def _table(
    source: Any, headers: Sequence[Sequence[str]], labelled: Sequence[str], form: Format
) -> tuple[Table, list[int]]:
    """The table, and the columns of the first of these headers that it has."""
    errors = []
    for header in headers:
        try:
            table = Table.of(source, header, labelled, form)
            return table, [table.need(name) for name in header]
        except InputError as error:
            errors.append(error)
    raise next((error for error in errors if "column" not in str(error)), errors[0])


def _tntp(path: Path) -> pd.DataFrame:
    require(path.is_file(), f"{path} is not a file")
    metadata, _, body = path.read_text("latin-1").rpartition("<END OF METADATA>")
    lines = [
        line.strip().strip("~;").strip() for line in body.splitlines() if line.rstrip().endswith(";") or "\t" in line
    ]
    require(len(lines) > 1, f"{path} is not a TNTP file: it has no rows that end in a semicolon")
    names = [name_key(name) for name in lines[0].split("\t" if "\t" in lines[0] else None) if name.strip()]
    table = pd.read_csv(io.StringIO("\n".join(lines[1:])), sep=r"\s+", header=None)
    require(table.shape[1] == len(names), f"{path} has {len(names)} names in its header and {table.shape[1]} columns")
    table.columns, table.index = names, table.index + 1
    through = re.search(r"<FIRST THRU NODE>\s*(\d+)", metadata)
    if through and "init_node" in table and (zone := table["init_node"] < int(through[1])).any():
        table["init_node"] = np.where(zone, _LEAVING, "") + table["init_node"].astype(str)
    return table


def _edges(graph: Any) -> tuple[pd.DataFrame, dict[Any, Any]]:
    """A NetworkX graph's numeric attributes, and where its nodes are."""
    edges = list(graph.to_directed().edges(data=True))
    table = pd.DataFrame([data for *_, data in edges], range(len(edges))).select_dtypes(["number", "bool"])
    ends = {name: labels.as_labels([edge[at] for edge in edges]) for at, name in enumerate(_ENDS[0])}
    places = {node: data.get("pos", (data.get("x"), data.get("y"))) for node, data in graph.nodes(data=True)}
    return table.assign(**ends), {node: place for node, place in places.items() if place[0] is not None}


def read_network(
    source: Any,
    *,
    start: str | None = None,
    end: str | None = None,
    columns: Names = None,
    ignore: Names = None,
    coordinates: Any = None,
    check_labels: bool = True,
    **form: Unpack[Format],
) -> MDP:
    """An MDP from a table with a row for each move between two places, a TNTP file or a NetworkX graph.

    Places are nodes in an edge table, and links in a turn table. Action k takes a place's k-th move, in the order of
    the places that they lead to. A place with no moves is terminal.

    Args:
        start, end: the columns of a move's places. By default from and to, source and target, or u and v.
        columns: the features. By default every other column of numbers, except identifiers and those in `ignore`; in
            a TNTP file, length, free-flow time and toll.
        coordinates: for maps: a table with the columns place (or node), x and y; or a dict of pairs.
        form: as for `read_log`.
    """
    if hasattr(source, "to_directed"):
        source, places = _edges(source)
        coordinates = places or None if coordinates is None else coordinates
    elif _is_tntp(source):
        source = _tntp(Path(source))
        columns = columns or [x for x in _TNTP_FEATURES if x in source and source[x].any() and x not in as_list(ignore)]
    require((start is None) == (end is None), "name both the start and the end column, or neither")
    table, ends = _table(source, [(start, end)] if start and end else _ENDS, (), Format(**form))
    require(len(table), "the network has no moves")
    (source_code, target), states = table.encode(ends[:1], ends[1:], check=check_labels)
    free = table.unclaimed({"ends": ends, "ignored": [table.need(name) for name in as_list(ignore)]})
    chosen = [table.need(name) for name in as_list(columns)]
    chosen = chosen or [
        at for at in free if not _IDENTIFIERS.fullmatch(name_key(table.name(at))) and is_feature(table, at)
    ]
    require(chosen, "the network has no columns of numbers, such as a length or a time, to be its features")
    move = source_code.astype(np.int64) * len(states) + target
    table.refuse(
        pd.Index(move).duplicated(),
        "this move is listed twice, so a trip could not say which it took; use a turn table",
    )
    order, degree = np.argsort(move), np.bincount(source_code, minlength=len(states))
    action = np.empty(len(move), np.int64)
    action[order] = np.arange(len(move)) - (np.cumsum(degree) - degree)[source_code[order]]
    pairs = (len(states), int(degree.max()))
    require_memory("the network", pairs[0] * pairs[1] * (100 + 40 * len(chosen)))
    features = np.zeros((*pairs, len(chosen)))
    features[source_code, action] = np.stack([table.numbers(at) for at in chosen], 1)
    entries = (np.ones(len(move)), (source_code.astype(np.int64) * pairs[1] + action, target))
    matrix = sparse.csr_array(entries, (pairs[0] * pairs[1], pairs[0]))
    dynamics = Dynamics.from_sparse(matrix, terminal=degree == 0, allowed=np.arange(pairs[1]) < degree[:, None])
    mdp = MDP(dynamics, features=features, states=states, feature_names=[table.name(at) for at in chosen])
    return mdp if coordinates is None else replace(mdp, coordinates=_coordinates(coordinates, states))


def _is_tntp(source: Any) -> bool:
    return isinstance(source, str | Path) and Path(source).suffix.lower() == ".tntp"


def _coordinates(source: Any, states: HostArray) -> Floats:
    if isinstance(source, Mapping):
        source = pd.DataFrame(list(source.values()), columns=["x", "y"]).assign(place=labels.as_labels(list(source)))
    headers = [(name, *axes) for axes in (("x", "y"), ("lon", "lat")) for name in ("place", "node", "id")]
    table, (place, *axes) = _table(_tntp(Path(source)) if _is_tntp(source) else source, headers, (), Format())
    (code,), names = table.encode([place])
    known = np.full((len(names) + 1, 2), np.nan)
    known[code] = np.stack([table.numbers(at) for at in axes], 1)
    at = labels.locate(states, names)
    if states.dtype.kind == "U":
        at = np.where(at < 0, labels.locate(np.strings.replace(states, _LEAVING, "", 1), names), at)
    require(at.max() >= 0, "the coordinates name no place of the network")
    return known[at]


def _located(mdp: MDP, places: HostArray, leaving: bool) -> HostArray:
    codes = labels.locate(places, mdp.states)
    if leaving and mdp.states.dtype.kind == "U" and np.strings.startswith(mdp.states, _LEAVING).any():
        zones = labels.locate(np.strings.add(_LEAVING, labels.keys(places)), mdp.states)
        codes = np.where(zones >= 0, zones, codes)
    return codes.astype(np.int64)


def place_codes(mdp: MDP, places: Any, leaving: bool) -> HostArray:
    """Of one place or a list, where trips are `leaving` or else arriving."""
    places = labels.as_labels([places] if isinstance(places, tuple) or np.isscalar(places) else places)
    require(len(places), "the list of places is empty")
    codes = _located(mdp, places, leaving)
    require(codes.min() >= 0, f"{places[codes.argmin()].item()!r} is not a place in the network")
    return codes


def read_demand(source: Any, mdp: MDP) -> tuple[HostArray, HostArray, Floats]:
    """Each row's origin, goal and number of trips."""
    table, ends = _table(source, [("origin", "goal"), ("origin", "destination"), ("from", "to")], (), Format())
    require(len(table), "the demand table has no rows")
    codes = []
    for at, leaving in zip(ends, (True, False), strict=True):
        (code,), names = table.encode([at])
        codes.append(_located(mdp, names, leaving)[code])
        table.refuse(codes[-1] < 0, f"its {table.name(at)} is not a place in the network")
    count, others = table.find(["trips", "count", "demand", "flow", "weight"]), table.unclaimed({"ends": ends})
    numbers = [
        at for at in others if table.share_of_numbers(at) == 1 and not _IDENTIFIERS.fullmatch(name_key(table.name(at)))
    ]
    if count is None and numbers:
        raise InputError(
            f"if the column {table.name(numbers[0])!r} is the number of trips, call it trips; if not, drop it"
        )
    trips = np.ones(len(table)) if count is None else table.numbers(count)
    table.refuse(trips < 0, "the number of trips is negative")
    return codes[0], codes[1], trips


def read_trips(
    source: Any,
    network: MDP | Mapping[Any, MDP],
    *,
    trip: Names = None,
    place: str | None = None,
    step: str | None = None,
    weight: str | None = None,
    cluster: Names = None,
    context: str | None = None,
    ignore: Names = None,
    check_labels: bool = True,
    **form: Unpack[Format],
) -> Demonstrations:
    """Demonstrations from a table with a row for each place of each trip, or from a list or dict of sequences.

    A trip's goal is its last place, unless a column called goal says otherwise.

    Args:
        network: from `read_network`; or a dict of them, with a `context` column.
        trip, place: those columns. By default trip (or episode), and place (or link, node or state).
        step, weight, cluster, ignore, form: as for `read_log`.
    """
    if not is_table(source):
        listed = source.items() if isinstance(source, Mapping) else enumerate(source)
        source = pd.DataFrame([(name, each) for name, places in listed for each in places], columns=["trip", "place"])
    trips, places = (
        [as_list(trip)] if trip else [["trip"], ["trip_id"], ["episode"]],
        [place] if place else ["place", "link", "node", "state"],
    )
    labelled = ["goal", "context", "step", *as_list(cluster), *as_list(context)]
    table, (*episode, at) = _table(
        source, [(*one, other) for other in places for one in trips], labelled, Format(**form)
    )
    named = {"episode": [table.name(each) for each in episode], "state": table.name(at), "step": step, "weight": weight}
    roles = table.roles(named | {"context": context}, {"goal": ["goal"]}, ignore) | {"action": [at]}
    if cluster:
        roles["cluster"] = [table.need(name) for name in as_list(cluster)]
    visits = Demonstrations.of_columns(table, roles, False, check_labels)
    last = np.append(visits.episode[1:] != visits.episode[:-1], True)
    require(not last.all(), "every trip has just one place, so there are no moves")
    visits = replace(visits, goal=visits.state_code[last][visits.episode] if visits.goal is None else visits.goal)
    networks, owner = [network], np.zeros(len(visits), int)
    if isinstance(network, Mapping):
        require(
            visits.context is not None, "a dict of networks needs each trip's context: name that column with context="
        )
        contexts: Any = visits.contexts
        networks, owner = (
            list(network.values()),
            labels.locate(contexts, labels.as_labels(list(network)))[visits.context],
        )
        visits.refuse(owner < 0, "there is no network for the context {context}")
    require(all(isinstance(each, MDP) for each in networks), "network must be an MDP, as read_network gives")
    return _as_moves(visits, networks, owner, last)


def _as_moves(visits: Demonstrations, networks: list[Any], owner: HostArray, last: HostArray) -> Demonstrations:
    states, at_state = labels.joint([each.states for each in networks])
    actions, at_action = labels.joint([each.actions for each in networks])
    place, goal, action, joint = (np.zeros(len(visits), np.int64) for _ in range(4))
    goals: Any = visits.goal
    for number, mdp in enumerate(networks):
        own, (arriving, leaving) = owner == number, (_located(mdp, visits.states, side) for side in (False, True))
        place = np.where(visits.step == 0, leaving[visits.state_code], arriving[visits.state_code])
        visits.refuse(own & (place < 0), "{state} is not a place in the network")
        visits.refuse(own & (arriving[goals] < 0), "its goal {goal} is not a place in the network")
        moves = mdp.dynamics.to_sparse().tocoo()
        require(
            np.isin(moves.data, (0, 1)).all(),
            "places alone do not show the actions in stochastic dynamics; use read_log",
        )
        pair, target = moves.row[moves.data > 0].astype(np.int64), moves.col[moves.data > 0]
        known = pd.Index(pair // len(mdp.actions) * len(mdp.states) + target)
        require(known.is_unique, "two actions lead to the same place, so places alone do not show them; use read_log")
        found = known.get_indexer(pd.Index(place * len(mdp.states) + np.roll(place, -1)))
        visits.refuse(
            own & ~last & (found < 0), "the trip has a gap after this row: no move leads from {state} to {next}"
        )
        action[own] = at_action[number][pair[found[own]] % len(mdp.actions)]
        joint[own], goal[own] = at_state[number][place[own]], at_state[number][arriving[goals[own]]]
    codes = {"state_code": joint, "action_code": action, "next_code": np.roll(joint, -1), "goal": goal}
    narrow: dict[str, Any] = {name: x.astype(np.int32) for name, x in codes.items()}
    return replace(visits, **narrow, states=states, actions=actions).subset(~last)
