"""`kvtier doctor` on a real bucket and a real directory."""

from kvtier.cli.doctor.finding import run_check
from kvtier.cli.doctor.stores import check_bucket, check_directory
from kvtier.server.config.settings import load_settings
from tests.support.s3 import fresh_url


def test_each_store_is_tried(endpoint, directory):
    def found(check, **flags):
        usual = {"s3": fresh_url(), "s3_endpoint": endpoint, "directory": directory.url}
        [finding] = run_check("", check(load_settings(None, usual | flags)))
        return f"{finding.result} {finding.text}"

    assert found(check_bucket).startswith("ok")
    assert found(check_bucket, s3="s3://no-such-bucket/kv").startswith("fail")
    assert found(check_directory).startswith("ok")
    wrong = found(check_directory, directory=directory.url.replace("//", "//me:secret@"))
    assert wrong.startswith("fail") and "password" in wrong and "secret" not in wrong
    assert "does not answer" in found(check_directory, directory="redis://127.0.0.1:1")
