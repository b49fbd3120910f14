"""The key `sign`."""

import pytest

from support.project import Project
from torchkiln import ConfigError, load
from torchkiln.row import Signing


def sign_of(folder, value):
    project = Project(folder).write("versions.toml", f'sign = {value}\n[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n')
    return load(project.root / "versions.toml")[0].sign


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('" cosign.key "', Signing("cosign.key", transparency_log=False)),
        ('{ key = "env://KEY", transparency_log = true }', Signing("env://KEY", transparency_log=True)),
        ('{ key = "awskms:///alias/a" }', Signing("awskms:///alias/a", transparency_log=False)),
        ("true", Signing(None, transparency_log=True)),
        ('"True"', Signing(None, transparency_log=True)),
        ("false", None),
    ],
)
def test_its_forms(tmp_path, value, expected):
    assert sign_of(tmp_path, value) == expected


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("{}", "takes key and transparency_log"),
        ('{ keys = "a" }', "takes key and transparency_log"),
        ("{ transparency_log = false }", "cannot be verified"),
        ('""', "sign"),
        ('["a.key"]', "sign"),
        ('"-----BEGIN ENCRYPTED SIGSTORE PRIVATE KEY----- c2VjcmV0"', "the key itself"),
        ('"pkcs11:token=a?pin-value=c2VjcmV0"', "contains a PIN"),
    ],
)
def test_its_mistakes(tmp_path, value, said):
    with pytest.raises(ConfigError, match=said) as caught:
        sign_of(tmp_path, value)
    assert "c2VjcmV0" not in str(caught.value)
