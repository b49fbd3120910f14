import pytest

from torchkiln.gate.checks.configuration import credentials_left_in
from torchkiln.gate.probe import credentials
from torchkiln.oci.image import ImageConfig

SECRET = "s3cr3t-made-up-for-this-test"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PIP_INDEX_URL", f"https://me:{SECRET}@mirror.invalid/simple"),
        ("UV_INDEX", f"https://a.invalid https://{SECRET}@mirror.invalid/simple"),
        ("https_proxy", f"http://me@corp:{SECRET}@proxy.invalid:3128"),
        ("PIP_INDEX_URL", f"https://ci:%40{SECRET}@mirror.invalid/simple"),
        ("CHANNEL", f"https://conda.invalid/t/{SECRET}/ours"),
        ("UV_INDEX_OURS_PASSWORD", SECRET),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
        ("WANDB_API_KEY", SECRET),
        ("HF_TOKEN", SECRET),
        ("DB_PASSWORD", "123456"),
        ("DB_PASSWORD", "$up3r-s3cret!"),
        ("AWS_SECRET_ACCESS_KEY", "/K7MDENGbPxRfiCYzEXAMPLEKEYwJalrXUtnFEMI"),
        ("ANYTHING", "ghp_" + "a1" * 18),
    ],
)
def test_a_credential_in_a_variable_is_found_and_scrubbed(name, value):
    assert credentials.in_variables({name: value}) == [name]
    scrubbed = credentials.scrub(f"cannot use {value} here", {name: value})
    assert "***" in scrubbed
    assert SECRET not in scrubbed


@pytest.mark.parametrize(
    "variable",
    [
        "GPG_KEY=A035C8C19219BA821ECEA86B64E628F8D684696D",
        "PYTHON_SHA256=ae665bc678abd9ab6a6e1573d2481625a53719bc517e9a634ed2b9fefae3817f",
        "TOKENIZERS_PARALLELISM=false",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
        "HF_TOKEN=",
        "HF_TOKEN_PATH=/run/secrets/hf",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/key.json",
        "GOOGLE_APPLICATION_CREDENTIALS=key.json",
        "EOS_TOKEN=</s>",
        "MAX_TOKEN=4096",
        "WEB_AUTH=basic",
        "API_TOKEN=changeme",
        "PIP_INDEX_URL=https://mirror.invalid:8443/simple",
        "PIP_INDEX_URL=https://me:${PASSWORD}@mirror.invalid/simple",
        "PIP_INDEX_URL=https://me:%PASSWORD%@mirror.invalid/simple",
        "SOURCE=git+ssh://git@host.invalid/a/b.git@v1",
        "SOURCE=https://host.invalid:8443/a/b.git@v1",
    ],
)
def test_ordinary_variables_hold_none(variable):
    assert credentials.in_variables(dict([variable.split("=", 1)])) == []


@pytest.mark.parametrize(
    ("step", "holds"),
    [
        (f"RUN |1 NPM_TOKEN={SECRET} /bin/sh -c make", True),
        (f"RUN pip install -i https://me:{SECRET}@mirror.invalid/simple x", True),
        (f"RUN huggingface-cli login --token {SECRET}", True),
        (f"RUN curl -fsS -u me:{SECRET} https://host.invalid", True),
        (f'RUN curl -H "Authorization: Bearer {SECRET}" https://host.invalid', True),
        ("RUN --mount=type=secret,id=token TOKEN=$(cat /run/secrets/token) make", False),
        ('RUN curl -H "Authorization: Bearer $TOKEN" https://host.invalid', False),
        ("ARG GITHUB_TOKEN", False),
        ("RUN adduser --disabled-password user && docker login --password-stdin host", False),
        ("RUN echo 'user ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers && echo PasswordAuthentication=no", False),
        ("CMD jupyter lab --ServerApp.token='' --ServerApp.password=\"\" --allow-root", False),
        ("RUN python -c 'login(token=os.environ[\"T\"])'", False),
    ],
)
def test_history(step, holds):
    assert bool(credentials.in_command(step)) is holds


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        (f"[global]\nindex-url = https://me:{SECRET}@mirror.invalid/simple\n", True),
        (f"machine mirror.invalid\n  login me\n  password {SECRET}\n", True),
        (f"[pypi]\nusername = me\npassword = {SECRET}\n", True),
        (f"//registry.invalid/:_authToken={SECRET}\n", True),
        (f'{{"auths": {{"host": {{"auth": "{SECRET}"}}}}}}', True),
        ("[global]\nindex-url = https://mirror.invalid/simple\n# password = example\n", False),
        ("# proxy = http://user:password@host:port\n", False),
        ("[credential]\n\thelper = store\n", False),
        ("deb [signed-by=/usr/share/keyrings/a.gpg] https://mirror.invalid/debian stable main\n", False),
    ],
)
def test_settings(tmp_path, text, holds):
    (tmp_path / "pip.conf").write_text(text)
    files = [path for path in credentials.settings_files({"NETRC": f"{tmp_path}/pip.conf"}) if str(tmp_path) in path]
    assert bool(credentials.in_files(files)) is holds


