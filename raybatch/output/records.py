"""The shapes of the stored records, by which a damaged one is told from a whole one."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, NonNegativeInt, PositiveInt, model_validator

from raybatch.column_types import schema_from_text
from raybatch.inputs.files import InputFile
from raybatch.inputs.pieces import Piece
from raybatch.output import positions

_Schema = Annotated[str, AfterValidator(schema_from_text)]
_Positions = Annotated[str, AfterValidator(positions.decode)]


class Versioned(BaseModel):
    format_version: int


class _Model(BaseModel):
    source: str
    revision: str | None
    commit: str | None
    digest: str | None


class _Input(BaseModel):
    files: list[InputFile]
    pieces: list[Piece]
    arrow: _Schema

    @model_validator(mode="before")
    @classmethod
    def _renamed(cls, given: Any) -> Any:
        return given | {"arrow": given["schema"]}  # pydantic has a "schema" of its own


class PlanRecord(Versioned):
    id: str
    format: Literal["parquet", "jsonl"]
    rows: PositiveInt
    model: _Model
    fingerprint: dict[str, Any]
    input: _Input
    first_part: NonNegativeInt = 0

    @model_validator(mode="after")
    def _rows_add_up(self) -> "PlanRecord":
        if sum(piece.rows for piece in self.input.pieces) != self.rows:
            raise ValueError("its rows do not add up")
        return self


class SchemaRecord(BaseModel):
    arrow: _Schema


class PartRecord(BaseModel):
    number: int
    positions: _Positions
    failed: _Positions
    counts: dict[str, int]
    digest: str
    size: int

    @model_validator(mode="after")
    def _counts_add_up(self) -> "PartRecord":
        if (len(self.positions), len(self.failed)) != (self.counts["rows_done"], self.counts["rows_failed"]):
            raise ValueError("its counts do not add up")
        return self


class AttemptRecord(BaseModel):
    state: str
    started: AwareDatetime
    updated: AwareDatetime
    seconds: float
    host: str
    pid: int
    job: dict[str, Any]
    billed_units: float


class CheckedRecord(BaseModel):
    """For each file by its name, the hash that its bytes had, and its stamp at the time."""

    files: dict[str, tuple[str, str]]
