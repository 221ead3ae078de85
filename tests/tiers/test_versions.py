from tests.tiers.versions_contract import VersionsContract


class TestVersions(VersionsContract):
    pass
