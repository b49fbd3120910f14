"""The value of `sign`."""

from torchkiln.errors import ConfigError
from torchkiln.matrix import values
from torchkiln.row import Signing

_FORMS = 'Write sign = "cosign.key", sign = { key = "env://KEY", transparency_log = true }, or sign = true for keyless.'


def signing(value: object) -> Signing | None:
    if not isinstance(value, dict):
        if str(value).strip().lower() not in ("true", "false"):
            return Signing(_key(value), transparency_log=False)
        return Signing(None, transparency_log=True) if values.switch(value) else None
    if not value or not value.keys() <= {"key", "transparency_log"}:
        raise ConfigError("The table takes key and transparency_log.", _FORMS)
    key = _key(value["key"]) if "key" in value else None
    transparency_log = values.switch(value.get("transparency_log", key is None))
    if not (key or transparency_log):
        raise ConfigError("A keyless signature cannot be verified without the transparency log.", _FORMS)
    return Signing(key, transparency_log)


def _key(value: object) -> str:
    if isinstance(value, str) and "PRIVATE KEY" in value:
        raise ConfigError("This is the key itself, which is a secret.", f"Name its file or its variable. {_FORMS}")
    if isinstance(value, str) and "pin-value" in value.lower():
        raise ConfigError("This contains a PIN, which is a secret.", "Leave pin-value out, and set COSIGN_PKCS11_PIN.")
    return values.text(value)
