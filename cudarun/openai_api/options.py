"""The flags that change how requests are read and answered."""

from dataclasses import dataclass

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.session import Session


@dataclass(frozen=True, kw_only=True)
class ApiOptions:
    served_model_name: str | None = None
    raw_replies: bool = False
    split_reasoning: bool = False

    def __post_init__(self) -> None:
        name = self.served_model_name
        if name is not None and not (name and name.isprintable()):
            raise RequestError(f"--served-model-name must be printable text, not {brief(name)}")

    def model_name(self, session: Session) -> str:
        return self.served_model_name or session.name