@pytest.mark.parametrize(
    "query",
    [
        "sp=r&se=2030-01-01T00%3A00%3A00Z&sig={}%3D",
        "Expires=1&Signature={}&Key-Pair-Id=K2",
        "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Signature={}",
        "X-Amz-Credential={0}%2Faws4_request&X-Amz-Security-Token={0}&X-Amz-Signature={0}",
        "x-goog-signature={}",
        "a=b&amp;sig={}",
        "a=b\\u0026sig={}",
        "key={}",
        "alt=media&api_key={}",
        "rlkey={}&dl=1",
        "tempauth={0}.{0}.{0}",
        "auth={}",
        "__token__={}",
        "code={0}{0}",
    ],
)
def test_a_signed_url_is_found_in_every_place_and_scrubbed(tmp_path, monkeypatch, query):
    url = f"https://files.invalid/a-1.0-py3-none-any.whl?{query.format(SECRET)}"
    assert credentials.in_variables({"WHEEL": url}) == ["WHEEL"]
    assert credentials.in_command(f"ADD {url} /a.whl")
    assert SECRET not in credentials.scrub(f"cannot get {url}", {})

    (record := tmp_path / "a-1.0.dist-info/direct_url.json").parent.mkdir()
    record.write_text(f'{{"url":"{url}","archive_info":{{}}}}')
    monkeypatch.syspath_prepend(tmp_path)
    found = credentials.in_files(credentials.settings_files({}))
    (finding,) = credentials_left_in(ImageConfig("id", "linux/amd64"), {str(record): found[str(record)]})
    assert "download the file and install that" in repr(finding)
    assert SECRET not in repr(finding)


@pytest.mark.parametrize(
    ("url", "holds"),
    [
        ("https://dl.cloudsmith.io/Zq7madeUpXk9w/acme/ours/python/a.whl", True),
        ("https://dl.cloudsmith.io/public/acme/ours/python/a.whl", False),
        ("https://files.invalid/a.whl?sig=abc", True),
        ("https://files.invalid/a.whl?key=abc123", True),
        ("https://files.invalid/a.whl?download=true&raw=1&ref=v1.2", False),
        ("https://files.invalid/a.whl?sig=$SIG&key=${KEY}", False),
        ("https://files.invalid/a.whl?sig=&signature=false", False),
        ("https://files.invalid/get?key=models/a.safetensors", False),
        ("https://files.invalid/list?key=name&auth=basic&code=en-US&monkey=A1b2C3d4", False),
        ("https://keys.invalid/pks/lookup?op=get&search=0xA035C8C19219BA82", False),
        ("https://files.invalid/a &&key=A035C8C19219BA82 && sig=a.tar.gz.asc", False),
    ],
)
def test_only_a_url_with_a_credential_is_reported(url, holds):
    assert bool(credentials.in_command(f"RUN curl {url}")) is holds


def test_the_finding_names_each_place_once_and_no_value():
    history = (f"ENV A_TOKEN={SECRET}", f"RUN |1 B_TOKEN={SECRET} make")
    image = ImageConfig("id", "linux/amd64", env={"A_TOKEN": SECRET}, labels={"ci.token": SECRET}, history=history)
    (finding,) = credentials_left_in(image, {"/root/.netrc": "a password"})
    places = (
        "the variable A_TOKEN, the label ci.token, /root/.netrc (a password) and the history (the value of B_TOKEN)"
    )
    assert places in finding.seen
    assert SECRET not in repr(finding)
