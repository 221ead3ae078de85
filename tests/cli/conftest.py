from tests.support.admin import admin_of  # noqa: F401
