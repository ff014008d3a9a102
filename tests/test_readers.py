"""The example's three tables, as people save them."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracles import random_transitions

import jaxirl as ji
from jaxirl import baseline


def accented(table):
    return table.replace({"wear 03": "très usé – 3"})  # noqa: RUF001


def as_text(table, **options):
    return table.to_csv(index=False, **options)


def with_title(table, path):
    with pd.ExcelWriter(path.with_suffix(".xlsx")) as book:
        pd.DataFrame({"About": ["state of the fleet"]}).to_excel(book, sheet_name="About", index=False)
        table.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=1)


def with_rows(table, change):
    lines = as_text(table).splitlines()
    return "\n".join([lines[0], *map(change, range(1, len(lines)), lines[1:])])


SAVED = {
    "a quoted title of three lines": lambda table, _: '"Fleet\nstate, action\n2024"\n' + as_text(table),
    "a title padded with separators": lambda table, _: "Fleet;;\n;;\n" + as_text(table, sep=";"),
    "Windows-1252": lambda table, _: as_text(table).encode("cp1252"),
    "UTF-16 with tabs": lambda table, _: as_text(table, sep="\t").encode("utf-16"),
    "decimal commas": lambda table, _: as_text(table, sep=";", decimal=","),
    "quoted decimal commas": lambda table, _: as_text(table, decimal=","),
    "quotes after spaces": lambda table, _: as_text(table, quoting=1).replace('","', '", "'),
    "remarks": lambda table, _: as_text(table.assign(seen=np.where(table.index % 7 == 0, "yes, by\nme", ""))),
    "remarks only where there are some": lambda table, _: with_rows(
        table, lambda n, line: line + ",ok" * (n == 3)
    ).replace("\n", ",note\n", 1),
    "trailing commas": lambda table, _: with_rows(table, lambda n, line: line + "," * (n % 3)),
    "R's write.csv": lambda table, _: table.set_axis(table.index + 1).to_csv(quoting=2),
    "R's write.table": lambda table, _: with_rows(table, lambda n, line: f'"{n}",{line}'),
    "a repeated header": lambda table, _: as_text(table[:20]) + "\ufeff" + as_text(table[20:]),
    "xlsx": with_title,
}


@pytest.mark.parametrize("form", SAVED)
def test_each_form_reads_as_the_clean_file(example, tmp_path, form):
    paths = []
    for name, table in zip(("log", "model", "features"), map(accented, example), strict=True):
        content = SAVED[form](table, path := tmp_path / f"{name}.csv")
        paths.append(path.with_suffix(".xlsx") if content is None else path)
        path.write_bytes(content.encode() if isinstance(content, str) else content or b"")
    log, model, features = map(accented, example)
    pd.testing.assert_frame_equal(ji.read_log(paths[0]).to_table(), ji.read_log(log).to_table())
    np.testing.assert_allclose(ji.read_model(paths[1]).dynamics.to_dense(), ji.read_model(model).dynamics.to_dense())
    xr.testing.assert_allclose(ji.read_features(paths[2]), ji.read_features(features))


def saved(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_numbers_in_other_spellings(tmp_path):
    text = "state;a;b;c;d\nx;25%;TRUE;1.234,5;1/4\ny;\u22122,5 %;false;1.000;1e-1\n"
    assert ji.read_features(saved(tmp_path, text)).values.tolist() == [[0.25, 1, 1234.5, 0.25], [-0.025, 0, 1000, 0.1]]
    doubtful = saved(tmp_path, "state;a\nx;1,234\n")
    with pytest.raises(ji.InputError, match=r"row 2: a is '1,234'.*decimal="):
        ji.read_features(doubtful)
    assert [ji.read_features(doubtful, decimal=mark).item() for mark in ",."] == [1.234, 1234]
    assert ji.read_features(saved(tmp_path, "state;a\nx;1.234\n")).item() == 1.234
    for text, message in (
        ("state,a\nx,1\ny,about 2\n", "row 3: a is 'about 2'"),
        ("state,a,colour\nx,1,red\ny,2,red\nz,3,blue\n", "'colour' holds words"),
    ):
        with pytest.raises(ji.InputError, match=message):
            ji.read_features(saved(tmp_path, text))


def test_a_stray_quote_loses_no_rows(tmp_path):
    with pytest.raises(ji.InputError, match="EOF inside string"):
        ji.read_log(saved(tmp_path, 'state,action,note\na,b,"see\nc,d,\n'))
    assert len(ji.read_log(saved(tmp_path, 'state,action,note\na,b,5" wide\nc,d,\n'))) == 2


@pytest.mark.parametrize(("typed", "fine"), [("0.333", True), ("33%", True), ("0.330", False), ("0.3", False)])
def test_probabilities_may_be_off_by_the_rounding_that_they_show(tmp_path, typed, fine):
    path = saved(tmp_path, "state,action,next_state,probability\n" + "".join(f"a,go,{to},{typed}\n" for to in "abc"))
    if fine:
        np.testing.assert_allclose(ji.read_model(path).dynamics.to_dense()[0], 1 / 3)
    else:
        with pytest.raises(ji.InputError, match=r"row 2: .* sum to 0\.9"):
            ji.read_model(path)


def test_the_order_of_a_logs_rows(example):
    log, _, features = example
    numbered = log.assign(step=log.groupby("episode").cumcount())
    expected = ji.fit(None, log, features=features, discount=0.8).weights
    assert expected.sel(feature="wear") < -3
    xr.testing.assert_allclose(ji.fit(None, numbered[::-1], features=features, discount=0.8).weights, expected)
    dated = log.assign(Date=pd.Timestamp("2024-01-20") + pd.to_timedelta(numbered["step"], "D"))[::-1]
    with pytest.raises(ji.InputError, match="not in the order of 'Date'"):
        ji.read_log(dated)
    np.testing.assert_array_equal(ji.read_log(dated, step="date").state, log["state"])
    assert len(ji.read_log(log.assign(time=np.random.default_rng(0).random(len(log))))) == len(log)  # a duration
    with pytest.raises(ji.InputError, match="this step twice"):
        ji.read_log(pd.concat([numbered, numbered]))


def test_joined_files_must_not_share_episodes_or_reorder_columns(example, tmp_path):
    log = example[0]
    with pytest.raises(ji.InputError, match="row 4003: this episode also stands above"):
        ji.read_log(saved(tmp_path, as_text(log) * 2))
    with pytest.raises(ji.InputError, match="row 42: the header repeats, with its columns in another order"):
        ji.read_log(saved(tmp_path, as_text(log[:40]) + as_text(log[40:].iloc[:, ::-1])))


@pytest.mark.parametrize("slip", ["Wear 11", "wear11", "waer 11", "wer 11", "wear 011", "wear_11"])
def test_a_mistyped_next_state_is_refused(example, slip):
    log, model, features = example
    model = model.copy()
    model.loc[(model["next_state"] == "wear 11").idxmax(), "next_state"] = slip
    with pytest.raises(ji.InputError, match=rf"row \d+: .*'{slip}'.* slip for 'wear 11'"):
        ji.fit(model, log, features=features, discount=0.8)


def test_real_terminal_states_still_work(example):
    _, model, features = example
    for name in ("wear 12", "scrapped"):
        mdp = ji.read_model(model.replace({"next_state": {"wear 11": name}}))
        assert mdp.states[mdp.dynamics.terminal].tolist() == [name]
    cars = pd.DataFrame({"state": "old", "action": ["a", "b"], "next_state": ["old", "sold"], "probability": 1})
    assert ji.read_model(cars).dynamics.terminal.tolist() == [False, True]
    race = cars.replace({"old": "edit", "sold": "exit"})
    with pytest.raises(ji.InputError, match="slip"):
        ji.read_model(race)
    assert ji.read_model(race, terminal=["exit"]).dynamics.terminal.tolist() == [False, True]
    features = pd.DataFrame({"state": ["edit", "exit"], "x": [1, 0]})
    assert ji.fit(race, race[["state", "action"]], features=features, discount=0.5).converged
    with pytest.raises(ji.InputError, match="not among the terminal states"):
        ji.read_model(race, terminal=[])


def test_slips_in_logs_and_features(example):
    log, _, features = example
    for read, table in ((ji.read_log, log), (ji.read_features, features)):
        slipped = table.assign(action=table["action"].mask(table.index == 3, "RUN"))
        with pytest.raises(ji.InputError, match="row 3: 'RUN' is probably a slip for 'run'"):
            read(slipped)
    assert "RUN" in ji.read_features(slipped, check_labels=False).action
    episodes = log["episode"].astype(str)
    assert ji.read_log(log.assign(episode=episodes.mask(log.index == 3, "\uff10"))).n_episodes == 100
    with pytest.raises(ji.InputError, match="row 3: the episode is 'about 0'"):
        ji.read_log(log.assign(episode=episodes.mask(log.index == 3, "about 0")))
    assert len(ji.read_log(log.assign(step="checkout", login_count=log.index))) == len(log)


def test_other_column_names_and_axis_orders(example, jaxirl):
    log, model, features = example
    expected, mdp = ji.fit(model, log, features=features, discount=0.8), ji.read_model(model)
    log.to_csv("log.csv", index=False)
    model.set_axis(["from", "do", "to", "p"], axis=1).to_csv("model.csv", index=False)
    features.rename(columns={"state": "at", "action": "do"}).to_csv("features.csv", index=False)
    for order, axes in (("ASS", (1, 0, 2)), ("SSA", (0, 2, 1))):
        np.savez(order, P=mdp.dynamics.to_dense().transpose(axes), states=mdp.states, actions=mdp.actions)
    rest = "--features features.csv --feature-column state=at,action=do --discount 0.8 --bootstrap 0 --overwrite"
    for flags in (
        "model.csv --model-column state=from,action=do,next_state=to --model-column probability=p",
        "ASS.npz --model-column probability=P --order ASS",
        "SSA.npz --model-column probability=P --order SSA",
    ):
        assert jaxirl(f"fit log.csv --model {flags} {rest}")[0] == 0
        np.testing.assert_allclose(ji.load("results/fit").weights, expected.weights)
    assert "no column 'state'" in jaxirl(f"fit log.csv --model model.csv {rest}")[0]
    with pytest.raises(ji.InputError, match="no column 'probability'"):
        ji.solve(model.rename(columns={"probability": "p"}).assign(reward=1), discount=0.8)


def test_a_transition_table_may_end_episodes_and_forbid_actions():
    table = pd.DataFrame({"state": 0, "action": [0, 1, 2], "next_state": 0, "probability": 1})
    plan = ji.solve(table.assign(reward=[1, 5, -np.inf], done=[0, 1, 0]), discount=[0.5, 0.9])
    np.testing.assert_allclose(plan.value[:, 0], [5, 10])


def test_planning_from_a_log(tmp_path):
    transitions, reward = 0.9 * random_transitions(0), np.random.default_rng(0).normal(size=(4, 2))
    mdp = ji.MDP(ji.Dynamics.from_dense(transitions, ending=np.full((4, 2), 0.1)), start=np.full(4, 0.25))
    demos = ji.envs.simulate(mdp, [[1, 0]] + [[0.5, 0.5]] * 3, episodes=300, length=10)
    log = demos.to_table().assign(reward=reward[demos.state, demos.action])
    log.to_csv(tmp_path / "log.csv", index=False)
    counts = np.zeros((4, 2, 5))
    np.add.at(counts, (demos.state, demos.action, log["next_state"].fillna(4).to_numpy(int)), 1)
    counts[0, 1], reward[0, 1] = counts[0, 0], reward[0, 0]  # never tried, so no better than what was
    expected = baseline.policy_iteration((counts / counts.sum(-1, keepdims=True))[..., :4], reward, 0.9)[0]
    for source in (log, tmp_path / "log.csv", ji.read_log(log), ji.read_model(log)):
        plan = ji.solve(source, discount=0.9)
        np.testing.assert_allclose(plan.value, expected)
        assert plan.policy[0, 1] == 0


def test_a_state_of_several_columns(example, jaxirl):
    def split(table):
        for name in {"state", "next_state"} & set(table):
            level, prefix = table[name].str[-2:].astype(int), name.removesuffix("state")
            table = table.assign(**{f"{prefix}x": level // 4, f"{prefix}y": (level % 4).map("y{}".format)}).drop(
                columns=name
            )
        return table

    for name, table in zip(("log", "model", "features"), map(split, example), strict=True):
        table.to_csv(f"{name}.csv", index=False)
    flags = "--state x --state y --model-column state=x,state=y --feature-column state=x,state=y"
    assert jaxirl(f"fit log.csv --model model.csv --features features.csv {flags} --discount 0.8 --bootstrap 0")[0] == 0
    result, expected = ji.load("results/fit"), ji.fit(example[1], example[0], features=example[2], discount=0.8)
    np.testing.assert_allclose(result.policy.sel(state="(1, y2)"), expected.policy.sel(state="wear 06"))
    indexed = split(example[2]).set_index(["x", "y", "action"])
    xr.testing.assert_equal(ji.read_features(indexed), ji.read_features("features.csv", state=["x", "y"]))
    log = split(example[0])
    assert ji.score(result, ji.Demonstrations.from_arrays(log[["x", "y"]], log["action"])).decisions == 4_000


def test_a_continuous_state_is_refused():
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        {"episode": np.arange(10**6) // 50, "state": rng.random(10**6), "action": rng.integers(2, size=10**6)}
    )
    with pytest.raises(ji.InputError, match=r"1,000,000 distinct states.*bins"):
        ji.cross_validate(None, log)


def test_checking_a_long_log_against_a_dense_model_takes_little_memory():
    rng = np.random.default_rng(0)
    mdp = ji.MDP(ji.Dynamics.from_dense(rng.dirichlet(np.ones(500), (500, 4))))
    demos = ji.Demonstrations.from_arrays(
        rng.integers(500, size=10**6), rng.integers(4, size=10**6), np.arange(10**6) // 50
    )
    tracemalloc.start()
    demos.on(mdp)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
