"""Suites that measure kvferry's own code, for those who work on it. The suites that measure a machine are in the CLI.

A link makes this folder `kvferry.cli.benchmarks.development`, so `kvferry bench` also runs them after an install.
"""
