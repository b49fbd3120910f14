"""What of a context is in the recipe, and what the builder gets of it."""

import os
import subprocess
from pathlib import Path

import pytest

from support.project import Project
from torchkiln import load
from torchkiln.building.bases import Base, base_names
from torchkiln.building.builder import prepare
from torchkiln.building.labels import INPUTS, labels_for, staleness
from torchkiln.building.spec import build_spec
from torchkiln.dockerfile.context import context_files
from torchkiln.errors import ConfigError, MachineError
from torchkiln.files import remove_folder
from torchkiln.lock.network import Network

ROW = '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\ndockerfile = "Dockerfile"\n'
FILES = ["README.md", "a b.txt", "req-1.txt", "req-2.txt", "src/a.py", "src/deep/b.py"]


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project").write("versions.toml", ROW).write("Dockerfile", "FROM scratch\nCOPY . /\n")
    for name in FILES:
        project.write(name, "old")
    return project


def spec(project):
    return build_spec(load(project.root / "versions.toml")[0], None)


def given(plan):
    """The folder that buildx is told to build from."""
    bases = {name: Base("", name) for name in base_names(plan.row)}
    return Path(prepare(plan, bases, Network(), plan.row.root.parent / "build").image_command()[-1])


def reason(labels, project):
    stale = staleness(labels, spec(project), None)
    return stale and stale.reason


@pytest.mark.parametrize(
    ("secret", "file"),
    [
        ("id=tok.txt", "tok.txt"),
        ("type=file,ID=tok.txt", "tok.txt"),
        ("type=env,id=tok.txt", "tok.txt"),
        ('id=t,"src=a,b.txt"', "a,b.txt"),
        ('id=t,"Source=a""b"', 'a"b'),
        ("id=t,src=README.md,src=src/../tok", "tok"),
        ("id=t,src=~nouser/t", "~nouser/t"),
        ("id=t,env=PATH,src=!*[a]^", "!*[a]^"),
        ("id=t,src=linked/tok", "src/tok"),
        ("id=t,src=alias", "src/tok"),
    ],
)
def test_a_secrets_file_is_given_to_no_step_under_any_name(project, secret, file):
    project.write(file, "hunter22").write("versions.toml", f"{ROW}secrets = '{secret}'").write(".dockerignore", "!**")
    (project.root / "linked").symlink_to("src")
    (project.root / "alias").symlink_to(file)
    os.link(project.root / file, project.root / "src/hard")
    contents = {path.read_text() for path in given(spec(project)).rglob("*") if path.is_file()}
    assert "old" in contents
    assert "hunter22" not in contents


def test_a_folder_that_holds_only_a_secret_is_still_there_unless_it_is_ignored(project):
    project.write("versions.toml", f'{ROW}secrets = ["id=a,src=conf/a", "id=b,src=keys/b"]')
    project.write("conf/a", "hunter22").write("keys/b", "hunter22").write(".dockerignore", "keys")
    folder = given(spec(project))
    assert list((folder / "conf").iterdir()) == [] and not (folder / "keys").exists()


def test_a_log_that_grows_during_the_run_is_built_as_it_was_hashed(project):
    plan = spec(project)
    project.write("README.md", "old, and then more")
    assert (given(plan) / "README.md").read_text() == "old"


def test_a_shared_folders_setgid_bit_and_a_state_folder_that_cannot_be_made_change_nothing(project, monkeypatch):
    before = spec(project).recipe
    (project.root / "src").chmod(0o2775)
    monkeypatch.setenv("TORCHKILN_STATE", "/dev/null/state")
    assert spec(project).recipe == before


def test_a_url_with_a_variable_reads_nothing(project):
    before = spec(project.write("Dockerfile", "FROM scratch\nADD https://example.com/$V/x /x\n")).recipe
    assert spec(project.write("README.md", "new")).recipe == before


