"""One short file for each method."""

from frictive.methods.faaf import FAAF
from frictive.methods.method import Method

METHODS: dict[str, type[Method]] = {"faaf": FAAF}
