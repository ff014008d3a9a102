"""Tables of estimates for a paper, and likelihood-ratio tests."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtrc, stdtr

from jaxirl.drivers.fitting import profile
from jaxirl.drivers.fitting.intervals import rests_on_prior
from jaxirl.errors import require
from jaxirl.files.agents import Agent

_MOST_COLUMNS = 50
_ERRORS = {"scores": "outer product of scores", "information": "Fisher information", "hessian": "Hessian"}


@dataclass(frozen=True)
class Summary:
    """It prints as text, and shows as HTML in a notebook.

    Args:
        estimates: the numbers, with a row for each fit and weight.
        table: what is shown, as text.
        notes: what stands under it.
    """

    estimates: pd.DataFrame
    table: pd.DataFrame
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([*map(str.rstrip, self.table.to_string().splitlines()), "", *self.notes])

    def to_html(self) -> str:
        return str(self.table.to_html(border=0)) + "".join(f"\n<p>{escape(note)}</p>" for note in self.notes)

    _repr_html_ = to_html

    def to_latex(self) -> str:
        """A `tabular` for the booktabs package, with the notes below it."""

        def escaped(table: pd.DataFrame) -> Any:
            style = table.reset_index(names=" ").style.hide(axis="index")
            return style.format(escape="latex").format_index(escape="latex", axis="columns")

        table = escaped(self.table).to_latex(hrules=True, column_format="l" + "r" * self.table.shape[1])
        notes = escaped(pd.DataFrame(index=list(self.notes))).hide(axis="columns")
        # After a line break LaTeX reads a bracket as a length.
        return str(table + "\n" + notes.to_latex(column_format=r"p{0.9\linewidth}")).replace("\n[", "\n{}[")


def estimates(fit: xr.Dataset) -> pd.DataFrame:
    """One fit's weights, and its discount if that was estimated, with 95% intervals."""
    names = fit["feature"].values.astype(str)
    table = pd.DataFrame({"estimate": fit["weights"].values}, names)
    table["se"] = fit["weights_se"].values if "weights_se" in fit else np.nan
    if "discount_low" in fit or "learned_discount" in fit:
        discount = fit["learned_discount" if "learned_discount" in fit else "best_discount"]
        table.loc["(discount)"] = [float(discount), float(fit.get("discount_se", np.nan))]
    count, reach = len(names), float(profile.critical(fit))
    frequentist = np.append(~rests_on_prior(fit) if "prior_share" in fit else ["share" in fit] * count, False)[
        : len(table)
    ]
    table["z"] = (table["estimate"] / table["se"]).where(frequentist & np.isfinite(table["se"]))
    table["p"] = 2 * stdtr(min(float(fit.get("clusters", np.inf)), 1e9) - 1, -table["z"].abs())
    for side, sign in (("low", -1), ("high", 1)):
        bounds = (table["estimate"] + sign * reach * table["se"]).where(frequentist).to_numpy(copy=True)
        bounds[:count] = fit.get(f"weights_{side}", bounds[:count])
        bounds[count:] = fit.get(f"discount_{side}", np.nan)
        table[side] = bounds
    return table


def _number(value: float) -> str:
    return "" if np.isnan(value) else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _facts(fit: xr.Dataset) -> dict[str, str]:
    settings = json.loads(fit.attrs["settings"])
    facts = {}
    for name in ("discount", "horizon"):
        if (value := fit.get(f"best_{name}", fit.get(name))) is not None and not (
            name == "discount" and "discount_low" in fit
        ):
            facts[name] = f"{float(value):g}"
    facts["prior"] = str(settings.get("prior") or (fit["prior"].item() if "prior" in fit.coords else "not recorded"))
    clusters = float(fit.get("clusters", np.inf))
    if "weights_se" in fit:
        plain = "posterior" if "weights_draws" in fit and "score" not in fit else _ERRORS.get(settings.get("errors"))
        facts["errors"] = f"{clusters:,.10g} clusters" if np.isfinite(clusters) else plain or _ERRORS["scores"]
    if "decisions" in fit:
        facts["decisions"] = f"{float(fit['decisions'].sum()):,.10g}"
    if "log_likelihood" in fit:
        facts["log-likelihood"] = f"{float(fit['log_likelihood']):,.3f}"
    if "share" in fit:
        facts["share"] = f"{float(fit['share']):.3f}"
    if "verdict" in fit:
        facts["held out"] = str(fit["verdict"].item())
    return facts | {"status": str(fit.get("fit_status", fit["status"]).item())}


