"""One short function for each command."""

from rasteer import report
from rasteer.results.base import Result

Result.display = report
