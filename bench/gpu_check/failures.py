"""A pytest plugin that prints each failure at once, so that a run cut short still names it."""

from typing import Any

_LINES = 14


class _Printer:
    def __init__(self, terminal: Any) -> None:
        self.terminal = terminal

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
            lines = [f"FAILED {report.nodeid}: {message.partition(chr(10))[0][:200]}"]
            lines += [f"    {line[:200]}" for line in report.longreprtext.splitlines()[-_LINES:]]
            self.terminal.write("\n" + "\n".join(lines) + "\n", flush=True)

    pytest_collectreport = pytest_runtest_logreport


def pytest_sessionstart(session: Any) -> None:
    if not hasattr(session.config, "workerinput"):  # xdist forwards its workers' reports
        plugins = session.config.pluginmanager
        plugins.register(_Printer(plugins.get_plugin("terminalreporter")))