def test_another_rows_secret_stays_out_and_a_clone_without_it_agrees(project):
    project.write("versions.toml", f'{ROW}{ROW.replace("2.0.0", "2.0.1")}secrets = "id=t,src=keys/t"')
    without = spec(project)
    plan = spec(project.write("keys/t", "hunter22"))
    assert plan.recipe == without.recipe
    assert not (given(plan) / "keys").exists()


@pytest.mark.parametrize(
    ("steps", "read"),
    [
        ("RUN cat README.md\nCOPY --from=busybox src /\nCOPY <<E /src\nREADME.md\nE", []),
        ("RUN --mount=type=cache,target=$HOME --mount=from=busybox,target=/a true", []),
        ("COPY --chown=1 /src/deep/ ../README.md src", ["README.md", "src/deep/b.py"]),
        ('ADD ["a b.txt", "/"]\nADD https://example.com/README.md /', ["a b.txt"]),
        ("COPY req-[^1].* s*/*.py /", ["req-2.txt", "src/a.py"]),
        ("COPY --parents src/**/*.py /", ["src/a.py", "src/deep/b.py"]),
        ("ARG V=2 W\nENV F=req-$V.txt\nCOPY $F req-${W}.txt /", ["req-1.txt", "req-2.txt"]),
        ("RUN --mount=type=bind,Source=src/a.py,target=/a true", ["src/a.py"]),
        ("COPY link/b.py /", ["src/deep/b.py"]),
        ("RUN --mount=target=/a true", FILES),
        ("COPY $FROM_THE_BASE /", FILES),
        ("ARG V=src\nFROM scratch\nCOPY $V /", FILES),
    ],
)
def test_only_what_a_step_reads_is_in_the_recipe_and_the_build(project, steps, read):
    project.write("Dockerfile", f"FROM scratch\n{steps}\n").write("versions.toml", f"{ROW}build_args.W = 1")
    (project.root / "link").symlink_to("/src/deep")
    before = spec(project)
    folder = given(before)
    assert [name for name in FILES if (folder / name).exists()] == read
    for name in FILES:
        after = spec(project.write(name, "new"))
        assert (after.recipe != before.recipe) == (name in read), name
        before = after


@pytest.mark.parametrize(
    ("command", "paths"),
    [
        ("echo new >src/a.py", "src/a.py"),
        ("rm req-1.txt; touch né", "né and req-1.txt"),
        ("mkdir src/empty", "src/empty"),
        ("chmod 600 README.md", "README.md"),
        ("chmod 700 src", "src"),
        ("ln -s loop loop", "loop"),
        ("echo '# why' >>Dockerfile", "Dockerfile"),
        ("touch 1 2 3 4 5", "1, 2, 3 and 2 more"),
    ],
)
def test_the_reason_names_what_changed(project, command, paths):
    labels = labels_for(spec(project), {})
    subprocess.run(command, shell=True, cwd=project.root, check=True)
    assert reason(labels, project) == f"the context changed ({paths})"


def test_of_a_large_context_the_labels_stay_small_and_name_a_folder(project):
    for number in range(300):
        project.write(f"src/deep/{number:0120}", "")
    labels = labels_for(spec(project), {})
    assert max(len(name + value) for name, value in labels.items()) < 4096
    assert reason(labels, project.write("src/deep/b.py", "new")) == "the context changed (src/deep)"


def test_a_deeply_nested_label_is_not_torchkilns(project):
    assert reason({INPUTS: "[" * 100_000}, project) == "the image was not built by torchkiln"


@pytest.mark.parametrize("command", ["echo new >src/a.py", "rm src/a.py", "rm src/a.py; mkfifo src/a.py"])
def test_a_file_that_changes_after_the_hash_is_not_built(project, command):
    plan = spec(project)
    subprocess.run(command, shell=True, cwd=project.root, check=True)
    with pytest.raises(MachineError, match=r"src/a\.py changed"):
        given(plan)


