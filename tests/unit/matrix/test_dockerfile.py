import pytest

from torchkiln.dockerfile.parser import Instruction, UsedImages, instructions, sources
from torchkiln.errors import ConfigError


def test_continuations_comments_bom_and_crlf():
    text = "\ufeff# hello \\\r\n  from a \\ \r\n# aside\r\n\r\n  AS b\r\nRUN echo \\\\\r\nCMD\tx \\\r\n"
    assert instructions(text) == [
        Instruction("FROM", "a   AS b", 1, 4),
        Instruction("RUN", "echo \\\\", 5, 5),
        Instruction("CMD", "x", 6, 6),
    ]


def test_the_escape_directive_counts_only_at_the_top():
    body = "RUN a `\nb\nRUN c \\\nd"
    assert [each.arguments for each in instructions(f"#syntax=x\n# Escape = `\n{body}")] == ["a b", "c \\", ""]
    assert [each.arguments for each in instructions(f"# hello\n# escape=`\n{body}")] == ["a `", "", "c d"]


@pytest.mark.parametrize(
    ("text", "last_line"),
    [
        ("RUN <<EOF\nFROM x \\\n EOF\nEOF", 3),
        ("RUN python - <<'END' && true\nfrom os import path\nEND", 2),
        ("RUN cat << EOF\nFROM x\nEOF", 2),
        ('COPY <<-A <<"B" /\n\tFROM x\n\tA\nFROM y\nB', 4),
        ('RUN echo "a <<USER" <<<USER $((1 << 2))', 0),
    ],
)
def test_heredocs(text, last_line):
    first, after = instructions(f"{text}\nUSER")
    assert (first.last_line, after.keyword) == (last_line, "USER")


def test_every_outside_image_and_no_stage():
    text = """
        FROM --platform=$BUILDPLATFORM golang:1 AS Build
        COPY --from=later /a /a
        FROM scratch AS later
        FROM build
        COPY --link --from=0 /a /a
        COPY --chown=1 --from="ghcr.io/acme/tool:1" /a /a
        RUN --mount=type=cache,target=/c --mount=type=bind,from=busybox,target=/b tool --from=elsewhere
        RUN --mount=from=build,target=/b true
        FROM golang:1
    """
    assert sources(text, {}) == UsedImages(("golang:1", "ghcr.io/acme/tool:1", "busybox"), False, False)


@pytest.mark.parametrize(
    ("word", "tag"),
    [
        ("$V", "11.7.1"),
        ("${GIVEN}", "mine"),
        ("$JOINED", "mine-11.7.1"),
        ("${UNDECLARED:-no}", "no"),
        ("${EMPTY:-${V}}", "11.7.1"),
        ("x${EMPTY-y}", "x"),
        ("${V:+yes}${EMPTY:+no}${EMPTY+set}", "yesset"),
        ("${V:?needed}", "11.7.1"),
        ("${V%.*}", "11.7"),
        ("${V%%.*}", "11"),
        ("${V#*.}", "7.1"),
        ("${V##*.}", "1"),
        ("${V/./-}", "11-7.1"),
        ("${V//./}", "1171"),
        ("$TARGETARCH", "amd64"),
    ],
)
def test_variables(word, tag):
    text = f'ARG V="11.7.1" EMPTY=\nARG GIVEN=default\nARG JOINED=${{GIVEN}}-$V\nFROM base:{word}'
    assert sources(text, {"GIVEN": "mine", "UNDECLARED": "yes"}).images == (f"base:{tag}",)


def test_an_arg_inside_a_stage_does_not_reach_from():
    assert sources("ARG B=one\nFROM scratch\nARG B=two\nFROM $B", {}).images == ("one",)


@pytest.mark.parametrize(
    ("text", "on_torchkiln", "ends_on_it"),
    [
        ("from torchkiln", True, True),
        ("ARG B=torchkiln\nFROM ${B} AS a\nFROM a", True, True),
        ("FROM scratch\nCOPY --from=torchkiln /opt /opt", True, False),
        ("# FROM torchkiln\nFROM acme/torchkiln", False, False),
    ],
)
def test_from_torchkiln(text, on_torchkiln, ends_on_it):
    found = sources(text, {})
    assert (found.on_torchkiln, found.ends_on_torchkiln) == (on_torchkiln, ends_on_it)
    assert "torchkiln" not in found.images


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("ARG BASE\nFROM $BASE", "line 2: .* BASE has no value"),
        ("FROM a:${V:?}", "V must have a value"),
        ("FROM a:${V:-x", "closing }"),
        ("FROM a:${V^^}", "not a form"),
        ("FROM a b", "AS name"),
        ("FROM torchkiln:latest", "Docker Hub"),
        ("FROM a AS torchkiln", "Rename"),
    ],
)
def test_mistakes(text, says):
    with pytest.raises(ConfigError, match=says):
        sources(text, {})
