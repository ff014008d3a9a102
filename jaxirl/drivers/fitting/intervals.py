"""A cross-validated fit's intervals: by the profile likelihood, from the posterior, and by the bootstrap."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases, profile
from jaxirl.drivers.fitting.cases import Case, Settings
from jaxirl.drivers.fitting.fit import fit_cases
from jaxirl.drivers.fitting.held_out import tallies
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.irl.outputs import by_name
from jaxirl.irl.priors import FEW_WEIGHTS, Penalty, Prior
from jaxirl.numerics import status
from jaxirl.numerics.status import Status
from jaxirl.runtime.jobs import Indices
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import Floats

PRIOR_MATTERS = 0.1  # of a weight's posterior precision
_PROFILE_WEIGHTS = 64
_SIDES = {"low": np.fmin, "high": np.fmax}


def rests_on_prior(fit: xr.Dataset) -> xr.DataArray:
    return fit["prior_share"] > PRIOR_MATTERS


@dataclass(frozen=True)
class Winner:
    """The candidate that won, its fit to the whole log, and those that it beat."""

    case: Case
    batch: Batch
    settings: Settings
    best: int
    plausible: NDArray[np.bool_]
    fit: xr.Dataset
    runtime: Runtime

    def refit(self, errors: bool, case: Case | None = None, **changed: Any) -> xr.Dataset:
        """With other settings, which run along `profile`."""
        batch, own = Batch(), self.batch.take(self.settings, np.array([self.best]))
        settings = {name: Batched((), values[0]) for name, values in own.items()}
        for name, values in changed.items():
            batch.add_axis("profile", len(values))
            settings[name] = Batched(("profile",), np.asarray(values))
        fitted = fit_cases([case or self.case], batch, settings, self.runtime, errors)
        return fitted.assign({name: ("profile", x) for name, x in changed.items() if name != "prior"})

    def timescales(self) -> Indices:
        """The candidates that have the winner's prior."""
        priors = self.batch.sizes.get("prior", 1)  # the fastest axis
        return np.arange(self.best % priors, self.batch.size, priors)

    def intervals(self, ends: tuple[float, float], sample: bool, split: Split, replicates: int) -> dict[str, Any]:
        """Each weight's comes from the posterior if the prior matters to it, and is NaN if that was not sampled."""
        fit, variables = self.fit, dict[str, Any]()
        if "weights_draws" in fit:
            return variables
        if "prior_share" not in fit:
            return self._bootstrap(split, replicates, self._ends_of_plausible()) if replicates else variables
        # Along a direction that the data do not touch, a Gaussian prior is the posterior.
        exact = (fit["unidentified"] != 0).any("direction") & (self._prior().kind == "gaussian")
        few = fit.sizes["feature"] < FEW_WEIGHTS and "state_weights" not in fit
        leaning = rests_on_prior(fit) & ~(exact & few) | ("state_weights" in fit)
        if few or (fit.sizes["feature"] <= _PROFILE_WEIGHTS and not leaning.any()):
            variables = self._profile(ends)
        elif sample:
            variables = profile.intervals(fit.expand_dims("profile"), fit, 1.0, self.case.mdp.features)
            variables = {name: x for name, x in variables.items() if name.startswith(("weights", "reward"))}
            if "state_weights" in fit:  # the covariance leaves those out
                variables |= {f"reward_{side}": fit["reward"].variable * np.nan for side in _SIDES if variables}
        if replicates and not leaning.all():
            for name, bound in self._bootstrap(split, replicates, np.array([self.best])).items():
                variables[name] = (
                    _SIDES[name.rpartition("_")[2]](variables[name], bound) if name in variables else bound
                )
        if leaning.any():
            variables |= self._from_prior(variables, leaning.variable, few, sample, split.seed)
        return variables

    def _prior(self) -> Prior:
        return Prior.with_penalty(Penalty(*self.batch.take(self.settings, np.array([self.best]))["prior"][0]))

    def _profile(self, ends: tuple[float, float]) -> dict[str, Any]:
        fit, tried = self.fit, self.batch.take(self.settings, self.timescales())
        tried, effect = {name: x for name, x in tried.items() if name != "prior"}, float(fit["discount_design_effect"])
        if len(tried["discount"]) == 1 or "learned_discount" in fit:
            found = profile.intervals(fit.expand_dims("profile"), fit, 1.0, self.case.mdp.features)
            return {name: x for name, x in found.items() if name.startswith(("weights", "reward"))}

        def objective(discounts: Floats) -> Floats:
            fits = self.refit(False, discount=discounts)
            return fits["objective"].where(fits["converged"], -np.inf).values

        if "horizon" not in tried:
            drop = effect * float(profile.critical(fit)) ** 2 / 2
            tried = {"discount": profile.discounts_within(objective, np.unique(tried["discount"]), ends, drop)}
        return profile.intervals(self.refit(True, None, **tried), fit, effect, self.case.mdp.features)

    def _from_prior(
        self, others: dict[str, Any], leaning: xr.Variable, few: bool, sample: bool, seed: int
    ) -> dict[str, Any]:
        case, variables = self.case, dict[str, Any]()
        if few:  # a weight with no bound follows the prior out, by about the log of its width
            prior = self._prior()
            wider = self.refit(False, prior=[replace(prior, scale=prior.scale * k).penalty for k in (1e2, 1e4)])
            sizes = 1 if case.features is None else np.ptp(case.features.reshape(len(case.features), -1), axis=1)
            drift = wider["weights"].diff("profile")[0].variable * sizes
            variables["unbounded"] = (np.sign(drift) * (leaning & (abs(drift) > 1))).astype(np.int8)
        steps = int(self.fit["horizon"]) if "horizon" in self.fit else None
        method = case.method.posterior(case.mdp.dynamics, case.n_weights, steps, seed) if sample else None
        if sample and method is None:  # too large to sample: Laplace's intervals stand
            return variables
        drawn = xr.Dataset() if method is None else self.refit(False, replace(case, method=method))
        for name in (f"{table}_{side}" for table in ("weights", "reward") for side in _SIDES):
            if name in others:
                bound = drawn[name].variable if name in drawn else others[name] * np.nan
                variables[name] = bound.where(leaning, others[name]) if "feature" in bound.dims else bound
        kept = [str(name) for name in drawn if str(name).endswith("_draws") or name in ("r_hat", "by_nuts")]
        variables |= {name: drawn[name].variable for name in kept}
        if method is not None:
            variables["weights_se"] = drawn["weights_se"].variable.where(leaning, self.fit["weights_se"].variable)
            variables["posterior_status"] = drawn["status"].variable
        return variables

    def _ends_of_plausible(self) -> Indices:
        """Weights move with the timescale, so an interval spans those at the best, shortest and longest ones."""
        cells = self.timescales()
        cells = cells[self.plausible.reshape(len(cells), -1).any(1)]
        taken = self.batch.take(self.settings, cells)
        order = np.lexsort([taken[name] for name in ("discount", "horizon") if name in taken])
        return np.unique([self.best, *cells[order[[0, -1]]]])

    def _bootstrap(self, split: Split, replicates: int, turns: Indices) -> dict[str, Any]:
        case, names = self.case, [name for name in ("weights", "reward") if name in self.fit]
        if not names:
            return {}
        kernel, units = cases.fit_kernel(case.method, case.mdp, self.settings), len(split.fold)
        times = np.random.default_rng([split.seed, 1]).multinomial(units, np.full(units, 1 / units), replicates)
        counting, batch, settings = tallies(case, split, kernel, self.settings), self.batch, self.settings

        def cells(indices: Indices) -> Any:
            taken = batch.take(settings, turns[indices // replicates])
            places = zip(indices % replicates, cases.horizons_of(taken), strict=True)
            return taken | {"counts": np.stack([counting[horizon](times[at]) for at, horizon in places])}

        keep = cases.keeping(lambda name: name in (*names, "status"))
        outputs = by_name(run([cases.fit_job([case], replicates * len(turns), cells, kernel, keep)], self.runtime)[0])
        # A replicate whose likelihood has no maximum belongs in the tail, and so is kept.
        kept = status.usable(outputs["status"]) | (outputs["status"] == Status.UNBOUNDED)
        variables: dict[str, Any] = {"bootstrap_failures": int((~kept).sum())}
        turn = np.flatnonzero(kept) // replicates
        for name in names if kept.any() else ():
            drawn, dims = outputs[name][kept], self.fit[name].dims
            bounds = [
                np.quantile(drawn[turn == at], [0.025, 0.975], axis=0, method="weibull") for at in np.unique(turn)
            ]
            # No resample visits a state that the log does not, so their agreement there says nothing.
            visited = xr.Variable(dims[0], self.fit["decisions"].values > 0) if case.features is None else True
            tabular = case.method.linear or name == "reward"
            for side, pick in _SIDES.items():
                bound = xr.Variable(dims, pick.reduce(bounds, axis=(0, 1)))
                variables[f"{name}_{side}"] = bound.where(visited) if tabular else bound
        return variables
