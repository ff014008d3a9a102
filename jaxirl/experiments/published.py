"""The figures that the reproductions are compared with."""

# Mean wrong states over 10 environments from the effective-horizon paper's published code, by task and coverage.
LP_DISCOUNTS = (0.05, 0.35, 0.6, 0.8, 0.99)
LP_ERRORS = {
    ("gridworld-simple", 0.1): (65.2, 63.2, 41.5, 45.8, 51.5),
    ("gridworld-simple", 0.3): (47.2, 44.4, 38.6, 51.1, 57.7),
    ("gridworld-simple", 0.5): (31.7, 32.7, 31.4, 41.9, 54.8),
    ("gridworld-simple", 0.8): (11.9, 12.6, 13.6, 23.0, 44.3),
    ("gridworld-hard", 0.1): (156.7, 153.3, 110.1, 117.2, 127.3),
    ("gridworld-hard", 0.5): (78.3, 80.2, 77.9, 92.3, 111.9),
    ("objectworld-linear", 0.1): (68.1, 68.1, 56.1, 63.0, 63.4),
    ("objectworld-linear", 0.3): (43.8, 43.5, 39.4, 55.1, 60.0),
    ("objectworld-linear", 0.5): (27.0, 27.5, 27.3, 42.1, 60.2),
    ("objectworld-linear", 0.8): (8.3, 10.0, 13.9, 28.0, 60.8),
    ("objectworld-nonlinear", 0.1): (75.0, 74.0, 63.0, 60.8, 62.4),
    ("objectworld-nonlinear", 0.3): (47.4, 51.7, 48.0, 46.4, 50.2),
    ("objectworld-nonlinear", 0.5): (29.7, 38.3, 35.4, 34.2, 45.6),
    ("objectworld-nonlinear", 0.8): (9.3, 16.1, 19.0, 23.4, 45.9),
}
MAXENT_HORIZONS = (4, 8, 12, 20)
MAXENT_ERRORS = {
    ("gridworld-simple", 0.4): (42.3, 40.7, 46.7, 50.3),
    ("gridworld-simple", 1.6): (39.5, 36.4, 30.1, 30.9),
    ("objectworld-linear", 0.4): (21.1, 24.5, 31.9, 36.9),
    ("objectworld-linear", 1.6): (17.7, 17.1, 21.1, 27.3),
    ("objectworld-nonlinear", 0.4): (40.7, 39.1, 39.5, 41.0),
    ("objectworld-nonlinear", 1.6): (39.0, 35.8, 35.6, 36.9),
}
ENVIRONMENTS = 10

# The AceIRL paper's Table A.1: samples to regret 0.4, as (mean, standard error) over 50 seeds, by
# environment and episodes a round. None marks a cell that the table does not have.
TABLE_STRATEGIES = ("uniform", "travel-paper", "random", "greedy", "aceirl-paper")
TABLE_A1 = {
    ("four-paths", 50): ((1900, 71), (1560, 76), (17840, 1886), (24180, 1747), (10780, 1369)),
    ("four-paths", 100): (None, (2000, 0), None, (32760, 2172), (14080, 1603)),
    ("four-paths", 200): (None, (4000, 0), None, (52000, 4057), (16160, 2033)),
    ("double-chain", 50): ((1980, 66), (1120, 46), (23640, 2195), (16240, 842), (11580, 870)),
    ("double-chain", 100): (None, (2000, 0), None, (22200, 1329), (15440, 1031)),
    ("double-chain", 200): (None, (4000, 0), None, (37200, 1664), (20400, 1629)),
    ("random-mdp", 1): ((22, 1), (27, 1), (22, 1), (23, 1), (21, 1)),
    ("chain", 1): ((78, 2), (76, 4), (161, 8), (153, 8), (142, 9)),
    ("obstacle-grid", 1): ((43, 2), (35, 2), (45, 2), (46, 3), (48, 2)),
}
