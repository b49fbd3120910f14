import pytest

from support.project import Project
from torchkiln import ConfigError, load
from torchkiln.row import Slurm

TABLE = '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n'


def slurm_of(tmp_path, text):
    (row,) = load(Project(tmp_path).write("versions.toml", text).root / "versions.toml")
    return row.slurm


def test_a_table_adds_to_the_defaults(tmp_path):
    text = f'[slurm]\npartition = "gpu"\ntime = 30\nShared-Folder = "$SCRATCH"\n{TABLE}slurm.args = "--mem=8G"\n'
    assert slurm_of(tmp_path, text) == Slurm("gpu", time="30", shared_folder="$SCRATCH", args=("--mem=8G",))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('time = "1h"', "is not a time limit"),
        ('shared_folder = "scratch"', "is not an absolute path"),
        ('args = ["--mem", "8G"]', "is not one long option"),
        ('args = "--mem=8G --qos=a"', "several options"),
        ('args = "--array=1-9"', "cannot be set"),
        ('args = "--cluster=a"', "SLURM_CLUSTERS"),
        ('partiton = "a"', 'Did you mean "partition"'),
        ('packages = "six"', r"Every key below \[slurm\]"),
    ],
)
def test_mistakes(tmp_path, line, said):
    with pytest.raises(ConfigError, match=said):
        slurm_of(tmp_path, f"[slurm]\n{line}\n{TABLE}")
