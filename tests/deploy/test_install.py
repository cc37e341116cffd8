"""`cmake --install`, its manual pages and completion, and the Dockerfile. tests/package has the clean-root runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from deploy.chart import needs
from rig import BUILD, ROOT

PROGRAMS = "ballast", "routerctl"


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    output("cmake", "--install", BUILD, "--prefix", folder)
    return folder


def options_by_command(prefix, program):
    """From the installed program."""
    commands = re.findall(r"^  ([a-z]+) ", output(prefix / "bin" / program, "--help"), re.M)
    helps = {command: output(prefix / "bin" / program, command, "--help") for command in commands}
    assert len(helps) >= 4
    return {name: set(re.findall(r"^  (--\S+)", text.replace("[no-]", "no-"), re.M)) for name, text in helps.items()}


def complete_in_bash(prefix, line):
    script = """source "$1"; shift; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        "_$1" "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    words = line.split(" ")
    file = prefix / f"share/bash-completion/completions/{words[0]}.bash"
    return set(output("bash", "-c", script, "bash", file, *words).split())


def complete_in_fish(prefix, line):
    file = prefix / f"share/fish/vendor_completions.d/{line.split()[0]}.fish"
    lines = output("fish", "--no-config", "-c", "source $argv[1]; complete -C $argv[2]", file, line).splitlines()
    return {each.split("\t")[0] for each in lines}


@pytest.mark.parametrize("complete", [complete_in_bash, pytest.param(complete_in_fish, marks=needs("fish"))])
def test_completion_offers_commands_options_and_choices(prefix, complete):
    for program in PROGRAMS:
        for command, options in options_by_command(prefix, program).items():
            assert complete(prefix, f"{program} {command} --") == options | {"--help"}
    assert complete(prefix, "ballast ser") == {"serve"}
    assert complete(prefix, "ballast serve --device ") == {"auto", "cpu", "cuda"}
    assert complete(prefix, "routerctl --url URL stat") == {"status"}


@needs("zsh")
@pytest.mark.parametrize("program", PROGRAMS)
def test_zsh_is_given_every_option(prefix, program):
    script = """_arguments() { [[ $1 == -C ]] && state=arguments line=($wanted) || print -l -- $@; return 1 }
        wanted=$2; source $1; true"""
    for command, options in options_by_command(prefix, program).items():
        given = output("zsh", "-fc", script, "zsh", prefix / f"share/zsh/site-functions/_{program}", command)
        assert set(re.findall(r"^\*(--[\w-]+)", given, re.M)) == options


@needs("mandoc")
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_manual_page_has_every_option_under_its_command(prefix, program):
    page = output("mandoc", "-Werror", "-Tascii", prefix / f"share/man/man1/{program}.1")
    _, *parts = re.split(r"^(\S.*)\n", re.sub(".\b", "", page), flags=re.M)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    for command, options in options_by_command(prefix, program).items():
        assert options <= set(re.findall(r"^ {7}(--\S+)", sections[f"{program} {command}".upper()], re.M))


def test_the_dockerfile_passes_hadolint():
    assert output(Path(sys.executable).with_name("hadolint"), "--failure-threshold=style", ROOT / "Dockerfile") == ""
