"""Prints each failure as it comes, so that a later hang or crash cannot lose it."""


def pytest_runtest_logreport(report):
    if report.failed and report.nodeid.startswith("tests/gpu/"):
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}\n{report.caplog}", flush=True)
