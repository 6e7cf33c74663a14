"""Accounting for the records and fields of fine-tuning data that are not used."""

import collections
import dataclasses

from keras_nanochat.data.discovery.splits import DataSplits
from keras_nanochat.utils.logging import logger

MAX_LOGGED_ERRORS = 5
MAX_LISTED_FIELDS = 20


@dataclasses.dataclass
class SkippedRecords:
    """Counts empty records, invalid records and unused fields.

    Attributes:
        skip_invalid: Whether an invalid record is counted, or raises. None where the caller has no
            such option, so that the error does not suggest it.
        unused_fields: For each field that was not read, the number of records that have it.
    """

    skip_invalid: bool | None = None
    empty_count: int = 0
    invalid_count: int = 0
    unused_fields: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add_invalid(self, error: ValueError) -> None:
        """Counts or raises `error`, which names the record's location."""
        if not self.skip_invalid:
            hint = "" if self.skip_invalid is None else " --skip-invalid skips such records."
            raise ValueError(f"{error}{hint}") from None
        self.invalid_count += 1
        if self.invalid_count <= MAX_LOGGED_ERRORS:
            logger.warning(f"Skipped {error}")

    def build_summary(self, splits: DataSplits | None = None) -> dict[str, object]:
        """Returns these counts and those of the files, for a summary. Zeros are omitted."""
        entries = {
            **(splits.count_files() if splits else {}),
            "records_empty": self.empty_count,
            "records_invalid": self.invalid_count,
            "unused_fields": dict(self.unused_fields.most_common(MAX_LISTED_FIELDS)),
        }
        return {name: value for name, value in entries.items() if value}

    def log_summary(self) -> None:
        """Logs what was not used."""
        if self.empty_count:
            logger.warning(f"Skipped {self.empty_count:,} null or empty records.")
        if self.invalid_count:
            logger.warning(f"Skipped {self.invalid_count:,} invalid records.")
        if names := [name for name, _ in self.unused_fields.most_common(MAX_LISTED_FIELDS)]:
            logger.info(f"These fields are not used: {names}.")
