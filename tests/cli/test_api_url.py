"""Every command either sends its work to api-url, or says that it does not."""

import click
import pytest
from click.testing import CliRunner
from structlog.testing import capture_logs

from coordinator.cli import api_url, settings
from coordinator.cli.program import main
from coordinator.config.settings import load
from coordinator.core.errors import CoordinatorError, UsageError

URL = "http://127.0.0.1:1"


def commands(group=main, words=()):
    """Yield the words of each command that takes settings, with a value for whatever it requires."""
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        elif isinstance(command, settings.SettingsCommand):
            required = [one for one in command.params if one.required]
            values = [f"{one.opts[0]}=x" if isinstance(one, click.Option) else "x" for one in required]
            yield " ".join((*words, name)), [*words, name, *values]


COMMANDS = dict(commands())
ALONE = (
    *("serve", "verify", "fetch", "restore", "rescue", "report", "kit ls", "kit extract"),
    *("objects", "get", "diff", "history", "revert", "undelete"),
    *("recover plan", "recover apply", "recover undo"),
)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs a command up to the point where its work would begin."""

    def stop(_configuration, _name, *, asks_service):
        raise CoordinatorError("would ask the service" if asks_service else "would work alone")

    monkeypatch.setattr(settings, "_with_cluster", stop)
    monkeypatch.setattr(settings, "never_wait_for_stderr", lambda: None)
    monkeypatch.setattr(settings, "configure_logs", lambda *_, **__: None)
    monkeypatch.setenv("COORDINATOR_ETCD_SNAPSHOT_DIR", str(tmp_path))

    def start(*words, **env):
        with capture_logs() as logs:
            done = CliRunner().invoke(main, words, env=env)
        return done.exit_code, " ".join([done.output, *(line["event"] for line in logs)])

    return start


def test_each_command_has_decided_whether_it_uses_api_url():
    """Add a new command to `api_url.CLIENTS` if it asks the service, or else to `ALONE`."""
    assert sorted(COMMANDS) == sorted([*ALONE, *api_url.CLIENTS, "config", "check"])


def test_an_option_that_makes_a_client_work_alone_is_named_in_the_refusal():
    flags = {"api-url": URL}
    configuration = load(flags | {"cluster-config": "off"}, {})
    api_url.say_if_unused("status", {"fleet": False}, flags, configuration)
    with pytest.raises(UsageError, match="'status --fleet' cannot use --api-url"):
        api_url.say_if_unused("status", {"fleet": True}, flags, configuration)


def test_the_flag_is_refused_by_each_command_that_cannot_use_it(start):
    for name in set(ALONE) - {"serve"}:
        code, said = start(*COMMANDS[name], "--api-url", URL)
        assert (code, f"'{name}' cannot use --api-url" in said) == (2, True), said


def test_a_shared_variable_or_file_gives_a_warning_and_stops_no_command(start, tmp_path):
    (shared := tmp_path / "shared.yaml").write_text(f"api-url: {URL}\n")
    for name in ALONE:
        _, said = start(*COMMANDS[name], COORDINATOR_API_URL=URL)
        assert f"'{name}' cannot use api-url" in said and "would work alone" in said, said
    _, said = start(*COMMANDS["restore"], "--config", str(shared))
    assert "'restore' cannot use api-url" in said and "would work alone" in said
    _, said = start(*COMMANDS["restore"], "--config", str(shared), "--api-url=")
    assert "api-url" not in said


def test_the_clients_of_the_service_say_nothing(start):
    for name in api_url.CLIENTS:
        _, said = start(*COMMANDS[name], "--api-url", URL)
        assert "would ask the service" in said and "api-url" not in said, said


def test_commands_that_must_go_on_only_warn_of_the_flag(start):
    for words, warning in {
        ("serve",): "'serve' cannot use api-url",
        ("ls", "--store=s3"): "'ls --store' cannot use api-url",
        ("check",): "'check' uses api-url only to see that the service answers",
    }.items():
        _, said = start(*words, "--api-url", URL)
        assert warning in said and "would work alone" in said, said
