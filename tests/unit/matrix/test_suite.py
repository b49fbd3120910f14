import pytest

from support.git import git
from torchkiln.building.spec import build_spec
from torchkiln.gate.identity import gate_id
from torchkiln.matrix import suite

FILES = {"tests/test_a.py": "a", "tests/data/b c.txt": "b", "tests/__pycache__/a.pyc": "", "conftest.py": ""}


def names(row):
    return [file.name for file in row.claims.suite.files]


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ('["./tests/", "tests/test_a.py"]', ["tests/data/b c.txt", "tests/test_a.py"]),
        ("'tests\\data'", ["tests/data/b c.txt"]),
        ('"**/*.py*"', ["conftest.py", "tests/test_a.py"]),
    ],
)
def test_files_folders_and_globs(row_with, typed, found):
    assert names(row_with(f'test = "true"\ntest_files = {typed}', FILES)) == found


def test_a_folder_above_versions_toml(tmp_path):
    (tmp_path / "docker").mkdir()
    (tmp_path / "a.py").write_text("")
    assert [file.name for file in suite.read_test_files(tmp_path / "docker", ["../a.py"], [])] == ["a.py"]


def test_secrets_and_what_git_ignores_stay_behind_unless_that_is_named(row_with, tmp_path):
    git(tmp_path, "init", "-q")
    files = {".gitignore": ".env\nout/\n", "t/.env": "", "t/out/x": "", "t/a": "", "token": "", "Dockerfile": "FROM a"}
    (tmp_path / "t").mkdir()
    (tmp_path / "t/link").symlink_to("../token")
    (tmp_path / "t/circle").symlink_to(".")
    lines = 'dockerfile = "Dockerfile"\nsecrets = "id=token,src=token"\ntest = "true"\ntest_files = '
    assert names(row_with(lines + '"t"', files)) == ["t/a"]
    assert names(row_with(lines + '["t/out", "t/.env"]', files)) == ["t/.env", "t/out/x"]


def test_a_change_retests_and_does_not_rebuild(row_with, tmp_path):
    def state(files=None):
        row = row_with('test = "true"\ntest_files = "tests"', files)
        return build_spec(row, None).recipe, gate_id(row.claims)

    states = [state(FILES), state({"tests/test_a.py": "b"}), state({"tests/new": ""})]
    (tmp_path / "tests/new").chmod(0o755)
    states.append(state())
    assert state({"tests/__pycache__/b.pyc": "", "tests/new": ""}) == states[-1]
    assert {recipe for recipe, _ in states} == {build_spec(row_with(), None).recipe}
    assert len({gate for _, gate in states}) == 4


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        ('test = "a"\ntest_files = "test"', 'Did you mean "tests"?'),
        ('test = "a"\ntest_files = "*.rs"', "no file to copy"),
        ('test = "a"\ntest_files = "/etc"', "not relative"),
        ('test = "a"\ntest_files = "big"', "more than"),
        ('test_files = "tests"', "there is no test"),
        ('test = "a"\ntest_packages = "pytest"\ndockerfile = "Dockerfile"', "installs no packages"),
    ],
)
def test_mistakes(refusal_of, monkeypatch, lines, says):
    monkeypatch.setattr(suite, "MAX_BYTES", 10)
    assert says in refusal_of(lines, FILES | {"big": "x" * 11, "Dockerfile": "FROM a"})


@pytest.mark.parametrize(
    ("pattern", "found"),
    [*((each, ["t/a", "t/b/c"]) for each in ("t/*", "t/**", "t/**/*", "[lt]*/**")), ("t/out/*", ["t/out/x"])],
)
def test_a_glob_leaves_out_what_its_folder_does(row_with, tmp_path, pattern, found):
    git(tmp_path, "init", "-q")
    files = dict.fromkeys(["t/a", "t/key", "t/b/c", "t/b/key", "t/out/x", "locks/a.txt"], "")
    assert names(row_with(f'test = "true"\ntest_files = "{pattern}"', files | {".gitignore": "key\nout/"})) == found