def _columns(name: str, fit: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    Agent.of(fit)
    require("weights" in fit and "feature" in fit.coords, "a summary needs a fit with weights that go with features")
    cells = fit["weights"].isel(feature=0, drop=True)
    require(cells.size <= _MOST_COLUMNS, f"a summary holds up to {_MOST_COLUMNS} fits, not {cells.size:,}; select some")
    for place in np.ndindex(cells.shape):
        at = dict(zip(cells.dims, place, strict=True))
        yield ", ".join([name] * bool(name) + [f"{dim} {fit[dim].values[i]}" for dim, i in at.items()]), fit.isel(at)


def summary(*fits: xr.Dataset | Mapping[str, xr.Dataset]) -> Summary:
    """A table of one fit's weights, or of several side by side. A dict names them; a batch gives a column a cell."""
    require(fits, "give at least one fit")
    named: dict[str, Any] = {}
    for number, item in enumerate(fits, 1):
        named |= item if isinstance(item, dict) else {f"({number})" if len(fits) > 1 else "": item}
    columns = dict(column for name, fit in named.items() for column in _columns(str(name), fit))
    numbers = {name: estimates(fit) for name, fit in columns.items()}
    facts = {name: _facts(fit) for name, fit in columns.items()}
    notes = ["Intervals are 95%."]
    if any("profile_discount" in fit for fit in columns.values()):
        notes.append("They allow for the choice of timescale; se, z and p take it as known.")
    for name, fit in columns.items():
        if "prior_share" in fit and (leaning := fit["feature"].values[rests_on_prior(fit).values].astype(str)).size:
            shown = ", ".join(leaning) if len(leaning) <= 8 else f"{len(leaning):,} weights"
            notes.append(f"The prior matters for {shown}{f' in {name}' * bool(name)}.")
    if len(columns) == 1:
        ((table,), (known,)) = numbers.values(), facts.values()
        shown = table.map(_number).assign(p=table["p"].map(lambda p: "" if np.isnan(p) else f"{p:.3f}"))
        notes.insert(0, "; ".join(f"{fact}: {value}" for fact, value in known.items()) + ".")
        return Summary(table, shown, tuple(notes))
    notes.insert(0, "Standard errors are in parentheses.")
    rows: list[tuple[str, dict[str, str]]] = []
    for weight in dict.fromkeys(weight for table in numbers.values() for weight in table.index):
        own = {name: table.loc[weight].map(_number) for name, table in numbers.items() if weight in table.index}
        rows.append((weight, {name: row["estimate"] for name, row in own.items()}))
        rows.append(("", {name: f"({row['se']})" for name, row in own.items() if row["se"]}))
        rows.append(("", {name: f"[{row['low']}, {row['high']}]" for name, row in own.items() if row["low"]}))
    for fact in dict.fromkeys(fact for known in facts.values() for fact in known):
        rows.append((fact, {name: known[fact] for name, known in facts.items() if fact in known}))
    labels, cells = zip(*(row for row in rows if row[1]), strict=True)
    side_by_side = pd.DataFrame(list(cells), list(labels), list(columns)).fillna("")
    return Summary(pd.concat(numbers, names=["fit", "weight"]), side_by_side, tuple(notes))


class LikelihoodRatio(NamedTuple):
    """`statistic` is twice the gain in log-likelihood, over the `design_effect` of clusters and an estimated model."""

    statistic: float
    degrees: int
    p: float
    design_effect: float


def likelihood_ratio(restricted: xr.Dataset, full: xr.Dataset, *, degrees: int | None = None) -> LikelihoodRatio:
    """Test a fit against one with more features, or with a free discount, on the same log.

    `degrees` is the number of restrictions. By default it is the difference in the identified parameters, and the
    restricted fit's features must be among the other's by name.
    """
    fits = restricted, full
    for fit in fits:
        Agent.of(fit)
        needed = all(name in fit for name in ("log_likelihood", "design_effect", "decisions"))
        require(needed and not fit["log_likelihood"].ndim, "the test needs two single fits with standard errors")
        require(fit.get("fit_converged", fit["converged"]), "the test needs fits that converged")
    one, other = xr.align(restricted["decisions"], full["decisions"], join="outer", fill_value=0)
    require(np.allclose(one, other), "the two fits are not to the same log")
    free = ["learned_discount" in fit or "discount_low" in fit for fit in fits]
    added = ~np.isin(full["feature"].values.astype(str), restricted["feature"].values.astype(str))
    if degrees is None:
        nested = (~added).sum() == restricted.sizes["feature"] and free[0] <= free[1]
        require(nested, "the first fit's parameters are not among the second's; if it is a special case, give degrees")
        sizes = [
            fit.sizes["feature"] - fit.sizes.get("direction", 0) + own for fit, own in zip(fits, free, strict=True)
        ]
        degrees = sizes[1] - sizes[0]
    require(degrees > 0, "the second fit has no more identified parameters than the first")
    effects = [*full["design_effect"].values[added], *[float(full["discount_design_effect"])] * (free[1] > free[0])]
    effect, gain = (
        float(np.mean(effects or full["design_effect"])),
        float(full["log_likelihood"] - restricted["log_likelihood"]),
    )
    statistic = max(2 * gain / effect, 0.0)
    return LikelihoodRatio(statistic, int(degrees), float(chdtrc(degrees, statistic)), effect)
