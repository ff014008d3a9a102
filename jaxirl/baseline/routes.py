"""The recursive logit in SciPy: one factorisation for all goals, and L-BFGS on its exact gradient."""

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import splu

from jaxirl.baseline.planning import Floats
from jaxirl.shapes import HostArray


def recursive_logit(
    source: HostArray, target: HostArray, features: Floats, trips: list[HostArray], start: Floats
) -> tuple[Floats, float]:
    """The weights and the log-likelihood. A trip is its places, and `features` has a row for each move."""
    size = int(max(source.max(), target.max())) + 1
    number = sparse.csr_array((np.arange(len(source)), (source, target)), (size, size))
    taken = number[np.concatenate([trip[:-1] for trip in trips]), np.concatenate([trip[1:] for trip in trips])]
    totals, origins = features[taken].sum(0), np.array([trip[0] for trip in trips])
    goals, column = np.unique([trip[-1] for trip in trips], return_inverse=True)
    units = np.zeros((size, len(goals)), order="F")
    units[goals, np.arange(len(goals))] = 1

    def loss(weights: Floats) -> tuple[float, Floats]:
        odds = np.exp(features @ weights)
        factors = splu(sparse.eye_array(size, format="csc") - sparse.csc_array((odds, (source, target)), (size, size)))
        z = np.ascontiguousarray(factors.solve(units))
        first, last = z[origins, column], z[goals[column], column]
        if not (np.minimum(first, last) > 0).all():  # no values exist here
            return 1e3 * len(taken), np.zeros(len(weights))
        pulls = np.zeros_like(units)
        np.add.at(pulls, (np.append(origins, goals[column]), np.tile(column, 2)), np.append(1 / first, -1 / last))
        adjoint = np.ascontiguousarray(factors.solve(pulls, "T"))
        flow = odds * np.einsum("eg,eg->e", adjoint[source], z[target])
        return float(np.log(first / last).sum() - totals @ weights), flow @ features - totals

    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B")
    return found.x, -float(found.fun)
