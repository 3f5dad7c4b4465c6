from tests.support.box import box, current_box, mounted_box, native  # noqa: F401
