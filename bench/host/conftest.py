"""Prints the closing table of `pytest bench/host`."""


def pytest_terminal_summary(terminalreporter):
    reports = [
        report for kind in ("passed", "failed") for report in terminalreporter.getreports(kind)
    ]
    for report in sorted(reports, key=lambda report: report.nodeid):
        figures = ", ".join(f"{name} {value:.3g}" for name, value in report.user_properties)
        terminalreporter.write_line(f"{report.nodeid.partition('::test_')[2]}: {figures}")
