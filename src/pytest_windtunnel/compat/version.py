"""The installed Airflow's version, known without importing it."""

import re
from importlib.metadata import version

VERSION = version("apache-airflow")
_major, _minor = re.findall(r"\d+", VERSION)[:2]
AIRFLOW = (int(_major), int(_minor))
OLDEST = (2, 10)
