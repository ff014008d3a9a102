"""The linear programs, as sparse matrices for HiGHS."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from jaxirl.baseline.planning import Floats, chain, flat
from jaxirl.shapes import Transitions


def _leads(matrix: Any, expert: Floats) -> tuple[Any, Any, Any]:
    """The expert's transitions, its leads over each distinct rival action, and the state of each lead."""
    taken = chain(matrix, expert)
    state, action = np.nonzero((expert == 0) & expert.any(1, keepdims=True))
    leads = taken[state] - matrix[state * expert.shape[1] + action]
    distinct = abs(leads).sum(1) > 1e-14
    return taken, leads[distinct], state[distinct]


def _links(state: Any) -> tuple[Any, int]:
    """The matrix that gives each lead its state's helper variable."""
    held, helper = np.unique(state, return_inverse=True)
    return sparse.csr_array((np.ones(len(state)), (np.arange(len(state)), helper)), (len(state), len(held))), len(held)


def paper_program(
    transitions: Transitions, counts: Floats, discount: float, margin: float = 1e-3, l1_penalty: float = 0.0
) -> tuple[dict[str, Any], Any]:
    """The arguments for `linprog`, and the matrix that turns the values in its solution into a reward."""
    matrix, n_states = sparse.csr_array(flat(transitions)), len(counts)
    top = (counts == counts.max(1, keepdims=True)) & (counts > 0)
    taken, leads, state = _leads(matrix, 1.0 * top * (top.sum(1, keepdims=True) == 1))
    links, n_leads = _links(state)
    identity = sparse.eye_array(n_states)
    to_reward = identity - discount * taken
    blocks = [[-leads, links], [to_reward, None], [-to_reward, None]]
    limits = [np.zeros(len(state)), np.ones(2 * n_states)]
    cost, ranges = ([np.zeros(n_states), -np.ones(n_leads)], [(None, None)] * n_states + [(margin, None)] * n_leads)
    if l1_penalty:
        blocks = [[*row, None] for row in blocks] + [[to_reward, None, -identity], [-to_reward, None, -identity]]
        limits.append(np.zeros(2 * n_states))
        cost.append(np.full(n_states, l1_penalty))
        ranges += [(None, None)] * n_states
    program = {
        "c": np.concatenate(cost),
        "A_ub": sparse.block_array(blocks),
        "b_ub": np.concatenate(limits),
        "bounds": ranges,
    }
    return program, to_reward


def lp_paper(
    transitions: Transitions, counts: Floats, discount: float, margin: float = 1e-3, l1_penalty: float = 0.0
) -> tuple[Floats, float, bool]:
    """A vertex's reward, the objective, and whether the margin had to be dropped. `counts` is `[S, A]`."""
    program, to_reward = paper_program(transitions, counts, discount, margin, l1_penalty)
    result = linprog(**program, method="highs")
    if result.status == 2 and margin:
        return *lp_paper(transitions, counts, discount, 0.0, l1_penalty)[:2], True
    if not result.success:
        raise RuntimeError(result.message)
    return to_reward @ result.x[: len(counts)], -result.fun, False


def lp(transitions: Transitions, counts: Floats, discount: float, slack_cost: float = 0.1) -> tuple[Floats, float]:
    """The values and the objective of `jaxirl.LP(tie_break=0)`."""
    matrix, (n_states, n_actions) = sparse.csr_array(flat(transitions)), counts.shape
    shown = counts > 0
    _, leads, state = _leads(matrix, shown / np.maximum(shown.sum(1, keepdims=True), 1))
    links, n_slacks = _links(state)
    own = sparse.eye_array(n_states, format="csr")[np.repeat(np.arange(n_states), n_actions)]
    result = linprog(
        np.concatenate(
            [np.full(n_states, (1 - discount) / (slack_cost * n_states) * shown.any(1).mean()), np.ones(n_slacks)]
        ),
        A_ub=-sparse.block_array([[leads, links], [own - discount * matrix, None]]),
        b_ub=np.concatenate([-np.ones(len(state)), np.zeros(own.shape[0])]),
    )
    if not result.success:
        raise RuntimeError(result.message)
    return result.x[:n_states], result.fun
