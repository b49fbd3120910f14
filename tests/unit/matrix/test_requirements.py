import pytest


@pytest.mark.parametrize(
    ("typed", "package"),
    [
        ("Flash_Attn[dev] >= 2 ; python_version>'3.8'", 'flash-attn[dev]>=2; python_version > "3.8"'),
        ("a@https://x.example:8080/cu{cuda:nodot}/a.tar.gz", "a @ https://x.example:8080/cu117/a.tar.gz"),
        (
            "https://x.example/flash_attn-2.5%2Btorch{torch:short}-cp{python:nodot}-abi3-linux_x86_64.whl#sha256=00",
            "flash-attn @ https://x.example/flash_attn-2.5%2Btorch2.0-cp310-abi3-linux_x86_64.whl#sha256=00",
        ),
        ("torch[opt-einsum]==2.0.0", "torch[opt-einsum]"),
        ("torch-geometric==1.0", "torch-geometric==1.0"),
    ],
)
def test_packages_become_pep_508(row_with, typed, package):
    assert row_with(f'packages = "{typed}"').packages == (package,)


@pytest.mark.parametrize(
    "typed", ["torch", "Torch>=1.9", "torch=={torch}", "torch==2.0.0+cu117", "torch==1.13; sys_platform=='darwin'"]
)
def test_a_torch_that_agrees_is_left_to_the_row(row_with, typed):
    assert row_with(f'packages = "{typed}"').packages == ()


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("--index-url https://x.example", "an option of pip"),
        ("einops --no-deps", "an option of pip"),
        ("einops\\n-e .", "line break"),
        ("-r requirements.txt", "Name the file in requirements"),
        ("requirements.txt", "Name the file in requirements"),
        ("./app", "local path"),
        ("a-1-py3-none-any.whl", "local path"),
        ("a @ file:///wheels/a-1-py3-none-any.whl", "not an http"),
        ("a @ https://token@x.example/a-1-py3-none-any.whl", "a login"),
        ("a @ git+https://x.example/a@v1", "source checkout"),
        ("https://x.example/a.tar.gz", "name @ URL"),
        ("einops scipy", "one package an entry"),
        ("torch==2.0.1", "contradicts the row"),
        ("torch==2.0.0+cu118", "contradicts the row"),
        ("torch<2; python_version=='3.10'", "contradicts the row"),
        ("https://x.example/torch-2.0.0%2Bcpu-cp310-cp310-linux_x86_64.whl", "contradicts the row"),
    ],
)
def test_refused_packages(refusal_of, typed, says):
    assert says in refusal_of(f'packages = "{typed}"')


def test_files(row_with):
    files = {
        "deps/main.txt": (
            "# pins \\\r\neinops==0.8.0 \\\r\n  --hash=sha256:aa \\\r\n  --hash=sha256:bb\r\n  # via us\r\n"
            "-r more/extra.txt  # the rest\r\nscipy\\"
        ),
        "deps/more/extra.txt": "tqdm\ntorch==2.0.0\n--requirement=../main.txt\n".encode("utf-16"),
    }
    row = row_with('packages = "tqdm"\nrequirements = "deps/main.txt"', files)
    assert row.packages == ("tqdm", "einops==0.8.0", "scipy")


def test_every_bad_line_of_a_file_is_named(refusal_of):
    text = (
        "einops\n--extra-index-url https://me:hunter2@x.example\n-r gone.txt\na @ https://x.example/${T}/a.whl\ntorch<2"
    )
    message = refusal_of('requirements = "r.txt"', {"r.txt": text})
    assert all(part in message for part in ["r.txt, line 2", "r.txt, line 3", "r.txt, line 4", "contradicts"])
    assert "hunter2" not in message
