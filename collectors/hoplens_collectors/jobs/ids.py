"""Slurm's job ids, which a spreadsheet takes for numbers."""

import re
from collections.abc import Container, Mapping

_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[.,' \u2019\u202f]\d{3})+(?:[.,]0{1,2})?")
_AS_TEXT = "import the column as text"


def job_id(cells: Mapping[str, str], column: str, listed: Container[str]) -> str:
    """Job 1001 may have become 1001.0 or 1,001. But 1001.0 is also its first step, and 1.001 looks like one.

    Steps have neither user nor partition, and come after their job, whose id is then in `listed`.
    """
    text = cells[column]
    owners = [cells[name] for name in ("user", "partition") if name in cells]
    job, mark, rest = text.partition("." if "." in text else ",")
    is_step = not any(owners) if owners else job in listed
    if _GROUPED.fullmatch(text) and not (is_step and job in listed):
        if mark == "." and not any(owners) and re.fullmatch(r"[1-9]\d\d", rest):
            raise ValueError(f"the job id {text!r} may be a step, or have its thousands grouped; {_AS_TEXT}")
        if step := re.fullmatch(r"(.*)[.,]0{1,2}", text):
            return job_id({**cells, column: re.sub(r"\D", "", step[1]) + ".0"}, column, listed)
        return re.sub(r"\D", "", text)
    if re.fullmatch(r"\d+(?:[.,]\d+)?E\+?\d+", text, re.IGNORECASE):
        raise ValueError(f"the job id {text!r} has lost its digits; {_AS_TEXT}")
    if job.isdigit() and rest.isdigit():
        return f"{job}.{rest}" if is_step or rest.strip("0") else job
    return text
