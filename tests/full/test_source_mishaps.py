"""`source_packages` when things go wrong, and on other builders. torch and nvcc are stand-ins."""

from pathlib import Path

from support.in_process import run_here
from support.project import digest_in, registry_get, tags_in
from support.source_project import facts, images, index, project, run, wheels_in
from support.sources import (
    compiled,
    source,
    write_source,
)
from torchkiln.oci import copy
from torchkiln.source_packages import wheel_cache

__all__ = ["images", "index", "project"]  # fixtures


def test_a_failure_shows_the_first_error_moves_no_tag_and_keeps_the_finished_wheels(project, repository):
    error = "/src/kernel.cu(3): error: expected a ;"
    fail = f"print('warning\\n' * 50 + '{error}\\n' + 'later.cu(9): error: more\\n' * 50); raise RuntimeError('ninja')"
    write_source(project.root / "late", source("late", step_py=fail))
    project.edit("versions.toml", '"./kernels"', '"./kernels", "./late"')
    ran = run_here(project, "push-all").expect(1)
    assert any(error in line for line in ran.text.splitlines()[-20:])
    log = Path(ran.text.partition("The whole log is in ")[2].splitlines()[0]).read_text()
    assert log.count("error: more") >= 50
    assert len(tags_in(repository)) == len(wheels_in(repository)) == 1

    kill = "print('g++: fatal error: Killed signal terminated program cc1plus'); raise RuntimeError('ninja')"
    project.write("late/step.py", kill)
    ran = run(project, "push-all", code=3)
    assert "memory" in ran.row["error"]["message"] and compiled(ran) == []
    assert "MAX_JOBS=1\n" in Path(ran.row["error"]["hint"].partition("log is in ")[2]).read_text()

    project.write("late/step.py", "requires.append('helper>=1')")
    ran = run(project, "push-all", code=2)
    assert compiled(ran) == ["late"]
    project.edit("versions.toml", '"./late"', ran.row["error"]["hint"].splitlines()[-1])
    project.edit("versions.toml", "[[matrix]]", 'packages = "late>=9"\n[[matrix]]')
    assert "is version 1.0" in run(project, "push-all", code=2).row["error"]["message"]
    project.edit("versions.toml", "late>=9", "late>=1")
    assert compiled(run(project, "push-all")) == [] and digest_in(repository, "one")


def test_a_tag_that_holds_something_else_is_replaced(project, repository):
    run(project, "push-all")
    [key] = wheels_in(repository)
    project.write("kernels/kernel.cu", "// edited")
    project.run("lock").expect(0)
    new_key = project.run("show").expect(0).out.partition("# The wheel ")[2].split()[0]
    manifest = registry_get(repository, f"manifests/torchkiln-wheel-{key}")
    headers = {"Content-Type": manifest.headers["Content-Type"]}
    assert registry_get(
        repository, f"manifests/torchkiln-wheel-{new_key}", "PUT", data=manifest.content, headers=headers
    ).ok
    ran = run(project, "push-all")
    assert "is not the wheel of kernels" in ran.err and compiled(ran) == ["kernels"]
    assert digest_in(repository, f"torchkiln-wheel-{new_key}") != digest_in(repository, f"torchkiln-wheel-{key}")


def test_a_base_may_bring_nvcc_and_the_builder_may_install_the_wheel(project, images):
    project.edit("versions.toml", f'"{images["base"]}"\ntoolkit = ', "")
    image = run(project, "build", TORCHKILN_LAYERS="engine").row["image"]
    assert facts(project, image, "kernels")["env"]["CUDA_HOME"] == "/usr/local/cuda"


def test_a_toolkit_of_another_cuda_is_refused(project):
    project.edit("versions.toml", '"12.1"\ntorch = "2.1.0"', '"12.4"\ntorch = "2.5.0"\npython = "3.10"')
    assert "has nvcc 12.1, and needs 12.4" in run(project, "build", code=2).row["error"]["message"]


def test_a_cached_wheel_that_has_lost_its_layer_is_compiled_again(project, repository, tmp_path):
    run(project, "push-all")
    [key] = wheels_in(repository)
    layer = registry_get(repository, f"manifests/torchkiln-wheel-{key}").json()["layers"][0]["digest"]
    assert registry_get(repository, f"blobs/{layer}", "DELETE").ok
    ran = run(other := project.clone(tmp_path / "other", {}), "push-all", "--force")
    assert "is damaged" in ran.err and compiled(ran) == ["kernels"]
    run(other, "clean")


def test_a_wheel_from_a_stand_in_base_stays_away_from_real_registries_and_engines(project, repository, monkeypatch):
    with monkeypatch.context() as patch:
        for module in (wheel_cache, copy):
            patch.setattr(module, "is_loopback", lambda host: False)
        assert "stand-in base may not go" in run(project, "push-all", code=3).err and not wheels_in(repository)
    assert compiled(run(project, "push-all")) == [] and wheels_in(repository)

    monkeypatch.setattr(wheel_cache, "compiles_on_stand_in", lambda *_: False)  # as on an engine with the real base
    ran = run(project, "build", "--force")
    assert compiled(ran) == ["kernels"] and ran.err.count("compiled on the sandbox's stand-in base") == 2
