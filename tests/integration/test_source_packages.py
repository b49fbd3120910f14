"""`source_packages` with a real engine and registry. torch and nvcc are stand-ins: tests/full has real ones."""

from support.contents import wheel_layers
from support.in_process import run_here
from support.source_project import facts, images, index, project, run, wheels_in
from support.sources import (
    add_sdist,
    commit,
    compiled,
    git_server,
    source,
)
from torchkiln.pipeline.decide import STALE_LOCK

__all__ = ["images", "index", "project"]  # fixtures
PULL_REQUEST = {"GITHUB_EVENT_NAME": "pull_request"}


def test_each_kind_is_compiled_once_and_only_its_wheel_is_in_the_image(project, index, repository, tmp_path):
    look = (
        "import socket, psutil\n"
        "facts.update(interfaces=[name for _, name in socket.if_nameindex() if name.startswith('e')],"
        " secrets=os.path.exists('/run/secrets'), nvcc=subprocess.check_output(['nvcc'], text=True))"
    )
    add_sdist(index, "flash-attn", "2.0", source("flash-attn", "2.0", ["einops", "torch"], step_py=look))
    locked = commit(tmp_path / "git/ops", source("ops"), tag="v2")
    with git_server(tmp_path / "git") as url:
        ops = f'{{ package = "ops @ git+{url}/ops@v2", env = {{ A = "{{cuda}} $b", MAX_JOBS = 7 }} }}'
        project.edit("versions.toml", '"./kernels"', f'"./kernels", "flash_attn", {ops}')
        project.run("lock").expect(0)
        commit(tmp_path / "git/ops", {"step.py": "1 / 0"}, tag="v2")  # too late: the commit is locked
        first = run(project, "push-all", "--locked")
    assert compiled(first) == ["flash-attn", "kernels", "ops"]
    image = first.row["image"]
    seen = facts(project, image, "flash_attn")
    assert (seen["torch"], seen["interfaces"], seen["secrets"]) == ("2.1.0", [], False) and "12.1" in seen["nvcc"]
    assert seen["env"].items() >= {"TORCH_CUDA_ARCH_LIST": "8.0", "FLASH_ATTN_CUDA_ARCHS": "80"}.items()
    assert facts(project, image, "ops")["env"].items() >= {"A": "12.1 $b", "MAX_JOBS": "7"}.items()
    listing = project.docker("run", "--rm", image, "sh", "-c", "ls /usr/local /opt/torchkiln/lib/*/site-packages")
    assert "einops" in listing and not any(name in listing for name in ("cuda", "psutil", "ninja"))
    assert wheel_layers(project, image).keys() >= {"flash-attn", "kernels", "ops"}
    label = project.docker("inspect", '--format={{index .Config.Labels "io.torchkiln.wheels"}}', image)
    assert set(label.split(",")) == wheels_in(repository) and len(wheels_in(repository)) == 3
    project.docker("rmi", image)

    # With no state, and the other flavor.
    other = project.clone(tmp_path / "other", {})
    other.edit("versions.toml", "[[matrix]]", 'packages = "small"\nmax_age = 3\n[[matrix]]')
    other.edit("versions.toml", '"one"', '"two"\nflavor = "devel"')
    other.edit("versions.toml", "MAX_JOBS = 7", "MAX_JOBS = 1")
    with git_server(tmp_path / "git") as moved:
        other.edit("versions.toml", f"{url}/ops@v2", f"{moved}/ops@{locked[:10]}")
        other.run("lock").expect(0)
    second = run(other, "build")
    assert compiled(second) == [] and "tools" not in second.err
    assert facts(other, second.row["image"], "flash_attn") == seen
    run_here(other, "clean", "--file=versions.toml")


def test_no_other_run_takes_what_a_pull_request_or_staging_holds(project, repository):
    staging = f"{repository}-staging"
    project.env["TORCHKILN_STAGING"] = staging
    theirs = run(project, "stage", **PULL_REQUEST)
    assert compiled(theirs) == ["kernels"] and not wheels_in(repository) and not wheels_in(staging)
    their_run = facts(project, theirs.row["image"], "kernels")["run"]

    ours = run(project, "build")  # with the same state, engine and builder
    assert compiled(ours) == ["kernels"] and not wheels_in(repository)
    assert facts(project, ours.row["image"], "kernels")["run"] != their_run
    assert compiled(run(project, "push-all")) == []
    assert len(wheels_in(repository)) == 1 and not wheels_in(staging)

    project.edit("versions.toml", '"./kernels"', '"./kernels", "not-locked-yet"')
    status = project.run("status", "--json").expect(0).row
    assert (status["state"], status["reason"]) == ("stale", STALE_LOCK)
