import re

import pytest
import typer
from typer.testing import CliRunner

from rasteer.cli import COMMANDS, app
from rasteer.cli.headings import headings_of
from rasteer.config.base import Config, option
from rasteer.config.shared import FolderOptions, ModelOptions


def sections(command):
    """The flags under each heading of a command's help."""
    text = CliRunner().invoke(app, [command, "--help"]).output
    found = re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {heading: re.findall(r"^  (?:-\w, )?(--[\w-]+)", body, re.MULTILINE) for heading, body in found}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_option_once_and_a_few_everyday_ones_first(command):
    listed = sections(command)
    options = [
        p for p in typer.main.get_command(app).commands[command].params if p.param_type_name == "option"
    ]
    flags = [flag for own in listed.values() for flag in own]
    assert len(set(flags)) == len(flags) == len(options) + 1  # And --help.
    assert list(listed)[:2] == ["Arguments", "Everyday options"]
    assert len(listed["Everyday options"]) <= 12


def test_a_new_command_s_options_get_their_headings():
    class Knobs(Config):
        ridge: float = option(1.0, "")

    class NewConfig(ModelOptions, Knobs, FolderOptions):
        questions: int = option(1, "")

    headings = headings_of(NewConfig)
    assert [headings[name] for name in ("questions", "output", "device", "ridge")] == [
        *("Everyday options", "Everyday options", "Loading the model", "Tuning")
    ]
