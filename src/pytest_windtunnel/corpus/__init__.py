"""Facts about a Dag folder, observed one isolated process a file."""
