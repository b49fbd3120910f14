"""Runs the commands of docs/signing.md with the real syft and cosign, on a loopback registry."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.project import DOUBLED, Ran, digest_in, small_project
from support.registries import serving

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path("/var/tmp/torchkiln-tools/signing")
MAKE_KEY, SIGN, VERIFY = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/signing.md").read_text("utf-8"), re.M | re.S)


def test_the_published_digest_gets_an_sbom_and_a_signature(tmp_path, repository):
    subprocess.run([ROOT / "scripts/conda-forge", TOOLS, "cosign=3.0.4", "syft=1.44.0", "jq"], check=True)
    project = small_project(tmp_path, repository)
    project.write("image/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 1.2.3\n")
    project.edit("image/Dockerfile", "COPY", "COPY METADATA /lib/site-packages/example-1.2.3.dist-info/\nCOPY")
    outside = []

    def refuse(handler):
        outside.append(handler.path)
        handler.reply(403)

    # Go sends all but loopback through the proxy, so nothing leaves this machine, and any attempt shows.
    with serving(refuse) as proxy:
        env = {**os.environ, **project.env, "COSIGN_PASSWORD": "test", "IMAGE": f"{repository}:one"}
        env |= {"PATH": f"{TOOLS}/bin:{env['PATH']}", "HOME": str(tmp_path)}
        for name, value in {"http": f"http://{proxy}", "https": f"http://{proxy}", "no": "127.0.0.1"}.items():
            env |= {f"{name}_proxy": value, f"{name.upper()}_PROXY": value}

        def run(script):
            program = f'torchkiln() {{ "{sys.executable}" "{DOUBLED}" "$@"; }}\n'
            command = ["bash", "-eo", "pipefail", "-c", program + script]
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            return Ran(done.returncode, done.stdout, done.stderr)

        run(MAKE_KEY + SIGN).expect(0)
        digest = digest_in(repository, "one")
        assert (tmp_path / "images.txt").read_text() == f"{repository}@{digest}\n"
        verified = run(VERIFY).expect(0).out
        assert digest in verified and "example 1.2.3" in verified
        assert project.run("push-all", "--json").expect(0).row["action"] == "nothing"

        assert run(f"mkdir other; cd other\n{MAKE_KEY}{VERIFY}").code != 0, "another key"
        project.write("image/payload", "changed").run("push-all").expect(0)
        assert "no signatures found" in run(VERIFY).err
    assert not outside
