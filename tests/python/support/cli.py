"""What the tests of commands share."""

import re


def assert_refused(result, message):
    status, out, err = result
    assert status != 0
    assert out == ""
    assert re.fullmatch(f"narrows: error: .*{message}.*\n", err)
