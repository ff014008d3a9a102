"""Features from tables and labelled arrays."""

import re
from typing import Any, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.errors import InputError, finite_array, require
from jaxirl.inputs import labels as label
from jaxirl.inputs.arrays import Matcher
from jaxirl.inputs.labels import Labels
from jaxirl.inputs.sheets import Format, name_key
from jaxirl.inputs.tables import Names, Table, as_list, is_table
from jaxirl.limits import require_memory
from jaxirl.shapes import ByFeature, Floats

_NAMELESS = re.compile(r"|unnamed:_\d+")
_REMARKS = re.compile(r"(\w*_)?(remark|note|comment|description|memo|source)s?")


def read_features(
    source: Any,
    *,
    state: Names = None,
    action: Names = None,
    columns: Names = None,
    ignore: Names = None,
    check_labels: bool = True,
    **form: Unpack[Format],
) -> xr.DataArray:
    """Features by state, or by state and action, from a table. They are NaN where it has no row.

    `state` and `action` name the key columns. The features are `columns`, or else all others except those in
    `ignore`, row numbers and remarks. The other keywords are as for `read_log`.
    """
    if isinstance(source, pd.DataFrame) and not state and "state" not in map(name_key, [*source, *source.index.names]):
        parts = [name for name in source.index.names if name_key(name) != "action"]
        index = source.index.droplevel("action") if "action" in source.index.names else source.index
        keys = {"action": source.index.get_level_values("action")} if len(parts) < source.index.nlevels else {}
        source = source.reset_index(drop=True).assign(state=index.to_flat_index(), **keys)
    table = Table.of(source, as_list(state or "state"), as_list(action or "action"), form)
    if not state and table.find(["state"]) is None and table.frame.shape[1] and not table.name(0):
        state = [""]  # a saved index has no name
    roles = table.roles({"state": state or "state", "action": action}, {"action": ["action"]}, ignore)
    require(len(table), "the feature table has no rows")
    chosen = [table.need(name) for name in as_list(columns)]
    chosen = chosen or [at for at in table.unclaimed(roles) if is_feature(table, at)]
    require(chosen, "the feature table has no columns of numbers besides its keys")
    names = [table.name(at) for at in chosen]
    require(len(set(names)) == len(names), "the feature table has two columns of one name")
    axes = {role: table.encode(roles[role], check=check_labels) for role in ("state", "action") if role in roles}
    places = tuple(codes for (codes,), _ in axes.values())
    table.refuse(
        pd.MultiIndex.from_arrays(places).duplicated(), f"the feature table lists this {' and '.join(axes)} twice"
    )
    shape = (*(len(labels) for _, labels in axes.values()), len(names))
    require_memory("the features", 16 * np.prod(shape, dtype=float))
    values = np.full(shape, np.nan)
    values[places] = np.stack([table.numbers(at) for at in chosen], axis=1)
    coords = {role: labels for role, (_, labels) in axes.items()} | {"feature": np.array(names)}
    features = xr.DataArray(values, coords, list(coords))
    features.encoding["rows"] = {
        role: pd.Series(labels[codes], table.frame.index).drop_duplicates() for role, ((codes,), labels) in axes.items()
    }
    return features


def is_feature(table: Table, at: int) -> bool:
    name, (codes, values) = table.name(at), table.cells(at, blank_ok=True)
    if _NAMELESS.fullmatch(name_key(name)):
        counting = at == 0 and len(values) == len(table) and label.plain(values).dtype.kind != "f"
        require(counting or not table.share_of_numbers(at), "a column of the feature table has no name")
        return False
    if _REMARKS.fullmatch(name_key(name)):
        return table.share_of_numbers(at) == 1 and codes.min() >= 0
    if table.share_of_numbers(at) or not len(values):
        return True
    # Words that repeat in every row are a category, which may be meant as a feature.
    require(
        codes.min() < 0 or len(values) in (1, len(table)),
        f"the feature {name!r} holds words, such as {values[0].item()!r}. Give each word a column of 0 and 1, or leave"
        f" it out with ignore={name!r}",
    )
    return False


def as_labelled(features: ByFeature) -> Any:
    """A DataArray where the features have labels, and otherwise as they are."""
    if isinstance(features, pd.Series):
        features = features.to_frame(0 if features.name is None else features.name)
    return read_features(features) if is_table(features) else features


def arranged_features(
    matcher: Matcher, features: ByFeature, names: Any, extra_ok: bool = False
) -> tuple[Floats, Labels | None]:
    """`[S, F]` or `[S, A, F]`, and the names: the features' own where they have any, or else those given."""
    features, dynamics = as_labelled(features), matcher.dynamics
    pairs = (dynamics.n_states, dynamics.n_actions)
    if isinstance(features, xr.DataArray):
        for axis, listed in features.encoding.get("rows", {}).items() if not extra_ok else ():
            unknown = listed[label.locate(listed.to_numpy(), matcher.labels[axis]) < 0]
            if len(unknown) and not label.numbered(matcher.labels[axis]) and not label.numbered(features[axis].values):
                raise InputError(f"row {unknown.index[0]}: {axis} {unknown.tolist()[0]!r} is not in the model")
        across = [str(dim) for dim in features.dims if dim not in ("state", "action")]
        require(
            len(across) < 2, f"features may have one dimension besides state and action, not {' and '.join(across)}"
        )
        features = (
            features.rename({across[0]: "feature"}) if across else features.expand_dims(feature=[features.name or 0])
        )
        own = label.as_labels(features["feature"].values)
        values = matcher.arrange(
            "the feature table", features, ("state", "action", "feature"), extra_ok=extra_ok
        ).values
        if not label.numbered(label.plain(own)) or names is None:
            places = label.locate(label.as_labels(own if names is None else names), own)
            same = len(places) == len(own) and places.min() >= 0
            values, names = (values[..., places], own[places]) if same else (values, own)
    else:
        values = finite_array("features", features)
    require(
        values.shape[:-1] in (pairs[:1], pairs) and values.size,
        f"features must have shape [{pairs[0]}, F] or [{pairs[0]}, {pairs[1]}, F], not {list(values.shape)}",
    )
    if not np.isfinite(values).all():
        needed = dynamics.allowed & ~dynamics.terminal[:, None]
        lacking: Any = ~np.isfinite(values).all(-1)
        for place in np.argwhere(lacking & (needed if values.ndim == 3 else needed.any(1)))[:1]:
            shown = [
                f"{axis} {given[at].item()!r}" for (axis, given), at in zip(matcher.labels.items(), place, strict=False)
            ]
            fault = "has no row" if np.isnan(values[tuple(place)]).all() else "is not finite"
            raise InputError(f"the feature table {fault} for {', '.join(shown)}")
        values = np.where(lacking[..., None], 0, values)
    return values, names
