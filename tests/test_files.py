import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxirl as ji
from jaxirl.files.models import read_model, with_feature_table
from jaxirl.files.results import write_csv

CLEAN = "episode,state,action\n1,NA,go\n1,b c,stay\n2,NA,stay\n"
MODEL = "state,action,next_state,probability\nNA,go,b c,1\nNA,stay,NA,1\nb c,stay,b c,0.5\nb c,stay,end,0.5\n"


def saved(tmp_path, text, name="log.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " , ").replace("\n", " \n "),
        CLEAN.replace("\n", "\n\n,,\n"),
        "My log, of state and action\n\n" + CLEAN,
        CLEAN.replace("episode,state,action", "Episode,STATE,Action"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",é\n , , , \n,,,\n"),
        CLEAN.replace("\n", "\r"),
        "episode,state,action\n1,NA,go\n2,NA,stay\n1,b c,stay\n",
    ],
)
def test_logs_as_people_save_them(tmp_path, text):
    demos = ji.Demonstrations.from_table(saved(tmp_path, text))
    assert demos.state.tolist() == ["NA", "b c", "NA"]
    assert demos.action.tolist() == ["go", "stay", "stay"]
    assert demos.lengths.tolist() == [2, 1]


def test_parquet_dataframes_and_named_columns_agree(tmp_path):
    table = pd.DataFrame({"who": [7, 7, 8], "t": [2, 1, 1], "where": [10.0, 3.0, 3.0], "did": ["a", "b", "a"]})
    table.to_parquet(tmp_path / "log.parquet")
    table.to_csv(tmp_path / "log.csv")
    for source in (table, tmp_path / "log.parquet", tmp_path / "log.csv"):
        demos = ji.Demonstrations.from_table(source, state="where", action="did", episode="who", step="t")
        assert demos.state.tolist() == [3, 10, 3]
        assert demos.next_code.tolist() == [1, -1, -1]


def test_missing_marks_among_numbers_are_empty_and_accents_have_one_spelling(tmp_path):
    demos = ji.Demonstrations.from_table(saved(tmp_path, "state,action,next_state\n1,caf\u00e9,2\n2,cafe\u0301,NA\n"))
    assert (demos.states.tolist(), demos.actions.tolist(), demos.next_code.tolist()) == ([1, 2], ["café"], [1, -1])
    with pytest.raises(ji.InputError, match="row 3: the episode cell is empty"):
        ji.Demonstrations.from_table(saved(tmp_path, "episode,state,action\n1,a,b\nnan,a,b\n"))


def test_labels_that_only_look_alike_stay_apart(tmp_path):
    demos = ji.Demonstrations.from_table(saved(tmp_path, "state,action\n007,1\n7,1.0\n1.10,1\n1.1,1\n"))
    assert (len(demos.states), len(demos.actions)) == (4, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode,state\n1,NA\n", "no column 'action'"),
        ("state,Action,ACTION\nNA,go,go\n", "2 columns are called"),
        ("title\n" + CLEAN + "\n2,,go\n", "row 7: the state cell is empty"),
        (CLEAN + "2,moon,go\n", "row 5: state 'moon' is an unknown label"),
        (CLEAN + "2,b c,stay\n", "row 4: the model forbids the step from state 'NA' to 'b c'"),
        (CLEAN + "3,b c,go\n", "row 5: the model does not allow action 'go'"),
        (CLEAN + "3,end,go\n", "row 5: state 'end' is terminal"),
        (CLEAN + "3,NA,go,extra\n", "line 5"),
        ("state,action\nNA,go,extra\n", "line 2"),
        ("state,action,note\nNA,go,\n,,only a note\n", "row 3: the state cell is empty"),
        ("state,action,ended\nNA,go,yes\n", "row 2: the model forbids an ending"),
        ("state,action,ended\nNA,go,maybe\n", "row 2: ended is 'maybe'"),
        ("episode,state,action,ended\n1,b c,stay,1\n1,b c,stay,0\n", "row 2: the episode ends here"),
        ("state,action\n", "no demonstrations"),
        ("", "empty"),
    ],
)
def test_faults_name_the_row_and_the_cause(tmp_path, text, message):
    with pytest.raises(ji.InputError, match=message):
        ji.fit(saved(tmp_path, MODEL, "model.csv"), saved(tmp_path, text), discount=0.9)


def test_a_transition_table_gives_masks_and_names_its_faults(tmp_path):
    mdp = read_model(saved(tmp_path, MODEL))
    assert mdp.states[mdp.dynamics.terminal].tolist() == ["end"]
    assert mdp.dynamics.allowed[:2].tolist() == [[True, True], [False, True]]
    for fault, message in (("0.4", "row 4: .*'b c'.* sum to 0.9"), ("half", "row 5: probability is 'half'")):
        with pytest.raises(ji.InputError, match=message):
            read_model(saved(tmp_path, MODEL.replace("end,0.5", f"end,{fault}")))


def test_feature_tables_are_keyed_by_label(tmp_path):
    mdp = read_model(saved(tmp_path, MODEL))
    featured = with_feature_table(mdp, saved(tmp_path, "State;x;y\nb c;1;2\nNA;3;4\n"))
    assert featured.features.tolist() == [[3, 4], [1, 2], [0, 0]]
    assert featured.feature_names.tolist() == ["x", "y"]
    for rows, message in (
        ("NA,1", "no row for state 'b c'"),
        ("NA,1\nNA,2", "row 3: .* twice"),
        ("moon,1", "row 2: state 'moon'"),
    ):
        with pytest.raises(ji.InputError, match=message):
            with_feature_table(mdp, saved(tmp_path, f"state,x\n{rows}\n"))


def test_npz_models_load_and_pickles_do_not(tmp_path):
    mdp, path = ji.envs.make("machine"), tmp_path / "model.npz"
    matrix = mdp.dynamics.to_sparse()
    np.savez(path, transitions=mdp.dynamics.to_dense(), features=mdp.features, states=mdp.states)
    assert read_model(path).states.tolist() == mdp.states.tolist()
    sparse.save_npz(path, matrix)
    np.testing.assert_allclose(read_model(path).dynamics.to_dense(), mdp.dynamics.to_dense())
    np.savez(path, data=matrix.data, indices=matrix.indices + 99, indptr=matrix.indptr, shape=matrix.shape)
    with pytest.raises(ji.InputError, match="valid sparse matrix"):
        read_model(path)
    np.savez(path, transitions=np.array([{}]))
    with pytest.raises(ji.InputError, match="never loaded"):
        read_model(path)
    np.savez(path, transitions=mdp.dynamics.to_dense(), terminals=np.zeros(12))
    with pytest.raises(ji.InputError, match="unknown array 'terminals'"):
        read_model(path)


def test_text_stays_text_in_a_csv(tmp_path):
    write_csv(pd.DataFrame({"state": ["=1+1", "$x$"], "reward": [-1.0, 2.0]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == ["state,reward", "'=1+1,-1.0", "$x$,2.0"]


def test_visits_are_saved_into_a_new_folder(tmp_path, switch):
    visits = ji.occupancy(switch, np.eye(2), [1, 0], discount=0.5)
    ji.save(visits, tmp_path / "new" / "visits.nc")
    np.testing.assert_allclose(ji.load(tmp_path / "new" / "visits.nc").visits, [[2, 0], [0, 0]])
