"""The installed Airflow's version, known without importing it, and the versions that this plugin was tested on."""

import re
from importlib.metadata import version

VERSION = version("apache-airflow")
_major, _minor = re.findall(r"\d+", VERSION)[:2]
AIRFLOW = (int(_major), int(_minor))
OLDEST = (2, 10)
NEWEST = (3, 4)
IS_UNTESTED = AIRFLOW > NEWEST
UNTESTED_NOTE = (
    f"Airflow {VERSION} is newer than {NEWEST[0]}.{NEWEST[1]}, "
    "the newest that this pytest-windtunnel was tested on."
)
