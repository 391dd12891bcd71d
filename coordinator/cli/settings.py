"""Makes every setting a flag of every command, and loads the settings before the command runs."""

import asyncio
import functools
import os
import re
import typing
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import click
import structlog

from coordinator.app.unsupported import fatal_problem, refuse_unsupported
from coordinator.cli import api_url
from coordinator.cli.output import complain
from coordinator.cli.times import refuse_split_flags
from coordinator.config import destination_rules
from coordinator.config.fields import SETTING_NAMES, check_certificate_files
from coordinator.config.problems import log_problems
from coordinator.config.settings import (
    CONFIG_VARIABLE,
    Configuration,
    Settings,
    load,
    misspelled_variables,
    variable_name,
)
from coordinator.config.values import FALSE_WORDS, TRUE_WORDS
from coordinator.core.durations import format_duration
from coordinator.core.errors import UsageError
from coordinator.core.logs import configure_logs
from coordinator.core.streams import never_wait_for_stderr

_OBJECT_COMMANDS = ("objects", "get", "diff", "history", "revert", "undelete")
# The commands that look at the stores by their own settings even while a service runs.
_READERS = ("check", "config", "verify", "fetch", "restore", *_OBJECT_COMMANDS)
# The commands that write no backup, so that warnings about what a destination gets do not concern them.
_ONLY_READING = (
    *("ls", "verify", "fetch", "restore", "rescue", *_OBJECT_COMMANDS),
    *("recover_plan", "recover_apply", "recover_undo", "kit_ls", "kit_extract"),
)
# The settings that a command's first run often needs. Its help lists them with its own options.
_SETTINGS_AMONG_OPTIONS = {
    **dict.fromkeys(("get", "diff", "history"), ("identity_file", "encryption_config")),
    **dict.fromkeys(("revert", "undelete"), ("identity_file", "encryption_config", "kubeconfig")),
}
# The flags that `k3s etcd-snapshot` takes, so that scripts carry over. Help leaves these out.
_K3S_FLAGS = {
    "--dir": "--etcd-snapshot-dir",
    "--snapshot-compress": "--etcd-snapshot-compress",
    "--snapshot-retention": "--etcd-snapshot-retention",
    "--etcd-token": "--token",
    "-t": "--token",
    "-d": "--data-dir",
    **{name.replace("etcd-", "--", 1): f"--{name}" for name in SETTING_NAMES if name.startswith("etcd-s3")},
}


class SettingOption(click.Option):
    """The flag for one field of `Settings`, with the field's description and default as its help."""

    def __init__(self, name: str) -> None:
        field = Settings.model_fields[name]
        self.is_switch = _is_switch(field.annotation)
        default = _format_default(field.default)
        super().__init__(
            [f"--{field.alias}", name],
            multiple=True,
            metavar="" if self.is_switch else _metavar(name, field.annotation),
            help=f"{field.description} Default: {default}." if default else field.description,
        )


class SettingsCommand(click.Command):
    """A command that takes the settings as flags, and lists them apart from its own options in its help."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Translate k3s's flags. A switch may be bare, take `=false`, or take a separate true or false."""
        end = args.index("--") if "--" in args else len(args)
        if not ctx.resilient_parsing:
            refuse_split_flags(args[:end], {f for p in self.params if p.metavar == "TIME" for f in p.opts})
        parts = (arg.partition("=") for arg in args[:end])
        args = [_K3S_FLAGS.get(flag, flag) + equals + value for flag, equals, value in parts] + args[end:]
        switches = {
            flag for p in self.params if isinstance(p, SettingOption) and p.is_switch for flag in p.opts
        }
        following = [arg.lower() for arg in args[1:]] + [""]
        spelled = [
            f"{arg}=true" if arg in switches and after not in TRUE_WORDS + FALSE_WORDS else arg
            for arg, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, spelled)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        first = _SETTINGS_AMONG_OPTIONS.get(str(self.name), ())
        settings = {one for one in options if isinstance(one, SettingOption) and one.name not in first}
        for title, wanted in (("Options", False), ("Settings", True)):
            rows = (one.get_help_record(ctx) for one in options if (one in settings) == wanted)
            with formatter.section(title):
                formatter.write_dl(list(filter(None, rows)), col_max=38)


