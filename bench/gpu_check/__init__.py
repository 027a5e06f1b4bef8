"""One run that builds, tests and benchmarks on a GPU machine that has no network.

It uses the standard library alone, since it starts before the build.
"""
