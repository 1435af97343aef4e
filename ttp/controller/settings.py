"""The controller's one configuration. Flags override the environment, which overrides the file."""

import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, InitSettingsSource, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from ttp.controller import quantities
from ttp.core.council import MAX_BACKUPS
from ttp.core.messages import PING_S
from ttp.core.policy import Policy
from ttp.core.roster import MAX_WORLD_SIZE
from ttp.core.strategies import CHOICE_OF_STRATEGIES, STRATEGY_NAMES, allowed_strategies
from ttp.errors import UsageError
from ttp.wire.addresses import split_address

Seconds = Annotated[float, BeforeValidator(quantities.seconds), Field(gt=0, le=10**7)]


def _read_by(reader: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        reader(text)
        return text

    return AfterValidator(check)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TTP_", env_ignore_empty=True, frozen=True, coerce_numbers_to_str=True)

    run_dir: Path = Field(description="Directory for checkpoints, incidents and credentials.")
    backup_of: str | None = Field(None, description="HOST:PORT of a running controller, to be a backup of its job.")
    world_size: int = Field(
        0, ge=1, le=MAX_WORLD_SIZE, validate_default=False, description="Number of ranks; required, except of a backup."
    )
    listen: str = Field("127.0.0.1:0", description="HOST:PORT for ranks and launchers; port 0 takes a free one.")
    advertise: str | None = Field(None, description="The host at which others reach it, if not that of listen.")
    metrics_listen: str = Field("127.0.0.1:0", description="HOST:PORT for /metrics and /healthz.")
    page_listen: str = Field("127.0.0.1:0", description="HOST:PORT for the status page, which has no login.")
    strategies: Annotated[tuple[str, ...], NoDecode] = Field(
        STRATEGY_NAMES, description="Comma-separated strategies to allow."
    )
    phase_timeout: Seconds = Field(Policy.phase_timeout_s, description="Seconds for each phase of a recovery.")
    replacement_timeout: Seconds = Field(
        Policy.replacement_timeout_s, description="Seconds for a replacement to finish its set-up."
    )
    shrink_after: Annotated[float, BeforeValidator(quantities.seconds)] = Field(
        Policy.shrink_after_s, ge=0, le=10**7, description="Seconds to wait for a replacement before shrinking."
    )
    min_ranks: int = Field(Policy.min_ranks, ge=1, description="Fewest ranks to shrink to.")
    standby: bool = Field(Policy.standby, description="Keep a process for each rank that has done the set-up.")
    drain_stragglers: bool = Field(Policy.drain_stragglers, description="Drain a rank that is persistently slow.")
    engine_timeout: Seconds = Field(Policy.engine_timeout_s, description="Seconds for a manager to choose a strategy.")
    heartbeat_interval: Seconds = Field(Policy.heartbeat_s, ge=0.01, description="Seconds between a rank's heartbeats.")
    silence_timeout: Seconds = Field(
        Policy.silence_timeout_s,
        validate_default=True,
        description="Seconds of silence after which a rank counts as frozen.",
    )
    hang_timeout: Seconds | None = Field(
        None, description="Seconds that ranks may wait in a collective; by default, the process group's timeout."
    )
    hang_warning: Seconds = Field(Policy.hang_warning_s, description="Seconds of such waiting before a warning.")
    checkpoint_every: Annotated[str, _read_by(quantities.checkpoint_every)] = Field(
        "10m", description="Steps, or a time such as 90s, 10m or 2h; 0 for no checkpoints."
    )
    keep_checkpoints: int = Field(Policy.keep_checkpoints, ge=1, le=10**6, description="Checkpoints to keep.")
    checksum_every: Annotated[str, _read_by(quantities.checksum_every)] = Field(
        "auto", description="Steps between comparisons of the replicas, auto, or 0 for never."
    )
    non_finite: Literal["stop", "skip", "allow"] = Field(
        "stop", description="For non-finite gradients: stop or skip after a retry, or allow."
    )
    failure_budget: Annotated[str, _read_by(quantities.failure_budget)] = Field(
        "none", description="Failures allowed in a time, such as 10/1h, or 25%/30m of the ranks."
    )
    max_repeats: int = Field(
        Policy.max_repeats, ge=2, le=10**6, description="Times that a fault may come with no progress between."
    )
    backups: int = Field(Policy.backups, ge=0, le=MAX_BACKUPS, description="Backup controllers to keep in launchers.")
    quorum_timeout: Seconds = Field(
        Policy.quorum_timeout_s, description="Seconds that stuck ranks wait for a leader, before they are saved."
    )
    controller_timeout: Seconds = Field(
        Policy.controller_timeout_s, description="Seconds that ranks wait for any controller, before they give up."
    )
    node_failures: int = Field(
        Policy.node_failures, ge=1, le=1000, description="Incidents in a day after which a node is set aside."
    )

    @field_validator("silence_timeout")
    @classmethod
    def _outlasts_heartbeats(cls, seconds: float, others: ValidationInfo) -> float:
        least = 3 * max(others.data.get("heartbeat_interval", 0), PING_S)
        if seconds < least:
            raise ValueError(
                f"a brief delay could evict a healthy rank. Give at least {least:g}, which is three heartbeats or pings"
            )
        return seconds

    @field_validator("min_ranks")
    @classmethod
    def _fits(cls, count: int, others: ValidationInfo) -> int:
        if count > (others.data.get("world_size") or count):
            raise ValueError(f"the job has only {others.data['world_size']} ranks")
        return count

    @field_validator("strategies", mode="before")
    @classmethod
    def _known(cls, value: Any) -> tuple[str, ...]:
        if not (allowed := allowed_strategies(map(str, value) if isinstance(value, list | tuple) else str(value))):
            raise ValueError(f"choose {CHOICE_OF_STRATEGIES}")
        return allowed

    @field_validator("listen", "metrics_listen", "page_listen", "backup_of")
    @classmethod
    def _address(cls, address: str | None) -> str | None:
        try:
            if address is not None:
                split_address(address)
        except UsageError:
            raise ValueError("write it as HOST:PORT, such as 127.0.0.1:29400") from None
        return address

    def policy(self) -> Policy:
        checkpoint_steps, checkpoint_s = quantities.checkpoint_every(self.checkpoint_every)
        return Policy(
            strategies=self.strategies,
            phase_timeout_s=self.phase_timeout,
            replacement_timeout_s=self.replacement_timeout,
            shrink_after_s=self.shrink_after,
            min_ranks=self.min_ranks,
            standby=self.standby,
            drain_stragglers=self.drain_stragglers,
            engine_timeout_s=self.engine_timeout,
            heartbeat_s=self.heartbeat_interval,
            silence_timeout_s=self.silence_timeout,
            hang_timeout_s=self.hang_timeout,
            hang_warning_s=self.hang_warning,
            max_repeats=self.max_repeats,
            budget=quantities.failure_budget(self.failure_budget, self.world_size),
            non_finite=self.non_finite,
            checksum_every=quantities.checksum_every(self.checksum_every),
            checkpoint_s=checkpoint_s,
            checkpoint_steps=checkpoint_steps,
            keep_checkpoints=self.keep_checkpoints,
            backups=self.backups,
            quorum_timeout_s=self.quorum_timeout,
            controller_timeout_s=self.controller_timeout,
            node_failures=self.node_failures,
        )


def load_settings(file: Path | None = None, **flags: object) -> Settings:
    """Flags that are None were not given."""
    from_file = read_toml(file, "--config") if file else {}

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return init_settings, env_settings, InitSettingsSource(settings_cls, from_file)

    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    try:
        settings = Layered(**given)
    except pydantic.ValidationError as error:
        raise UsageError(" ".join(_explain(problem, flags) for problem in error.errors())) from None
    if not (settings.world_size or settings.backup_of):
        raise UsageError(_explain({"loc": ["world_size"], "type": "missing"}, flags))
    return settings


def read_toml(file: Path, flag: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}. Check the path given to {flag}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{file} is not valid TOML: {error}. Write each setting as name = "value".') from None
    return {name.replace("-", "_"): value for name, value in table.items()}


def _explain(problem: Any, flags: Collection[str]) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f"{name} is not a setting. Use one of {', '.join(Settings.model_fields)}."
    flag = f"--{name.replace('_', '-')}, " if name in flags else ""
    places = f"{flag}TTP_{name.upper()} or {name} in the configuration file"
    if problem["type"] == "missing":
        return f"{name} is not set. Set {places}."
    return (
        f"{name}={problem['input']!r} is not valid: {problem['msg'].removeprefix('Value error, ')}. Correct {places}."
    )