def command(function: Callable[..., int | None]) -> click.Command:
    """Make the function a command that takes every setting.

    The function gets the loaded `Configuration` and its own options, and may return an exit code.
    """

    @functools.wraps(function)
    def run(config: str | None, **options: Any) -> None:
        flags = {}
        for name, field in Settings.model_fields.items():
            if values := options.pop(name):
                flag = str(field.alias)
                flags[flag] = list(values) if _is_list(field.annotation) else _one_value(flag, values)
        for wrong, right in misspelled_variables(os.environ).items():
            complain(f"${wrong} is not a setting; did you mean {right}?", "warning")
        named = [options.get("snapshot") or "", *options.get("sides", ())]
        url = next((text for text in named if text.startswith("s3://")), "")
        # The settings are not known yet, but reading them can fail too.
        level = str(flags.get("log-level") or os.environ.get(variable_name("log-level"))).lower()
        configure_logs("debug" if level == "debug" else "info", tracebacks=False)
        if function.__name__ == "recover_undo":  # It needs no settings, and the host's may be half moved.
            own = {name: value for name, value in flags.items() if name.startswith("log-")}
            configuration = load(own | {"cluster-config": "off"}, {})
        else:
            configuration = load(flags, os.environ, config, url=url)
        settings, name = configuration.settings, function.__name__
        # The service's log keeps its tracebacks, since nobody can run a past crash again.
        configure_logs(settings.log_level, settings.log_format, tracebacks=name == "serve")
        if name == "serve":
            never_wait_for_stderr()
        api_url.say_if_unused(name, options, flags, configuration)
        check_certificate_files(settings)
        configuration = _with_cluster(configuration, name, asks_service=api_url.asks_service(name, options))
        click.get_current_context().exit(function(configuration, **options) or 0)

    made = click.command(function.__name__, cls=SettingsCommand)(run)
    text = f"A YAML file of settings. Default: the file that ${CONFIG_VARIABLE} names."
    made.params += [
        click.Option(["--config", "-c"], metavar="FILE", help=text),
        *map(SettingOption, Settings.model_fields),
    ]
    return made


def reloaded(configuration: Configuration, name: str) -> Configuration:
    """Return the configuration for the command `name`, with the cluster's own settings as they are now."""
    return _with_cluster(configuration.settings.sources.resolve(), name, asks_service=False)


def _with_cluster(configuration: Configuration, name: str, *, asks_service: bool) -> Configuration:
    """Return the configuration for the command `name`, with the settings that come from the API server.

    Raises `UsageError` if the command cannot run with the resulting settings, and logs lesser problems. The
    API server is not asked for a command that only calls the service at api-url, nor for `rescue`, which
    works on files alone.
    """
    saves, settings = name in ("save", "serve", "defrag"), configuration.settings
    if settings.api_url and asks_service:
        return configuration
    if name != "rescue" and (
        configuration.cluster or settings.uses_s3_secret or settings.destination_secrets
    ):
        from coordinator.app.cluster_settings import complete

        configuration = asyncio.run(complete(configuration, make_state=saves))
    refuse_unsupported(configuration, name)
    if (
        name == "serve"
        and "journal" not in configuration.given
        and (idle := destination_rules.idle_journals(settings))
    ):
        raise UsageError(idle[0].cause, idle[0].remedy)
    if name in _READERS:
        _warn_of_other_destinations(configuration.settings)
    problems = configuration.settings.problems
    if fatal := fatal_problem(configuration.settings, name):
        raise UsageError(str(fatal))
    needless = destination_rules.warnings(configuration.settings) if name in _ONLY_READING else []
    for warning in configuration.warnings:
        if warning not in needless:
            structlog.get_logger().warning(warning)
    log_problems(problems)
    return configuration


def _warn_of_other_destinations(settings: Settings) -> None:
    from coordinator.app.service_lock import has_other_destinations

    if has_other_destinations(settings):
        structlog.get_logger().warning(
            "the running service has other destinations than this command, which uses only its own; "
            "give the service's settings file with --config, or restart the service if that has changed"
        )


def _one_value(flag: str, values: tuple[str, ...]) -> str:
    """Return the value of a flag that may have been repeated. The last counts, but no receiver is dropped."""
    if len(set(values)) == 1 or not values[-1].strip():
        return values[-1]
    if flag == "notify-url":
        urls = [value.strip() for value in values if value.strip()]
        if not all(re.match(r"[A-Za-z0-9]+://", url) for url in urls):
            raise UsageError("--notify-url: a value is not a URL", "start each with a scheme, like jsons://")
        return " ".join(urls)
    if flag == "notify-url-file":
        raise UsageError("--notify-url-file is given more than once", "put all URLs in one file")
    if flag in ("heartbeat-url", "heartbeat-url-file"):
        complain(f"--{flag} is given more than once, and only the last is used", "warning")
    return values[-1]


def _is_switch(annotation: Any) -> bool:
    return annotation is bool or any(map(_is_switch, typing.get_args(annotation)))


def _is_list(annotation: Any) -> bool:
    return typing.get_origin(annotation) is tuple


def _metavar(name: str, annotation: Any) -> str:
    if typing.get_origin(annotation) is typing.Literal:
        return "|".join(typing.get_args(annotation))
    if "Path" in str(annotation):
        return "DIR" if name.endswith("dir") else "FILE"
    return "DURATION" if annotation is timedelta else "N" if "int" in str(annotation) else "TEXT"


def _format_default(default: Any) -> str:
    if isinstance(default, timedelta):
        return format_duration(default)
    if isinstance(default, tuple):
        return ",".join(default)
    return str(default) if default else ""
