from tests.fuzz.dice import TARGETS
from tests.fuzz.targets import codec, copies, daemon, disk, files, fleet, s3

__all__ = ["TARGETS", "codec", "copies", "daemon", "disk", "files", "fleet", "s3"]
