"""Runs in an idle spare."""


def warm_up() -> None:
    pass
