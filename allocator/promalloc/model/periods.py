"""The calendar periods by which GPU time is reported and limited. Like the totals, they are in UTC."""

from datetime import date, timedelta
from enum import StrEnum

DAY = 86400
EPOCH = date(1970, 1, 1)
_NAME_FORMATS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
_LONGEST_DAYS = {"day": 1, "week": 7, "month": 31, "year": 366}


class Period(StrEnum):
    DAY = "day"
    WEEK = "week"  # from Monday
    MONTH = "month"
    YEAR = "year"

    def start(self, moment: float) -> float:
        """Returns when the period that has this moment in it began."""
        day = EPOCH + timedelta(moment // DAY)
        before = {"day": 0, "week": day.weekday(), "month": day.day - 1, "year": day.timetuple().tm_yday - 1}
        return (moment // DAY - before[self]) * DAY

    def end(self, moment: float) -> float:
        """Returns when the next period begins."""
        return self.start(self.start(moment) + _LONGEST_DAYS[self] * DAY)

    def name_at(self, moment: float) -> str:
        """Returns a name such as 2027-01 or 2027-W04."""
        return (EPOCH + timedelta(moment // DAY)).strftime(_NAME_FORMATS[self])
