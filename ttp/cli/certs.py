"""The `ttp certs` commands."""

import contextlib
import datetime
from collections.abc import Iterator
from pathlib import Path

import click

from ttp.cli.addressing import show_json
from ttp.cli.terminal import printable, reporting_errors, say
from ttp.errors import UsageError

_ROLES = ("controller", "processor", "operator")  # Importing them would slow the start of every command.


@click.group()
def certs() -> None:
    """Make a CA and certificates. A job needs this only if it is not to make its own.

    Keys are encrypted if TTP_KEY_PASSWORD or TTP_KEY_PASSWORD_FILE is set.
    """


@certs.command()
@click.argument("directory", type=Path)
def init(directory: Path) -> None:
    """Make a CA in DIRECTORY. Keep it off the nodes."""
    from ttp.wire.certs import AUTHORITY, Authority, store
    from ttp.wire.credentials import password

    with _writing(directory):
        if any((directory / f"{AUTHORITY}.{kind}").exists() for kind in ("pem", "key")):
            raise UsageError(f"{directory} has a CA already. Issue from that one, or give another directory.")
        authority = Authority.create()
        store(directory, AUTHORITY, authority.certificate, authority.key, password())
    say(f"made a CA in {directory}")


@certs.command(context_settings={"show_default": True})
@click.option("--ca", type=Path, required=True, metavar="DIR", help="Has ca.pem and ca.key.")
@click.option("--job", required=True, metavar="NAME", help="The job that the certificates are for.")
@click.option("--role", "roles", type=click.Choice(_ROLES), multiple=True, show_default="all", help="May be repeated.")
@click.option("--days", type=click.FloatRange(0, 3650, min_open=True), default=90, help="Until they expire.")
@click.argument("directory", type=Path)
def issue(ca: Path, job: str, roles: tuple[str, ...], days: float, directory: Path) -> None:
    """Put certificates in DIRECTORY. Those that are there are replaced, and a running job takes up the new ones.

    The CA is added to those that DIRECTORY trusts.
    """
    from ttp.wire.certs import AUTHORITY, Authority, certificate_bytes, replace_file, store
    from ttp.wire.credentials import password, read_certificates, read_key

    with _writing(directory):
        if days != days:
            raise UsageError("--days is not a number. Give one, such as 90.")
        authority = Authority(read_certificates(ca / f"{AUTHORITY}.pem")[0], read_key(ca / f"{AUTHORITY}.key"))
        issued = {role: authority.issue(role, job, datetime.timedelta(days)) for role in roles or _ROLES}
        bundle = directory / f"{AUTHORITY}.pem"
        trusted = dict.fromkeys([*(read_certificates(bundle) if bundle.exists() else ()), authority.certificate])
        replace_file(bundle, b"".join(map(certificate_bytes, trusted)))
        for role, pair in issued.items():
            store(directory, role, *pair, password())
    say(f"issued {', '.join(issued)} for the job {job} in {directory}")


@certs.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("directory", type=Path)
def show(directory: Path, as_json: bool) -> None:
    """Check the certificates in DIRECTORY, and say when they expire. Exits with 1 if one is unusable."""
    from ttp.wire.credentials import Credentials

    credentials, rows = Credentials(directory), []
    for role in filter(credentials.has, _ROLES):
        try:
            holder = credentials.identity(role).holder
            rows.append({"role": role, "job": holder.job, "expires": holder.expires.isoformat()})
        except UsageError as error:
            rows.append({"role": role, "error": str(error)})
    if not rows:
        raise click.UsageError(f"{directory} has no certificate for any role. Issue some with `ttp certs issue`.")
    if as_json:
        show_json(rows)
    for row in () if as_json else rows:
        click.echo(printable(f"{row['role']}: " + (row.get("error") or f"job {row['job']}, until {row['expires']}")))
    raise SystemExit(any("error" in row for row in rows))


@contextlib.contextmanager
def _writing(directory: Path) -> Iterator[None]:
    with reporting_errors():
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise UsageError(f"cannot write in {directory}: {error.strerror}. Give a writable directory.") from None