def test_the_builder_gets_the_modes_times_and_files_that_were_hashed(project):
    subprocess.run("chmod 751 src; chmod 664 src/a.py; touch -t 200101010000 src/a.py", shell=True, cwd=project.root)
    plan, time = spec(project), (project.root / "src/a.py").stat().st_mtime
    project.write("late", "")
    folder = given(plan)
    project.write("src/a.py", "new")
    assert ((folder / "src/a.py").read_text(), (folder / "src/a.py").stat().st_mtime) == ("old", time)
    assert [(folder / name).stat().st_mode & 0o777 for name in ("src", "src/a.py")] == [0o751, 0o644]
    assert not (folder / "late").exists()


@pytest.mark.parametrize("exception", ["!README.md", "!**/README.md"])
def test_an_unreadable_folder_matters_only_if_it_is_not_ignored(project, monkeypatch, exception):
    def scandir(path, real=os.scandir):
        if Path(path).name == "pg":  # root may read any folder
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    before = spec(project.write(".dockerignore", f"pg\n*.md\n{exception}\n"))
    project.write("pg/data", "")
    monkeypatch.setattr(os, "scandir", scandir)
    assert spec(project).recipe == before.recipe
    with pytest.raises(ConfigError, match="pg in the build context"):
        spec(project.write(".dockerignore", ""))


def test_a_loop_of_links_at_locks_or_a_secret_is_only_a_link(project):
    project.write("versions.toml", f'{ROW}secrets = "id=t,src=t"').write("Dockerfile", "FROM scratch\nCOPY * /\n")
    for name in ("locks", "t"):
        (project.root / name).symlink_to(name)
    assert os.readlink(given(spec(project)) / "t") == "t"


def test_names_are_matched_as_utf_8_in_any_locale(project):
    project.write("né/a", "").write("né/é", "").write(".dockerignore", "né/é")
    project.write("Dockerfile", "FROM scratch\nCOPY né /\n")
    (shown,) = project.run("show", "--json", LC_ALL="C", PYTHONUTF8="0").expect(0).json["rows"]
    assert os.listdir(Path(shown["command"][-1], "né")) == ["a"]


def test_a_very_deep_context_is_copied_and_the_copy_removed(project):
    deep = "d/" * 1100
    subprocess.run(["mkdir", "-p", deep], cwd=project.root, check=True)
    try:
        folder = given(spec(project))
        assert (folder / deep).is_dir()
        remove_folder(folder)
        assert not folder.exists()
    finally:
        subprocess.run(["rm", "-rf", project.root, project.root.parent / "build"], check=True)


@pytest.mark.parametrize(
    ("pattern", "left_out"),
    [
        ("**.py", ["src/a.py", "src/deep/b.py"]),
        ("src/**", ["src/a.py", "src/deep/b.py"]),
        ("src/**/a.py", ["src/a.py"]),
        ("s**.py", []),
        ("req-[!1].txt", ["req-1.txt"]),
        (r"a\ b.txt", ["a b.txt"]),
        ("*a" * 40 + "*b", []),
    ],
)
def test_patterns_mean_what_they_mean_to_docker(project, pattern, left_out):
    project.write("a" * 100, "")
    assert sorted(set(FILES) - set(context_files(project.root, [pattern]))) == left_out


@pytest.mark.parametrize("pattern", ["!", "a[", "a[]", "a[b-]", "a\\"])
def test_a_pattern_that_docker_refuses_is_named(project, pattern):
    with pytest.raises(ConfigError, match=r"\.dockerignore: The pattern .* is not valid"):
        spec(project.write(".dockerignore", pattern))


@pytest.mark.parametrize("key", ["keys/cosign.key", "keys\\cosign.key"])
def test_the_signing_key_of_any_table_stays_out(project, key):
    project.write("versions.toml", f"{ROW}{ROW.replace('2.0.0', '2.0.1')}sign = '{key}'\n")
    without = spec(project).recipe
    project.write("keys/cosign.key", "private")
    assert spec(project).recipe == without
    assert not list(given(spec(project)).rglob("cosign.key"))
