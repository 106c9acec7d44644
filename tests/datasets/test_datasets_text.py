import pytest

from skmeta.datasets import load_mini_wiki

TASK = "0\tThe café\n3\tcat unheard cat the\n1\tat\n"
VECTORS = "the 1 0\nat home 9 9\ncafé 0 3\ncat 4 -3e0\nat 0.5 2\n\xa0 7 7\n"
MEANS = [[0.5, 1.5], [3, -2], [0.5, 2]]
SAVERS = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n")).encode(),
    "spaces": lambda text: text.replace("\t", "    ").rstrip("\n").encode(),
}


def load(tmp_path, task=TASK, vectors=VECTORS, save=str.encode):
    (tmp_path / "raw").mkdir(exist_ok=True)
    (tmp_path / "raw" / "0.TXT").write_bytes(save(task))
    (tmp_path / "glove.txt").write_bytes(save(vectors))
    return load_mini_wiki(tmp_path, word_vectors=tmp_path / "glove.txt").tasks[0]


@pytest.mark.parametrize("form", SAVERS)
def test_a_text_is_the_mean_of_its_known_words_however_the_files_were_saved(tmp_path, form):
    task = load(tmp_path, save=SAVERS[form])
    assert task.X_support.tolist() == MEANS
    assert task.y_support.tolist() == [0, 3, 1] and task.X_query is None


def test_labels_written_by_table_tools_are_understood(tmp_path):
    (tmp_path / "0.tsv").write_text('"0"\t"a "" b"\n1.0\tc\n2\t" d "\n')
    (task,) = load_mini_wiki(tmp_path).tasks
    assert task.X_support == ['a " b', "c", '" d "'] and task.y_support.tolist() == [0, 1, 2]


def test_a_word2vec_header_is_skipped_and_exact_case_comes_first(tmp_path):
    task = load(tmp_path, vectors=f"7 2\n{VECTORS}The 2 1\n")
    assert task.X_support.tolist() == [[1, 2], *MEANS[1:]]


def test_a_text_of_unknown_words_becomes_zeros_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="1 of 4 texts have no word"):
        assert load(tmp_path, TASK + "2\tunheard").X_support.tolist() == [*MEANS, [0, 0]]


def test_without_vectors_tasks_hold_texts_in_numerical_order(tmp_path):
    for name in ["raw/10.txt", "raw/9.txt", "raw/._9.txt", "raw/9.txt~", "raw/README", "bal/1.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"1\tfrom {name}\n")
    data = load_mini_wiki(tmp_path)
    assert data.filenames.tolist() == ["raw/9.txt", "raw/10.txt"]
    assert [task.X_support for task in data.tasks] == [["from raw/9.txt"], ["from raw/10.txt"]]


@pytest.mark.parametrize(
    "names, message",
    [
        (["notes.txt"], "no task files"),
        (["train/1.txt", "test/1.txt"], "in 2 folders, such as test and train"),
        (["1.txt", "1.bak"], "same task number"),
    ],
)
def test_an_unclear_layout_is_explained(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1\tword\n")
    with pytest.raises(ValueError, match=message):
        load_mini_wiki(tmp_path)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"task": "\nlabel\ttext\n" + TASK}, r"0\.TXT, line 2 is 'label.*integer label"),
        ({"task": TASK + "2\t\n"}, "line 4 is '2'; expected"),
        ({"task": "\n"}, r"0\.TXT is empty"),
        ({"save": lambda text: text.encode("cp1252")}, r"0\.TXT is not UTF-8"),
        ({"save": lambda text: text.encode("utf-16")}, "Save it as UTF-8"),
        ({"vectors": "the 1 0\ncat 1\n"}, "line 2 has 1 numbers, but the first line has 2"),
        ({"vectors": "the 1 0\ncat 1 2 3\n"}, "line 2 has 3 numbers"),
        ({"vectors": VECTORS + "zebra 0."}, "line 7 has 1 numbers"),
        ({"vectors": "the 0,5 1\n"}, "line 1 holds '0,5'"),
        ({"vectors": "the 1 0\ncat nan 1\n"}, "line 2 holds 'nan'"),
        ({"vectors": "der 1 0\n"}, "none of the texts' words"),
        ({"vectors": ""}, "holds no vectors"),
        ({"vectors": "PK\3\4\0\0"}, "if it is an archive, unpack it"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **change)
