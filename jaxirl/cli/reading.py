"""How a fit's files are read. Its folder records that, so that later commands read them alike."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_COLUMNS = "state action episode next_state goal context subject ignore cluster ended step weight chosen sheet".split()  # noqa: SIM905
_FORM = ("encoding", "separator", "decimal")


@dataclass(frozen=True)
class Reading:
    log_columns: dict[str, Any]
    form: dict[str, Any]
    model_keywords: dict[str, Any]
    feature_columns: dict[str, Any]
    check_labels: bool
    check_steps: bool

    @classmethod
    def of_folder(cls, folder: Path, check_labels: bool) -> Self:
        path = folder / "settings.json"
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
        named = ({name: settings.get(name) for name in names} for names in (_COLUMNS, _FORM))
        others = (settings.get(name) or {} for name in ("model reading", "feature columns"))
        return cls(next(named), next(named), next(others), next(others), check_labels, False)

    def settings(self) -> dict[str, Any]:
        others = {"model reading": self.model_keywords or None, "feature columns": self.feature_columns or None}
        return others | self.log_columns | self.form

    def log(self, path: Path | None) -> Any:
        from jaxirl.files.models import read_log

        checks: dict[str, Any] = {"check_steps": self.check_steps, "check_labels": self.check_labels}
        return path and read_log(path, **checks, **self.log_columns, **self.form)

    def network(self, path: Path, coordinates: Path | None) -> Any:
        from jaxirl.inputs.networks import read_network

        return read_network(
            path, coordinates=coordinates, check_labels=self.check_labels, **self.feature_columns, **self.form
        )

    def trips(self, path: Path | None, network: Any) -> Any:
        from jaxirl.errors import require
        from jaxirl.inputs.networks import read_trips

        named = {name: column for name, column in self.log_columns.items() if column}
        for name in set(named) & {"action", "next_state", "goal", "ended", "chosen", "subject"}:
            require(False, f"--{name.replace('_', '-')} is for a log of decisions, and --network takes trips as places")
        roles: dict[str, Any] = {"trip": named.pop("episode", None), "place": named.pop("state", None)}
        return path and read_trips(path, network, check_labels=self.check_labels, **roles, **named, **self.form)

    def features(self, path: Path | None) -> Any:
        from jaxirl.files.models import read_features

        return path and read_features(path, check_labels=self.check_labels, **self.feature_columns, **self.form)

    def model(self, path: Path | None, logs: list[Any], features: Any) -> Any:
        from jaxirl.drivers.gathering import states_named
        from jaxirl.files.models import read_model

        return path and read_model(path, known_states=states_named(logs, features), **self.model_keywords, **self.form)
