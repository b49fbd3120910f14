"""An image gets a private package from its own index, whoever installs the wheels."""

import os

import pytest

from support.index import only_index, small_index
from support.project import Project

MATRIX = 'requirements = "pyproject.toml"\n[[matrix]]\ncuda = "11.3"\ntorch = "1.12.0"\n'


@pytest.mark.parametrize("layers", ["host", "engine"])
def test_a_build_replaces_a_lock_that_has_the_public_namesake(tmp_path, layers):
    with small_index() as index, small_index("ada:S3cr3tW0rd") as private:
        index.add("mylib", "9.0")
        private.add("mylib", "1.0", folder="ours")
        private.add("wheel", "0.43", folder="ours", files={"unbound": ""})
        env = {"DOUBLE_GATE": "1", "TORCHKILN_NETWORK": "host", "TORCHKILN_TORCH_INDEX": index.url}
        env |= {"TORCHKILN_LAYERS": layers, "UV_INDEX_OURS_USERNAME": "ada", "UV_INDEX_OURS_PASSWORD": "S3cr3tW0rd"}
        project = Project(tmp_path, only_index(index.url, os.environ) | env).write("versions.toml", MATRIX)
        text = '[project]\nname = "app"\ndependencies = ["mylib"]\n'
        project.write("pyproject.toml", text).run("lock").expect(0)
        text += '[tool.uv]\nsources.mylib.index = "ours"\n'
        text += f'index = [{{ name = "ours", url = "{private.url}/ours", explicit = true }}]\n'
        project.write("pyproject.toml", text)
        index.requests.clear()
        try:
            assert "took mylib==9.0 from another index" in project.run("build", "--locked").expect(2).err
            image = project.run("build", "--json").expect(0).row["image"]
            code = "import mylib; print(mylib.__version__)"
            assert project.docker("run", "--rm", "--network=none", image, "python", "-c", code) == "1.0"
            assert not [path for path in index.requests if "mylib" in path]
        finally:
            project.run("clean", "--file", "versions.toml")
